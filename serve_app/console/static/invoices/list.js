// The Invoices page lists a month's invoices. The operator adjusts them there, and closes the month.

import { api, path, url } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { formDialog, toast } from "../lib/dialog.js";
import { a } from "../lib/dom.js";
import { money, plural } from "../lib/format.js";
import { choice, field, menu, pair } from "../lib/forms.js";
import { liveQuery } from "../lib/query.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { now } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, card, longList, notice, page } from "../lib/widgets.js";
import { showMonth } from "./page.js";

export function invoicesPage(query) {
  const report = liveQuery(query, { month: "" }, load, (data) => draw(data, report.choose), 60_000);
  const about = "An invoice is a draft until its month is closed, and then never changes.";
  return page("Invoices", { about }, report.element);
}

async function load(choices) {
  const months = await api.list("/months");
  const month = months.find(({ month }) => month === choices.month) ?? months.at(-2) ?? months[0];
  return { months, month, invoices: await api.list("/invoices", { month: month.month }) };
}

function draw({ months, month, invoices }, choose) {
  const mayChange = viewer.isOperator && !month.closed_at;
  const options = months.toReversed().map((one) => [one.month, showMonth(one.month)]);
  const oninput = ({ target }) => choose({ month: target.value });
  const csv = url("/invoices", { month: month.month, format: "csv" });
  const tools = [
    menu({ "aria-label": "Month", value: month.month, oninput }, options),
    a({ class: "button small", href: csv, download: "" }, "Download CSV"),
    mayChange && new Date(month.end) <= now() && action("Close the month", () => close(month), "primary small"),
  ];
  const columns = [
    column("Tenant", ({ tenant }) => a({ href: path`#/invoices/${tenant}?month=${month.month}` }, tenant)),
    column("Cost centre", (invoice) => invoice.cost_centre),
    column("Status", (invoice) => badge(invoice.closed_at ? "closed" : "draft")),
    column("Billing", (invoice) => (invoice.prepaid ? "Prepaid" : "Metered")),
    numeric("Total", (invoice) => money(invoice.rounded_nanos)),
    mayChange && actions((invoice) => action("Adjust", () => adjust(invoice), "small")),
  ];
  return card(
    showMonth(month.month),
    { about: `In the time zone ${month.timezone}.`, tools },
    table(invoices, columns, { none: "There are no invoices for this month.", key: ({ tenant }) => tenant }),
  );
}

function close({ month }) {
  const describe = (one) =>
    `${showMonth(one.month)}: ${plural(one.invoices, "invoice")}, for ${money(one.total_nanos)} in all`;
  confirmDialog(`Close ${showMonth(month)}`, {
    preview: () => api.post(path`/months/${month}/close/preview`),
    show: ({ months }) => [
      longList(months.map(describe)),
      notice("warn", "This cannot be undone. Whatever comes later goes on the next month's invoices."),
    ],
    action: "Close the month",
    submit: (_, confirmation) => api.post(`${path`/months/${month}/close`}?${confirmation}`),
  });
}

function adjust({ tenant, month }) {
  const directions = [
    ["refund", "Refund"],
    ["charge", "Charge"],
  ];
  formDialog(`Adjust the invoice of ${tenant}`, {
    about: `It becomes a line of the invoice for ${showMonth(month)}.`,
    fields: [
      pair(
        choice("Kind", { name: "direction" }, directions),
        field("Amount", { name: "amount", inputmode: "decimal", required: true }),
      ),
      field("Reason", { name: "reason", required: true, maxlength: 200 }, "The tenant sees it"),
    ],
    action: "Adjust",
    submit: ({ direction, amount, reason }) =>
      api.post(path`/tenants/${tenant}/adjustments`, { [direction]: amount, reason, month }),
    done: () => toast(`Adjusted the invoice of ${tenant}.`),
  });
}
