// These dialogs take devices out of service for a time, and first show what that would do to bookings.

import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { closer, formDialog, open, toast } from "../lib/dialog.js";
import { p } from "../lib/dom.js";
import { plural, shortId } from "../lib/format.js";
import { actionForm, field, labelled, pair, timeInput } from "../lib/forms.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, card } from "../lib/widgets.js";
import { affected } from "./affected.js";

const dryRun = (request) => api.post("/maintenance", { ...request, dry_run: true });

export function maintenanceCard(blocks) {
  const names = ({ devices }) =>
    devices.length > 2 ? plural(devices.length, "device") : devices.map(shortId).join(", ");
  return card(
    "Maintenance",
    {},
    table(blocks, [
      column("When", (block) => showWindow(block.start, block.end)),
      column("Devices", names),
      column("Reason", (block) => block.reason),
      numeric("Bookings hit", (block) => block.affected.length),
      actions((block) => viewer.isOperator && action("Remove", () => removeMaintenance(block), "small")),
    ]),
  );
}

export function planMaintenance() {
  const fields = [
    field("Nodes or devices", { name: "devices", required: true }, "Nodes' names or devices' ids, separated by commas"),
    pair(
      labelled("Start", timeInput("start"), "Leave it blank to start now"),
      field("Duration", { name: "duration", value: "1h", required: true }),
    ),
    field("Reason", { name: "reason", maxlength: 200 }, "Tenants do not see it"),
  ];

  async function submit({ devices, ...rest }) {
    const known = Map.groupBy(await api.list("/devices"), ({ id }) => shortId(id));
    const inFull = (name) => (known.get(name)?.length === 1 ? known.get(name)[0].id : name);
    const names = (devices ?? "").split(/[\s,]+/).filter(Boolean);
    const request = { ...rest, devices: names.map(inFull) };
    confirm(request, await dryRun(request));
  }

  open("Plan maintenance", actionForm({ fields, action: "Review", submit, beside: closer() }));
}

function confirm(request, { devices }) {
  confirmDialog(`Take ${plural(devices.length, "device")} out of service?`, {
    preview: () => dryRun(request),
    show: (block) => [
      p(showWindow(block.start, block.end)),
      affected(block.moved, "will move to equal devices", "") ?? p("No booking will move."),
      affected(block.affected, "cannot move, and will be credited for the time lost"),
    ],
    action: "Plan it",
    submit: (_, confirmation) => api.post(`/maintenance?${confirmation}`, request),
    done: () => toast("The maintenance is planned."),
  });
}

export function removeMaintenance({ id, start, end }) {
  formDialog("Remove this maintenance?", {
    about: `${showWindow(start, end)}. All its devices go on sale again for that time.`,
    action: "Remove",
    tone: "destroy",
    submit: () => api.delete(path`/maintenance/${id}`),
  });
}
