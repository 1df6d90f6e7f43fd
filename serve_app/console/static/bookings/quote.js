// Shows what making, extending or cancelling a booking would cost, or why it cannot be done.

import { div, p, strong } from "../lib/dom.js";
import { money, plural } from "../lib/format.js";
import { MINUTE, now, showDay, showDuration, showTime, showWindow } from "../lib/time.js";
import { action, longList, notice } from "../lib/widgets.js";
import { describeTerms } from "./bare.js";
import { describeSize } from "./describe.js";

/** Describes the times of a quote, or of a booking that was just made. */
export function showTimes({ start, end, occurrences }) {
  const [first, more] = [showWindow(start, end), (occurrences?.length ?? 1) - 1];
  return more > 0 ? `${first}, and ${plural(more, "more time")} until ${showDay(occurrences.at(-1).start)}` : first;
}

export function showQuote(quote) {
  const opening = ` Once a seat is served, ${money(quote.opening_nanos)} for its first input is charged in any case.`;
  const what = [quote.gpu_type, describeSize(quote), ...describeTerms(quote.bare)].filter(Boolean).map((part) => `${part}. `);
  const terms = [what, cancelTerms(quote), quote.opening_nanos > 0 && opening];
  const device = quote.cheaper_gpu_nanos;
  return [
    priced(showTimes(quote), terms, "Price", quote.price_nanos),
    quote.untrusted_host && notice("warn", "It is on an untrusted host, whose owner can read its prompts."),
    device != null && notice("warn", `A whole device costs less for the same time: ${money(device)}.`),
  ];
}

export function showExtension({ end, added_nanos, price_nanos }) {
  const added = `The added time costs ${money(added_nanos)}.`;
  return priced(`It will end ${showTime(end)}`, added, "New total", price_nanos);
}

export function showCancellation({ bookings, fee_nanos, used_nanos }) {
  if (!bookings.length) throw new Error("It has ended already, so there is nothing to cancel.");
  const charged = bookings.filter((one) => one.fee_nanos);
  const times = showTimes({ ...bookings[0], occurrences: bookings });
  const used = `Any time used is charged too: ${money(used_nanos)} so far.`;
  const name = charged.some(({ start }) => new Date(start) <= now()) ? "Fee, at most" : "Fee";
  const fee = (one) => `${showWindow(one.start, one.end)}: ${money(one.fee_nanos)}`;
  return [
    priced(`This ends ${plural(bookings.length, "booking")}: ${times}`, used, name, fee_nanos),
    bookings.length > 1 && charged.length > 0 && notice("warn", "These have a fee:", longList(charged.map(fee))),
  ];
}

export function priced(what, terms, name, nanos) {
  return div(
    { class: "notice price" },
    div(p(what), p({ class: "quiet small" }, terms)),
    div(p({ class: "quiet small" }, name), strong(money(nanos))),
  );
}

function cancelTerms({ start, cancel_notice_s, cancel_fee_percent }) {
  if (!cancel_fee_percent) return "If it is cancelled, only the time used is charged.";
  const fee = `${cancel_fee_percent}% of the time not used`;
  if (new Date(start) - now() <= 1000 * cancel_notice_s) return `It starts so soon that cancelling costs ${fee}.`;
  const until = cancel_notice_s ? `${showDuration(1000 * cancel_notice_s)} before the start` : "the start";
  return `Cancelling is free until ${until}, and then costs ${fee}.`;
}

/**
 * Shows a refusal. If it lacks only room, it offers a button that calls `take` with the start of the next free window,
 * and one that calls `wait`, if that is given.
 */
export function showConflict({ code, message, nextAvailable }, take, wait) {
  const waiting = wait && action("Wait for room", wait);
  if (code === "no_device_in_service") return notice("warn", p(message), waiting);
  if (code !== "no_capacity" || !nextAvailable) return notice("bad", message);
  const start = new Date(Math.ceil(nextAvailable / MINUTE) * MINUTE);
  const cause = message.replace(/ The next opening is at .*/, "");
  return notice(
    "warn",
    p(cause),
    action(`Take the next free window: ${showTime(start)}`, () => take(start)),
    " ",
    waiting,
  );
}
