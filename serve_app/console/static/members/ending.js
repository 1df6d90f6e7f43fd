// Shows what ends when members are removed or a tenant is archived.

import { money } from "../lib/format.js";
import { facts } from "../lib/widgets.js";

export function ending({ members, keys, sign_ins, feeds, bookings, fee_nanos, balance_nanos }) {
  return facts({
    "Members who leave": members,
    "Keys that end": String(keys),
    "Sign-ins that end": sign_ins,
    "Feeds that end": feeds,
    "Bookings that end": String(bookings.length),
    "Cancellation fees": fee_nanos && money(fee_nanos),
    "Balance that stays": balance_nanos != null && money(balance_nanos),
  });
}
