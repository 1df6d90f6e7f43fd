// What a booking would cost, or why it cannot be had.

import { div, p, strong } from "../lib/dom.js";
import { money, plural } from "../lib/format.js";
import { MINUTE, showDay, showDuration, showTime, showWindow } from "../lib/time.js";
import { action, notice } from "../lib/widgets.js";

/** Of a quote, or of a booking that was just made. */
export function showTimes({ start, end, occurrences }) {
  const [first, more] = [showWindow(start, end), (occurrences?.length ?? 1) - 1];
  return more > 0 ? `${first}, and ${plural(more, "more time")} until ${showDay(occurrences.at(-1).start)}` : first;
}

export function showQuote(quote) {
  return div(
    { class: "notice price" },
    div(
      p(showTimes(quote)),
      p({ class: "quiet small" }, quote.gpu_type && `${quote.gpu_type}. `, cancelTerms(quote)),
    ),
    div(p({ class: "quiet small" }, "Price"), strong(money(quote.price_nanos))),
  );
}

function cancelTerms({ cancel_notice_s, cancel_fee_percent }) {
  if (!cancel_fee_percent) return "If it is cancelled, only the time used is charged.";
  const until = cancel_notice_s ? `${showDuration(1000 * cancel_notice_s)} before the start` : "the start";
  return `Cancelling is free until ${until}, and then costs ${cancel_fee_percent}% of the time not used.`;
}

/** `take` is given the start of the next free window, if that is wanted. */
export function showConflict({ code, message, nextAvailable }, take) {
  if (code !== "no_capacity" || !nextAvailable) return notice("bad", message);
  const start = new Date(Math.ceil(nextAvailable / MINUTE) * MINUTE);
  const cause = message.replace(/ The next opening is at .*/, "");
  return notice(
    "warn",
    p(cause),
    action(`Take the next free window: ${showTime(start)}`, () => take(start)),
  );
}
