// The Earnings page shows what each device earned, and its booked time beside the time that it was used. It shows
// providers apart, since they earn nothing and have a cost.

import { api, url } from "../lib/api.js";
import { lastDays, periodSwitcher, showUtcDay } from "../lib/days.js";
import { a } from "../lib/dom.js";
import { money, number, shortId } from "../lib/format.js";
import { bars } from "../lib/plots.js";
import { liveQuery } from "../lib/query.js";
import { column, numeric, pager, table } from "../lib/table.js";
import { card, empty, meter, page, stack, stats, twoLines } from "../lib/widgets.js";
import { hostAccounts } from "./host-earnings.js";
import { loadRentals, rentalsCard } from "./rentals.js";

const ROWS = 50;

const kindOf = ({ group: { device } }) => (!device ? "rent" : device.startsWith("provider-") ? "providers" : "devices");
const hours = (seconds) => `${number(seconds / 3600)} h`;
const share = (percent) => (percent == null ? "–" : `${Math.round(percent)}%`);

export function earningsPage(query) {
  const turn = (first) => () => report.choose({ first });
  const drawPage = (data, { first }) => draw(data, Number(first) || 0, turn);
  const report = liveQuery(query, { days: "30", first: "" }, load, drawPage, 120_000);
  return page("Earnings", { about: "In days of UTC.", tools: periodSwitcher(report) }, report.element);
}

async function load({ days: period }) {
  const days = lastDays(period);
  const [daily, devices] = await Promise.all(
    ["day", "node,device"].map((group_by) => api.get("/earnings", { from: days[0], group_by })),
  );
  const parts = Object.groupBy(devices.groups, kindOf);
  return { days, daily, hosts: await api.list("/host-accounts"), rentals: await loadRentals(), devices: [], ...parts };
}

function draw({ days, daily, hosts, devices, providers, rent, rentals }, first, turn) {
  const byDay = new Map(daily.groups.map((group) => [group.group.day, group]));
  const series = [
    ["Bookings", "booking_nanos"],
    ["Spot", "spot_nanos"],
  ].map(([name, field], n) => {
    return { name, color: `var(--series-${n})`, values: days.map((day) => (byDay.get(day)?.[field] ?? 0) / 1e9) };
  });
  const plot = { title: "Earnings by day", labels: days.map(showUtcDay), series, show: (value) => money(1e9 * value) };
  const csv = url("/earnings", { from: days[0], group_by: "day,node,device", format: "csv" });
  return stack(
    stats(
      ["Earned", money(daily.earned_nanos), `${money(daily.spot_nanos)} of it from spot`],
      ["Device time", hours(daily.known_s), `in ${days.length} days`],
      ["Booked", share(daily.booked_percent), hours(daily.booked_s)],
      ["Used", share(daily.busy_percent), `${hours(daily.busy_s)} with work running`],
      hosts.length > 0 && ["Hosts' share", money(daily.host_share_nanos), "of what was earned"],
      providers && ["Provider cost", money(daily.provider_cost_nanos), "for every attempt"],
      rent && ["Rent", money(daily.rent_nanos), "of machines, so far"],
    ),
    card("By day", {}, daily.earned_nanos ? bars(plot) : empty("Nothing was earned in these days.")),
    card(
      "By device",
      { tools: a({ class: "button small", href: csv, download: "" }, "Download CSV") },
      table(devices.slice(first, first + ROWS), COLUMNS, {
        none: "No device has been seen yet.",
        key: ({ group }) => group.device,
      }),
      pager({ first: first > 0 && turn(""), next: first + ROWS < devices.length && turn(first + ROWS) }),
    ),
    hosts.length > 0 && hostAccounts(hosts),
    providers &&
      card(
        "By provider",
        { about: "The cost follows from each provider's cost prices in the configuration." },
        table(providers, PROVIDER_COLUMNS, { key: ({ group }) => group.device }),
      ),
    rentalsCard(rentals),
  );
}

function time(seconds, percent, color) {
  return percent == null ? "–" : meter(percent / 100, `${share(percent)} · ${hours(seconds)}`, color);
}

const COLUMNS = [
  column("Device", ({ group }) => twoLines(shortId(group.device), group.node)),
  column("Booked", (device) => time(device.booked_s, device.booked_percent, "var(--series-0)")),
  column("Used", (device) => time(device.busy_s, device.busy_percent, "var(--series-1)")),
  numeric("Bookings", (device) => money(device.booking_nanos)),
  numeric("Spot", (device) => money(device.spot_nanos)),
  numeric("Earned", (device) => money(device.earned_nanos)),
];

const PROVIDER_COLUMNS = [
  column("Provider", ({ group }) => group.device),
  numeric("Requests", (provider) => number(provider.requests)),
  numeric("Charged to tenants", (provider) => money(provider.provider_charged_nanos)),
  numeric("Cost", (provider) => money(provider.provider_cost_nanos)),
];
