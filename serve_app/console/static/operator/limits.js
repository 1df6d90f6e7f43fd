// The Limits page shows and changes the capacity profile, which bounds every tenant's bookings.

import { api } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { changesOf, field } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { showDated, showDuration } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, card, page, twoLines } from "../lib/widgets.js";

const DURATION = "duration";

const LIMITS = [
  ["furthest_start", DURATION, "Furthest start", "How far ahead a booking may begin"],
  ["longest_booking", DURATION, "Longest booking", "With its extensions"],
  ["shortest_booking", DURATION, "Shortest booking", "A changeover is not charged, so very short ones cost you time"],
  ["gpus_at_once", "number", "Devices at once", "For each tenant. Without it, each of several tenants may have half"],
  ["gpu_hours_per_week", "text", "Device hours a week", "For each tenant. A seat counts as its share"],
  ["cancel_notice", DURATION, "Notice for cancelling", "Cancelling is free until this long before the start"],
  ["cancel_fee_percent", "number", "Cancellation fee, in percent", "Of the time not used, for cancelling later"],
  ["slowest_seat", "text", "Slowest seat", "In tokens per second"],
  ["seat_margin_percent", "number", "Seat margin, in percent", "How far below the measured speed seats are sold"],
  ["engine_starts_per_hour", "number", "Engine starts an hour", "In the whole cluster"],
].map(([id, type, name, about]) => ({ id, type, name, about }));

export function limitsPage() {
  const about = "A booking keeps the terms that it was made under, and a lower limit never ends one.";
  return page(
    "Limits",
    { about },
    live(() => api.get("/capacity"), draw, 30_000),
  );
}

function draw(capacity) {
  const valueOf = ({ id, type }) =>
    capacity[id] != null && type === DURATION ? showDuration(1000 * capacity[id], 4) : capacity[id];
  return card(
    "Limits on bookings",
    { about: `Version ${capacity.version}, set ${showDated(capacity.set_at)}` },
    table(LIMITS, [
      column("Limit", ({ name, about }) => twoLines(name, about)),
      numeric("Value", (limit) => valueOf(limit) ?? "None"),
      actions((limit) => viewer.isOperator && action("Change", () => change(limit, valueOf(limit)), "small")),
    ]),
  );
}

function change({ id, type, name, about }, value) {
  const hint = `${type === DURATION ? "Such as 30m, 8h or 14d. " : ""}Leave it blank for the default`;
  formDialog(name, {
    about,
    fields: field("Value", { name: id, value, type: type === DURATION ? "text" : type }, hint),
    action: "Save",
    submit: (_, form) => api.patch("/capacity", changesOf(form)),
  });
}
