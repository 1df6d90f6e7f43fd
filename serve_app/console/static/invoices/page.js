// An invoice's page is the document itself, which css/invoice.css lays out for the screen and for paper.

import { api, path, url } from "../lib/api.js";
import { a, h2, header, p, section, strong, table, tbody, td, th, thead, tr } from "../lib/dom.js";
import { money, number, plural } from "../lib/format.js";
import { live } from "../lib/live.js";
import { showDuration } from "../lib/time.js";
import { action, facts, page, twoLines } from "../lib/widgets.js";

const months = new Intl.DateTimeFormat(undefined, { year: "numeric", month: "long", timeZone: "UTC" });
const exactly = new Intl.NumberFormat(undefined, { minimumFractionDigits: 2, maximumFractionDigits: 9 });

export const showMonth = (month) => months.format(new Date(month));
const cell = (tag, text) => tag({ class: "amount" }, text);
const exact = (nanos) => exactly.format(nanos / 1e9);

export function invoicePage(query, name) {
  const [month, tenant] = [query.get("month"), decodeURIComponent(name)];
  const tools = [
    a({ class: "button", href: path`#/invoices?month=${month}` }, "All invoices"),
    a({ class: "button", href: url("/invoices", { month, tenant, format: "csv" }), download: "" }, "Download CSV"),
    action("Print", () => print(), "primary"),
  ];
  const load = () => api.get(path`/tenants/${tenant}/invoices/${month}`);
  return page("Invoices", { tools }, live(load, draw, 60_000));
}

function draw(invoice) {
  const inZone = new Intl.DateTimeFormat(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
    timeZone: invoice.timezone,
  });
  const [start, end] = [invoice.start, invoice.end].map((at) => inZone.format(new Date(at)));
  const title = `${invoice.closed_at ? "Invoice" : "Draft invoice"} for ${showMonth(invoice.month)}`;
  const row = (line) =>
    tr(td(twoLines(line.text, details(line))), cell(td, quantity(line)), cell(td, money(line.rounded_nanos)));
  return section(
    { class: "card invoice", "aria-label": "Invoice" },
    header(h2(title), p({ class: "issuer" }, invoice.issuer)),
    facts({
      Tenant: invoice.tenant,
      "Cost centre": invoice.cost_centre,
      Reference: `${invoice.month}/${invoice.tenant}`,
      Period: `From ${start} until ${end}, ${invoice.timezone}`,
      Issued: invoice.closed_at ? inZone.format(new Date(invoice.closed_at)) : "Not yet, so it may still change",
    }),
    table(
      thead(tr(th("Item"), cell(th, "Quantity"), cell(th, "Amount"))),
      tbody(invoice.lines.map(row), total(invoice)),
    ),
  );
}

function details(line) {
  const subject = { tokens: plural(line.requests, "request"), adjustment: "Adjustment" }[line.kind] ?? line.subject;
  return [subject, line.late && "from an earlier month"].filter(Boolean).join(", ");
}

function quantity(line) {
  if (line.kind !== "tokens") return line.time_ms ? showDuration(Math.abs(line.time_ms), 3) : "";
  const cached = line.cached_input_tokens ? `${number(line.cached_input_tokens)} of the input cached` : "";
  return twoLines(`${number(line.input_tokens)} in, ${number(line.output_tokens)} out`, cached);
}

/** The notes are part of the total's row, so that they never come alone on a last page. */
function total(invoice) {
  const { total_nanos: sum, rounded_nanos: rounded, credit_added_nanos: added, balance_nanos: left } = invoice;
  const note = (text) => p({ class: "quiet small" }, text);
  const credit = `${exact(left - added + sum)} at the start, ${exact(added)} added and ${exact(left)} left`;
  return tr(
    { class: "total" },
    td(
      { colspan: 2 },
      strong(invoice.currency ? `Total in ${invoice.currency}` : "Total"),
      sum !== rounded && note(`Before rounding, the total is ${exact(sum)}.`),
      invoice.prepaid && note(`It is paid from credit, of which there was ${credit}.`),
    ),
    cell(td, strong(money(rounded))),
  );
}
