// This card shows the machines that Slotbook rents, why it does, and what counts against the cap.

import { api, path } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { money } from "../lib/format.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { localize, showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, card, notice, twoLines } from "../lib/widgets.js";

export const loadRentals = () => api.get("/rentals", { limit: 20 });

export function rentalsCard({ data, unmet, committed_nanos: committed, max_spend_nanos: cap }) {
  if (cap == null && !data.length) return null;
  return card(
    "Rented machines",
    { about: cap == null ? "Renting is off." : `${money(committed)} of ${money(cap)} is spent or committed.` },
    unmet.map(({ need, refusal }) => notice("warn", `Nothing is rented although ${need}. ${localize(refusal)}`)),
    table(data, COLUMNS, { none: "Nothing has been rented.", key: ({ name }) => name }),
  );
}

function end({ name }) {
  formDialog(`End ${name}`, {
    about: "Its running requests finish or continue elsewhere, and then the machine is stopped.",
    fields: [],
    action: "End the rental",
    submit: () => api.delete(path`/rentals/${name}`),
  });
}

const COLUMNS = [
  column("Machine", ({ name, flavor }) => twoLines(name, flavor)),
  column("State", ({ state, end_reason }) => twoLines(state, end_reason)),
  column("Why", ({ why }) => why),
  column("When", (one) => showWindow(one.begun_at, one.ended_at ?? one.timeout_at)),
  numeric("Cost", (one) => money(one.cost_nanos)),
  actions((one) => viewer.isOperator && !one.end_reason && action("End", () => end(one), "small")),
];
