// The Hosts page shows the machines that join by dialling out, and lets the operator add, change and remove them.

import { showOnce } from "../account/secret.js";
import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { formDialog } from "../lib/dialog.js";
import { a, div, p } from "../lib/dom.js";
import { changesOf, checkbox, field } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, notice, page, twoLines } from "../lib/widgets.js";
import { affected } from "./affected.js";

const DEFAULT_SHARE_PERCENT = 70;
const NO_TLS = "Slotbook serves no TLS, so only this machine can join. Start it with --tls-port, or set tls.port.";

const COLUMNS = [
  column("Host", (host) => twoLines(host.name, describeTrust(host))),
  column("State", ({ state, drained, fault }) => twoLines([badge(fault ? "failed" : state), " ", drained && badge("drained")], fault)),
  column("On offer", onOffer),
  numeric("Engines", ({ engines }) => String(engines.length)),
  numeric("Share", ({ share_percent }) => `${share_percent}%`),
  actions((host) => [
    host.devices.length > 0 && a({ class: "button small", href: path`#/devices?search=${host.name}` }, "Devices"),
    viewer.isOperator && [
      host.fault && action("Reinstate", () => reinstate(host), "small"),
      action("Settings", () => change(host), "small"),
      action("New token", () => replaceToken(host), "small"),
      action("Remove", () => remove(host), "small danger"),
    ],
  ]),
];

export function hostsPage() {
  const options = { none: "There are no hosts yet.", key: ({ name }) => name };
  const draw = (hosts) => div({ class: "card" }, table(hosts, COLUMNS, options));
  const tools = viewer.isOperator && action("New host", add, "primary");
  const about = "A host is a machine that joins by dialling out. It can read the prompts that it serves.";
  return page(
    "Hosts",
    { about, tools },
    live(() => api.list("/hosts"), draw),
  );
}

function describeTrust({ trusted, checks }) {
  const withCheck = (kind, words) => {
    const models = Object.keys(checks).filter((model) => checks[model] === kind);
    return models.length ? `. ${words} ${models.join(", ")}` : "";
  };
  return trusted ? "Trusted" : `Untrusted${withCheck("none", "Unchecked:")}${withCheck("model_check", "No hidden checks:")}`;
}

function onOffer({ devices, hours }) {
  const byType = Map.groupBy(
    devices.filter(({ offered, bookable }) => offered && bookable),
    ({ type }) => type,
  );
  const counts = [...byType].map(([type, ofType]) => `${ofType.length} × ${type}`).join(", ");
  return counts ? twoLines(counts, hours ?? "At all hours") : "–";
}

function reinstate({ name, fault }) {
  formDialog(`Put ${name} back into the pool?`, {
    about: fault,
    action: "Reinstate",
    submit: () => api.delete(path`/hosts/${name}/fault`),
  });
}

function termFields({ trusted = false, share_percent: value = DEFAULT_SHARE_PERCENT, gpu_type = "" }) {
  const share = { name: "share_percent", type: "number", min: 0, max: 100, required: true, value };
  return [
    field("Share", share, "The percentage that it earns of what its devices are paid"),
    field("GPU type", { name: "gpu_type", maxlength: 80, value: gpu_type }, "Until you confirm it, an untrusted host gets at most the default price"),
    checkbox("Trust it with every tenant's prompts", "trusted", trusted),
  ];
}

/** An empty field reads as null, which to the API means no change. */
const asTerms = (values) => (values.gpu_type === null ? { ...values, gpu_type: "" } : values);

/** The address is found first, so that a token is never made and then lost to a failed request. */
async function withCommand(makeToken) {
  const url = (await api.get("/tls")).url ?? location.origin;
  const { name, token } = await makeToken();
  return { name, url, command: token && `SLOTBOOK_JOIN_TOKEN=${token} slotbook join '${url}'` };
}

function showCommand({ name, url, command }) {
  showOnce(`Run this on ${name}`, command, !url.startsWith("https:") && notice("warn", NO_TLS));
}

function add() {
  formDialog("New host", {
    fields: [field("Name", { name: "name", required: true, maxlength: 63 }), termFields({})],
    action: "Add the host",
    submit: (values) => withCommand(() => api.post("/hosts", asTerms(values))),
    done: showCommand,
  });
}

function change(host) {
  formDialog(`Settings of ${host.name}`, {
    fields: termFields(host),
    action: "Save",
    submit: (_, form) => api.patch(path`/hosts/${host.name}`, asTerms(changesOf(form))),
  });
}

function replaceToken({ name }) {
  formDialog(`Give ${name} a new token?`, {
    about: "Its present token stops working, and it is cut off until it joins with the new one.",
    action: "Replace the token",
    tone: "destroy",
    submit: () => withCommand(() => api.post(path`/hosts/${name}/token`)),
    done: showCommand,
  });
}

function remove({ name }) {
  const isActive = ({ state }) => state === "active";
  const isComing = (booking) => !isActive(booking);
  confirmDialog(`Remove ${name}?`, {
    about: "It is cut off at once. To let its work finish, drain it first on the Devices page.",
    preview: () => api.post(path`/hosts/${name}/removal/preview`),
    show: ({ moved, affected: left }) => [
      !moved.length && !left.length && p("It affects no booking."),
      affected(moved, "will move to equal devices", ""),
      affected(left.filter(isActive), "will end now, and pay only for the time served", "bad"),
      affected(left.filter(isComing), "will fail unpaid, unless room comes free", "bad"),
    ],
    action: "Remove",
    tone: "destroy",
    submit: (_, confirmation) => api.delete(path`/hosts/${name}?` + confirmation),
  });
}
