// The Usage page shows spending and tokens over time, and the balance.

import { api, path, url } from "../lib/api.js";
import { lastDays, periodSwitcher, showUtcDay } from "../lib/days.js";
import { a } from "../lib/dom.js";
import { compact, money, number, palette, percent, sum } from "../lib/format.js";
import { bars } from "../lib/plots.js";
import { liveQuery } from "../lib/query.js";
import { column, numeric, table } from "../lib/table.js";
import { viewer } from "../lib/viewer.js";
import { card, columns, empty, meter, page, stack, stats, switcher } from "../lib/widgets.js";

const MOST_SERIES = 6;
const MOST_ROWS = 100;

const spend = (group) => group.charged_nanos / 1e9;
const tokens = (group) => group.input_tokens + group.output_tokens;

export function usagePage(query) {
  const report = liveQuery(query, { days: "30", by: "model" }, load, draw, 30_000);
  const groupings = {
    model: "By model",
    ...(viewer.seesAll && { member: "By member" }),
    key: "By key",
    tier: "By tier",
    user: "By user",
    tag: "By tag",
    ...(viewer.isStaff && { tenant: "By tenant" }),
  };
  const tools = [
    switcher("Group", groupings, report.choices.by, (by) => report.choose({ by })),
    periodSwitcher(report),
  ];
  const about = `${viewer.isStaff ? "Of every tenant" : "Bookings and tokens"}, in days of UTC.`;
  return page("Usage", { about, tools }, report.element);
}

async function load({ days: period, by }) {
  const days = lastDays(period);
  const isOfOneTenant = ["member", "key", "user"].includes(by); // Two tenants' users of one name are different people.
  const query = { from: days[0], group_by: isOfOneTenant && viewer.isStaff ? `day,tenant,${by}` : `day,${by}` };
  const [usage, tenant] = await Promise.all([
    api.get("/usage", query),
    viewer.tenant && api.get(path`/tenants/${viewer.tenant}`),
  ]);
  return { usage, tenant, days, csv: url("/usage", { ...query, format: "csv" }) };
}

function draw({ usage, tenant, days, csv }, { by }) {
  const totals = stats(
    tenant && viewer.seesAll && balance(tenant),
    tenant && thisMonth(tenant),
    ["Spent", money(usage.charged_nanos), `in ${days.length} days`],
    ["Tokens", compact(tokens(usage)), `${compact(usage.input_tokens)} in, ${compact(usage.output_tokens)} out`],
    !tenant && ["Requests", compact(usage.requests), `in ${days.length} days`],
  );
  if (!usage.groups.length) return stack(totals, card("Spend", {}, empty("Nothing was used in these days.")));

  const parts = partsOf(usage.groups, by);
  const plot = (title, valueOf, show) => {
    const series = plotted(parts).map((part) => ({ ...part, values: daily(part.groups, days, valueOf) }));
    return card(title, {}, bars({ title: `${title} by day`, labels: days.map(showUtcDay), series, show }));
  };
  const total = (part, name) => sum(part.groups, (group) => group[name]);
  const share = ({ nanos, color }) =>
    meter(nanos / usage.charged_nanos, percent(nanos / usage.charged_nanos || 0), color);
  const about = [
    parts.length > MOST_ROWS && `The ${MOST_ROWS} that spent most. The CSV has them all.`,
    by === "tag" && "A request counts under each of its tags.",
  ]
    .filter(Boolean)
    .join(" ");
  return stack(
    totals,
    columns(
      plot("Spend", spend, (value) => money(1e9 * value)),
      plot("Tokens", tokens, number),
    ),
    card(
      `By ${by}`,
      { about, tools: a({ class: "button small", href: csv, download: "" }, "Download CSV") },
      table(parts.slice(0, MOST_ROWS), [
        column("Name", (part) => part.name),
        column("Share of spend", share),
        numeric("Requests", (part) => number(total(part, "requests"))),
        numeric("Input tokens", (part) => number(total(part, "input_tokens"))),
        numeric("Of those, cached", (part) => number(total(part, "cached_input_tokens"))),
        numeric("Output tokens", (part) => number(total(part, "output_tokens"))),
        numeric("Spent", (part) => money(part.nanos)),
      ]),
    ),
  );
}

function balance({ prepaid, balance_nanos, available_nanos }) {
  if (!prepaid) return ["Balance", "Metered", "You have no prepaid limit"];
  return ["Balance", money(balance_nanos), `${money(available_nanos)} after your bookings`];
}

function thisMonth({ month_nanos, monthly_budget_nanos: budget }) {
  return [
    "This month",
    money(month_nanos),
    budget == null ? "spent or booked" : `spent or booked, of ${money(budget)}`,
  ];
}

/** Returns a part for each model, key, or whatever else is grouped by. Those that spent most come first. */
function partsOf(all, by) {
  const colorOf = palette();
  const parts = [...Map.groupBy(all, (group) => nameOf(group, by))].flatMap(([name, namesakes]) => {
    const byId = Map.groupBy(namesakes, ({ group }) => group[by]);
    return [...byId].map(([id, groups]) => ({ groups, name: byId.size > 1 ? `${name} (${id})` : name }));
  });
  return parts
    .map((part) => ({ ...part, id: part.name, nanos: sum(part.groups, (group) => group.charged_nanos) }))
    .sort((one, other) => other.nanos - one.nanos)
    .map((part, rank) => ({ ...part, color: rank < MOST_SERIES ? colorOf(part.id) : "var(--taken)" }));
}

function nameOf({ group, key_name }, by) {
  return [by !== "tenant" && group.tenant, key_name ?? (group[by] || `No ${by}`)].filter(Boolean).join(": ");
}

function plotted(parts) {
  const rest = parts.slice(MOST_SERIES);
  const others = rest.length ? [{ ...rest[0], name: "Others", groups: rest.flatMap(({ groups }) => groups) }] : [];
  return [...parts.slice(0, MOST_SERIES), ...others];
}

function daily(groups, days, valueOf) {
  const byDay = Map.groupBy(groups, ({ group }) => group.day);
  return days.map((day) => sum(byDay.get(day) ?? [], valueOf));
}
