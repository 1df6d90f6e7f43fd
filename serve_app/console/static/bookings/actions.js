// These dialogs show, extend and cancel a booking without leaving the page.

import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { closer, open, orToast, toast } from "../lib/dialog.js";
import { a, footer } from "../lib/dom.js";
import { money, sum } from "../lib/format.js";
import { checkbox, field } from "../lib/forms.js";
import { showTime, showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, facts } from "../lib/widgets.js";
import { addressOf, describeKind, isLive, marks, problemNotices, titleOf } from "./describe.js";
import { showCancellation, showExtension } from "./quote.js";

export function openBooking(id) {
  orToast(api.get(path`/bookings/${id}`).then(summarize));
}

function summarize(booking) {
  open(
    titleOf(booking),
    facts({
      State: marks(booking),
      Tenant: viewer.isStaff && booking.tenant,
      When: showWindow(booking.start, booking.end),
      Has: describeKind(booking),
      Price: money(booking.price_nanos),
      Charged: money(booking.charged_nanos),
    }),
    problemNotices(booking),
    footer(closer(), changes(booking), a({ class: "button primary", href: addressOf(booking) }, "Details")),
  );
}

export function changes(booking, size = "") {
  if (!viewer.mayActOn(booking.owner_keys) || !isLive(booking)) return null;
  return [
    viewer.mayBook && action("Extend", () => extend(booking), size),
    action("Cancel", () => cancel(booking), `danger ${size}`),
  ];
}

function extend({ id, model, end }) {
  confirmDialog(`Extend ${titleOf({ model })}`, {
    about: `It ends ${showTime(end)}.`,
    fields: field("Time to add", { name: "duration", value: "30m", required: true }, "Such as 30m or 2h"),
    preview: (body) => api.post(path`/bookings/${id}/extend/preview`, body),
    show: showExtension,
    action: "Extend",
    submit: (body, confirmation) => api.post(path`/bookings/${id}/extend?` + confirmation, body),
    done: ({ end }) => toast(`Extended until ${showTime(end)}.`),
  });
}

function cancel(booking) {
  confirmDialog(`Cancel ${titleOf(booking)}?`, {
    fields: booking.series && checkbox("Cancel its whole series, earlier bookings too", "series"),
    preview: ({ series = false }) => api.post(path`/bookings/${booking.id}/cancel/preview?series=${series}`),
    show: showCancellation,
    action: "Cancel the booking",
    tone: "destroy",
    async submit({ series = false }, confirmation) {
      const { charged_nanos } = await api.delete(path`/bookings/${booking.id}?series=${series}&` + confirmation);
      if (!series) return `Cancelled. It cost ${money(charged_nanos)}.`;
      const all = await api.list("/bookings", { series: booking.series, limit: 1000 });
      return `Cancelled. The whole series cost ${money(sum(all, (one) => one.charged_nanos))}.`;
    },
    done: toast,
  });
}
