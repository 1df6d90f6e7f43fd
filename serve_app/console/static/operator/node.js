// This card shows one node's devices, and lets the operator drain the node and clear a quarantine.

import { addressOf } from "../bookings/describe.js";
import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { formDialog, toast } from "../lib/dialog.js";
import { a, div, p } from "../lib/dom.js";
import { gib, number, plural, shortId } from "../lib/format.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { localize } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, card, meter, notice, twoLines } from "../lib/widgets.js";
import { affected } from "./affected.js";

const UNKNOWN = "–";

const reading = (value, unit) => (value == null ? UNKNOWN : `${number(Math.round(value))} ${unit}`);

export function nodeCard(node, devices, queues) {
  const waiting = queues.map(({ model, waiting }) => `${plural(waiting, "request")} waiting for ${model}`);
  const drain = node.drain_since
    ? action("Undo the drain", () => undo(node), "small")
    : action("Drain", () => begin(node), "small");
  const problems = devices.flatMap(({ id, cause, warnings }) =>
    [cause, ...warnings].filter(Boolean).map((text) => `${shortId(id)}: ${text}`),
  );
  return card(
    node.name,
    { about: waiting.join(" · ") || "No request is waiting", tools: [badge(node.state), viewer.isOperator && drain] },
    [...problems, ...node.waiting_for].map((text) => notice("warn", localize(text))),
    affected(node.stranded, "found no other device"),
    div({ class: "readings" }, table(devices, COLUMNS, { none: "It reports no devices." })),
  );
}

const COLUMNS = [
  column("Device", (device) => twoLines(shortId(device.id), device.type)),
  column("State", (device) => [
    badge(stateOf(device)),
    device.booking && div({ class: "small" }, a({ href: addressOf({ id: device.booking }) }, "booked")),
  ]),
  column("Memory", memory),
  numeric("Temp.", (device) => reading(device.temperature_c, "°C")),
  numeric("Power", (device) => reading(device.power_w, "W")),
  column("Engines and slots", (device) => (device.engines.length ? device.engines.map(engine) : UNKNOWN)),
  actions(
    (device) =>
      viewer.isOperator &&
      stateOf(device) === "quarantined" &&
      action("Clear quarantine", () => clear(device), "small"),
  ),
];

function stateOf({ state, offered, drained, maintenance, changeover }) {
  if (state !== "ready") return state === "restart_required" ? "quarantined" : state;
  if (!offered) return "not offered";
  return drained ? "drained" : maintenance ? "maintenance" : changeover ? "changeover" : state;
}

function memory({ memory_used_bytes: used, memory_bytes: total }) {
  return used == null ? `${gib(total)} GiB` : meter(used / total, `${gib(used)} of ${gib(total)} GiB`);
}

function engine({ model, state, slots, slots_in_use, host_bytes }) {
  if (state === "sleeping") return div(model, " ", badge(state), ` in ${gib(host_bytes)} GiB of host memory`);
  if (state !== "ready") return div(model, " ", badge(state));
  return meter(slots_in_use / slots, `${model} · ${slots_in_use} of ${slots}`, "var(--series-1)");
}

function begin({ name }) {
  const isActive = ({ state }) => state === "active";
  const isComing = (booking) => !isActive(booking);
  confirmDialog(`Drain ${name}?`, {
    about: "Its devices go off sale until you undo this, and its engines finish their requests and stop.",
    preview: () => api.post(path`/nodes/${name}/drain/preview`),
    show: ({ moved, affected: staying }) => [
      !moved.length && !staying.length && p("It affects no booking."),
      affected(moved.filter(isActive), "will move while active, and be down until the model is ready"),
      affected(moved.filter(isComing), "will move to equal devices", ""),
      affected(staying.filter(isActive), "will be served here to the end, unless room comes free"),
      affected(staying.filter(isComing), "will not start, unless room comes free", "bad"),
    ],
    action: "Drain",
    tone: "destroy",
    submit: (_, confirmation) => api.post(path`/nodes/${name}/drain?` + confirmation),
  });
}

function undo({ name }) {
  formDialog(`Put ${name} back in service?`, {
    about: "Its devices go on sale again. Nothing moves back.",
    action: "Undo the drain",
    submit: () => api.delete(path`/nodes/${name}/drain`),
  });
}

function clear({ id }) {
  formDialog(`Clear the quarantine of ${shortId(id)}?`, {
    about: "Slotbook looks again, and refuses if the memory has not come back.",
    action: "Clear quarantine",
    submit: () => api.delete(path`/devices/${id}/quarantine`),
    done: () => toast("The quarantine is cleared."),
  });
}
