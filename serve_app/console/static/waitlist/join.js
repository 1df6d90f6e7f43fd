// This dialog puts a booking that has no room on the waitlist.

import { addressOf } from "../bookings/describe.js";
import { priced, showQuote } from "../bookings/quote.js";
import { api } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { toast } from "../lib/dialog.js";
import { a } from "../lib/dom.js";
import { field, labelled, pair, timeInput } from "../lib/forms.js";
import { DAY, now, showTime } from "../lib/time.js";
import { notice } from "../lib/widgets.js";
import { describeWindow } from "./describe.js";

/** `booking` is the request that was refused. One for now has no window to wait for, so it needs a deadline. */
export function openWaitlistForm(booking) {
  const request = ({ price, ...values }) => ({
    ...booking,
    ...values,
    max_price_nanos: price === null ? null : Math.round(1e9 * price),
  });
  const deadline = timeInput("deadline", booking.start ? null : new Date(+now() + DAY));
  confirmDialog("Join the waitlist", {
    about: "It is booked as soon as there is room, in order of arrival. Waiting costs nothing.",
    fields: [
      labelled("Deadline", deadline, "Any window that ends by then will do. Leave it blank for this window only"),
      pair(
        field("Highest price", { name: "price", type: "number", min: 0, step: "any", placeholder: "Today's price" }),
        field("Notice", { name: "notice", placeholder: "None" }, "The least time from booking to start, such as 1h"),
      ),
    ],
    preview: (values) => api.post("/waitlist/preview", request(values)),
    show,
    action: "Join",
    submit: (values, confirmation) => api.post(`/waitlist?${confirmation}`, request(values)),
    done: ({ booking: id }) =>
      id
        ? toast("There was room, so it is booked. ", a({ href: addressOf({ id }) }, "Open it"))
        : toast("It is on the waitlist. ", a({ href: "#/waitlist" }, "Show the waitlist")),
  });
}

function show(preview) {
  if (preview.quote) return [notice("", "There is room, so it need not wait."), showQuote(preview.quote)];
  const until = `It waits until ${showTime(preview.waits_until)}.`;
  return priced(describeWindow(preview), until, "At most", preview.max_price_nanos);
}
