// This card shows the workspace of a booking of bare GPUs, with its address and log, and starts, restarts and stops it.

import { api, path } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { a, div, p, pre } from "../lib/dom.js";
import { choice, field } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { column, numeric, table } from "../lib/table.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, card, copyable, facts, notice, switcher } from "../lib/widgets.js";
import { isLive } from "./describe.js";

const LOG_BYTES = 32_768;

export function workspaceCard({ id, owner_keys }) {
  const [address, mayEnter] = [path`/bookings/${id}/workspace`, viewer.mayActOn(owner_keys)];
  let [rank, offers] = [0, null];

  async function load() {
    offers ??= await api.list("/workspaces");
    const [booking, workspace] = await Promise.all([api.get(path`/bookings/${id}`), api.get(address)]);
    // The state is worth showing even while the log's node is away.
    const log = mayEnter && (await api.get(`${address}/log`, { rank, bytes: LOG_BYTES }).catch(() => null));
    return { mayChange: mayEnter && isLive(booking), workspace, log: log?.text };
  }

  function draw({ mayChange, workspace: { name, parameters, state, error, url, secret, nodes }, log }) {
    if (!name && !log && !(mayChange && offers.length)) return null;
    const tools = mayChange && [
      offers.length > 0 && action(name ? "Change" : "Start a workspace", start, name ? "small" : "small primary"),
      name && action("Restart", restart, "small"),
      name && action("Stop", stop, "small danger"),
    ];
    const ranks = Object.fromEntries(nodes.map((node) => [node.rank, node.node]));
    return card(
      "Workspace",
      { tools },
      error && notice("bad", error),
      facts({
        Name: name,
        State: badge(state),
        Parameters: Object.entries(parameters)
          .map((pair) => pair.join("="))
          .join(" "),
        Address: url && showAddress(url, owner_keys.includes(viewer.actsAs)),
        Secret: secret && copyable(secret),
        "Exit code": nodes.length === 1 && nodes[0].exit_code?.toString(),
      }),
      nodes.length > 1 && nodesTable(nodes),
      nodes.length > 1 && mayEnter && switcher("Log of", ranks, String(rank), showLog),
      log ? div({ class: "log" }, pre({ tabindex: 0, "aria-label": "Log" }, plain(log))) : null,
    );
  }

  function showLog(chosen) {
    rank = chosen;
    element.refresh();
  }

  function start() {
    const { fields, read } = workspaceFields(offers);
    formDialog("Start a workspace", {
      about: "It runs while the booking is active, in place of any other.",
      fields,
      action: "Start",
      submit: () => api.put(address, read()),
    });
  }

  function restart() {
    formDialog("Restart the workspace?", {
      about: "Its programs end, and it starts again with a new secret.",
      action: "Restart",
      submit: () => api.post(`${address}/restart`),
    });
  }

  function stop() {
    formDialog("Stop the workspace?", {
      about: "Its programs end. The booking goes on, and is still charged.",
      action: "Stop",
      tone: "destroy",
      submit: () => api.delete(address),
    });
  }

  const element = live(load, draw, ({ mayChange }) => (mayChange ? 2000 : 10_000));
  return element;
}

/** Makes a menu of workspaces with the chosen one's parameters. `read` returns the choice, or null for `none`. */
export function workspaceFields(offers, none) {
  const parameters = div({ class: "stack" });
  let chosen, controls;

  function choose(name) {
    chosen = offers.find((offer) => offer.name === name);
    const fields = Object.entries(chosen?.parameters ?? {}).map(([key, { choices, default: value, description }]) =>
      choices.length
        ? choice(key, { value }, choices, description)
        : field(key, { value: value ?? "", required: value === null }, description),
    );
    controls = fields.map((one) => one.querySelector("input, select"));
    parameters.replaceChildren(...fields);
    parameters.hidden = !fields.length;
  }

  function read() {
    const given = Object.keys(chosen?.parameters ?? {}).map((key, place) => [key, controls[place].value]);
    return chosen ? { name: chosen.name, parameters: Object.fromEntries(given) } : null;
  }

  const names = offers.map(({ name, description }) => [name, description ? `${name}: ${description}` : name]);
  const oninput = ({ target }) => choose(target.value);
  choose(none ? "" : offers[0].name);
  const menu = choice("Workspace", { oninput }, none ? [["", none], ...names] : names);
  return { fields: div({ class: "stack" }, menu, parameters), read };
}

/** Another person's workspace gets no link on the console's own host, since it would be sent the viewer's cookie. */
function showAddress(url, isOwn) {
  if (!/^https?:/.test(url) || !URL.canParse(url)) return copyable(url);
  const isSafe = isOwn || new URL(url).hostname !== location.hostname;
  if (isSafe) return a({ href: url, target: "_blank", rel: "noreferrer" }, url);
  return [copyable(url), p({ class: "quiet small" }, "Open it in a private window, or it could read your sign-in.")];
}

function nodesTable(nodes) {
  const columns = [
    column("Node", (node) => node.node),
    numeric("Rank", (node) => String(node.rank)),
    column("State", (node) => badge(node.state)),
    numeric("Exit code", (node) => node.exit_code?.toString()),
  ];
  return table(nodes, columns, { key: (node) => node.node });
}

/** Drops a terminal's colours, and all but the last state of a progress bar. */
const plain = (log) =>
  log
    .replace(/\x1b\[[\d;?]*[A-Za-z]/g, "")
    .split(/\r?\n/)
    .map((line) => line.slice(line.lastIndexOf("\r") + 1))
    .join("\n");
