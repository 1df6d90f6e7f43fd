// Chooses and shows the days of a report. The ledger's reports count in days of UTC.

import { DAY, now } from "./time.js";
import { switcher } from "./widgets.js";

const PERIODS = { 7: "7 days", 30: "30 days", 90: "90 days" };
const short = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

export const showUtcDay = (day) => short.format(new Date(day));
export const periodSwitcher = ({ choices, choose }) =>
  switcher("Period", PERIODS, choices.days, (days) => choose({ days }));

/** Returns the days of a period that ends today, each as YYYY-MM-DD. */
export function lastDays(period) {
  const count = Object.hasOwn(PERIODS, period) ? Number(period) : 30;
  return Array.from({ length: count }, (_, at) => new Date(now() - (count - 1 - at) * DAY).toISOString().slice(0, 10));
}
