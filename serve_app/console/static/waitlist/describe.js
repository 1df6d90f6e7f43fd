// Describes an entry of the waitlist in words, and in the columns that every table of entries has.

import { describeKind, titleOf } from "../bookings/describe.js";
import { money } from "../lib/format.js";
import { column, numeric } from "../lib/table.js";
import { showDuration, showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { twoLines } from "../lib/widgets.js";

export function describeWindow({ start, deadline, duration_s }) {
  const isFlexible = new Date(deadline) - new Date(start) > 1000 * duration_s + 1;
  return `${isFlexible ? `${showDuration(1000 * duration_s)} within ` : ""}${showWindow(start, deadline)}`;
}

export function entryColumns() {
  return [
    column("Model", (entry) => twoLines(titleOf(entry), describeKind({ ...entry, devices: { length: entry.gpus } }))),
    viewer.isStaff && column("Tenant", (entry) => entry.tenant),
    column("When", describeWindow),
    numeric("At most", (entry) => money(entry.max_price_nanos)),
  ];
}
