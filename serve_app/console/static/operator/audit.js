// This page shows the audit log: who changed what, with the newest first.

import { addressOf } from "../bookings/describe.js";
import { api } from "../lib/api.js";
import { a, div, span } from "../lib/dom.js";
import { liveQuery } from "../lib/query.js";
import { column, pager, table } from "../lib/table.js";
import { localize, showDated } from "../lib/time.js";
import { page, twoLines } from "../lib/widgets.js";

const COLUMNS = [
  column("When", (entry) => span({ class: "unbroken" }, showDated(entry.at))),
  column("By", (entry) => entry.by_name),
  column("Change", (entry) => twoLines(localize(entry.summary), [entry.action, " · ", subjectOf(entry)])),
];

const subjectOf = ({ action, subject: id }) => (action.includes("booking_") ? a({ href: addressOf({ id }) }, id) : id);

export function auditPage(query) {
  const load = ({ before }) => api.get("/audit", { before, limit: 50 });
  const auditLog = liveQuery(query, { before: "" }, load, draw, 15_000);

  function draw({ data, has_more }, { before }) {
    const go = (before) => () => auditLog.choose({ before });
    return div(
      { class: "card" },
      table(data, COLUMNS, { none: "Nothing has been changed yet." }),
      pager({ first: before && go(""), next: has_more && go(data.at(-1).id) }),
    );
  }

  return page("Audit trail", { about: "Who changed what, from the ledger's own log." }, auditLog.element);
}
