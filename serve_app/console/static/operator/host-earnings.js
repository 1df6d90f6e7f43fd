// The Earnings page lists what hosts are owed, and leads to each host's statement. The operator records payouts there.

import { api, path, url } from "../lib/api.js";
import { lastDays, periodSwitcher, showUtcDay } from "../lib/days.js";
import { formDialog, toast } from "../lib/dialog.js";
import { a } from "../lib/dom.js";
import { money } from "../lib/format.js";
import { field } from "../lib/forms.js";
import { liveQuery } from "../lib/query.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { viewer } from "../lib/viewer.js";
import { action, card, page, stack, stats, twoLines } from "../lib/widgets.js";

const amountOf = (name, part) => numeric(name, (row) => money(row[`${part}_nanos`]));

export function hostAccounts(accounts) {
  const link = ({ id, name, removed_at }) => twoLines(a({ href: path`#/earnings/${id}` }, name), removed_at && "Removed");
  return card(
    "By host",
    { about: "Since each host was added. Slotbook records payouts, and moves no money itself." },
    table(accounts, [
      column("Host", link),
      amountOf("Earned", "earned"),
      amountOf("Paid out", "paid_out"),
      amountOf("Owed", "owed"),
    ]),
  );
}

export function hostStatementPage(query, id) {
  const load = async ({ days }) => {
    const from = lastDays(days)[0];
    return { from, ...(await api.get(path`/hosts/${id}/statement`, { from })) };
  };
  const report = liveQuery(query, { days: "30" }, load, draw, 60_000);
  return page("Host's statement", { about: "In days of UTC.", tools: periodSwitcher(report) }, report.element);
}

function draw(statement) {
  const csv = url(path`/hosts/${statement.id}/statement`, { from: statement.from, format: "csv" });
  const reversed = new Set(statement.payouts.map((payout) => payout.reverses));
  const stands = (payout) => !payout.reverses && !reversed.has(payout.id);
  const payoutColumns = [
    column("Day", (payout) => showUtcDay(payout.at.slice(0, 10))),
    column("Reference", (payout) => twoLines(payout.reference, payout.reverses && "Reversal")),
    numeric("Amount", (payout) => money(payout.nanos)),
    viewer.isOperator && actions((one) => stands(one) && action("Reverse", () => reverse(statement, one), "small")),
  ];
  return stack(
    stats(
      ["Owed before", money(statement.opening_nanos)],
      ["Earned", money(statement.earned_nanos), `and ${money(statement.accruing_nanos)} so far from active bookings`],
      ["Paid out", money(statement.paid_out_nanos)],
      ["Owed", money(statement.owed_nanos)],
    ),
    card(
      `What ${statement.host} earned`,
      { tools: a({ class: "button small", href: csv, download: "" }, "Download CSV") },
      table(statement.lines, LINE_COLUMNS, {
        none: "Nothing was earned in these days.",
        key: (line) => `${line.day} ${line.share_percent}`,
      }),
    ),
    card(
      "Payouts",
      { tools: viewer.isOperator && action("Record a payout", () => recordPayout(statement), "primary small") },
      table(statement.payouts, payoutColumns, { none: "There are no payouts in these days." }),
    ),
  );
}

function recordPayout({ id, host, owed_nanos }) {
  formDialog(`Record a payout to ${host}`, {
    about: `It is owed ${money(owed_nanos)}. Pay its owner first, since this moves no money.`,
    fields: [
      field("Amount", { name: "amount", inputmode: "decimal", required: true }),
      field("Reference", { name: "reference", required: true, maxlength: 200 }, "The owner sees it"),
    ],
    action: "Record",
    submit: (values) => api.post(path`/hosts/${id}/payouts`, values),
    done: ({ account }) => toast(`${host} is now owed ${money(account.owed_nanos)}.`),
  });
}

function reverse({ id, host }, payout) {
  formDialog(`Reverse a payout to ${host}`, {
    about: `${money(payout.nanos)} is then owed again, and the statement shows both records.`,
    action: "Reverse",
    submit: () => api.post(path`/hosts/${id}/payouts/${payout.id}/reverse`),
  });
}

const LINE_COLUMNS = [
  column("Day", (line) => showUtcDay(line.day)),
  amountOf("Bookings", "booking"),
  amountOf("Fees", "cancellation"),
  amountOf("Spot", "spot"),
  amountOf("Batches", "batch"),
  amountOf("Misses", "credit"),
  amountOf("Paid", "paid"),
  numeric("Share", (line) => `${line.share_percent}%`),
  amountOf("Earned", "earned"),
];
