// Lists the bookings that maintenance or a drain affects, and whose they are.

import { addressOf, titleOf } from "../bookings/describe.js";
import { a } from "../lib/dom.js";
import { listed, plural } from "../lib/format.js";
import { showWindow } from "../lib/time.js";
import { longList, notice } from "../lib/widgets.js";

export const linkTo = (booking) => a({ href: addressOf(booking) }, `${titleOf(booking)} for ${booking.tenant}`);

/** Makes the notice, or null for no bookings. `outcome` completes "3 bookings of search and vision …". */
export function affected(bookings, outcome, tone = "warn") {
  if (!bookings.length) return null;
  const tenants = listed([...new Set(bookings.map(({ tenant }) => tenant))].sort());
  const line = (one) => [linkTo(one), `, ${showWindow(one.start, one.end)}`];
  return notice(tone, `${plural(bookings.length, "booking")} of ${tenants} ${outcome}:`, longList(bookings.map(line)));
}
