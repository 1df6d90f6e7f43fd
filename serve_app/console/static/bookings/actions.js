// Looking at a booking, extending it and cancelling it, without leaving the page.

import { api, path } from "../lib/api.js";
import { ask, closer, open, orToast, toast } from "../lib/dialog.js";
import { a, footer } from "../lib/dom.js";
import { money, sum } from "../lib/format.js";
import { checkbox, field } from "../lib/forms.js";
import { showTime, showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, facts } from "../lib/widgets.js";
import { addressOf, isLive, troubles, whatItHas } from "./describe.js";

export function openBooking(id) {
  orToast(api.get(path`/bookings/${id}`).then(summarize));
}

function summarize(booking) {
  open(
    booking.model,
    facts({
      State: badge(booking.state),
      Tenant: viewer.isStaff && booking.tenant,
      When: showWindow(booking.start, booking.end),
      Has: whatItHas(booking),
      Price: money(booking.price_nanos),
      Charged: money(booking.charged_nanos),
    }),
    troubles(booking),
    footer(closer(), changes(booking), a({ class: "button primary", href: addressOf(booking) }, "Details")),
  );
}

export function changes(booking, size = "") {
  if (!viewer.mayActOn(booking.owner_keys) || !isLive(booking)) return null;
  return [
    action("Extend", () => extend(booking), size),
    action("Cancel", () => orToast(cancel(booking)), `danger ${size}`),
  ];
}

function extend(booking) {
  const hours = (new Date(booking.booked_end) - new Date(booking.booked_start)) / 3_600_000;
  ask(`Extend ${booking.model}`, {
    about: `It ends ${showTime(booking.end)}. Each further hour costs ${money(booking.price_nanos / hours)}.`,
    fields: field("Time to add", { name: "duration", value: "30m", required: true }, "Such as 30m or 2h"),
    action: "Extend",
    submit: (body) => api.post(path`/bookings/${booking.id}/extend`, body),
    done: ({ end }) => toast(`Extended until ${showTime(end)}.`),
  });
}

async function cancel(booking) {
  const fee = viewer.isOperator ? 0 : (await api.get(path`/bookings/${booking.id}`)).cancel_fee_nanos;
  const cost = fee ? `Cancelling now costs ${money(fee)}, beside any time used.` : "Only the time used is charged.";
  ask(`Cancel ${booking.model}?`, {
    about: `${showWindow(booking.start, booking.end)}. ${cost}`,
    fields: booking.series && checkbox("Cancel its whole series, earlier bookings too", "series"),
    action: "Cancel the booking",
    tone: "destroy",
    async submit({ series }) {
      const { charged_nanos } = await api.delete(path`/bookings/${booking.id}`, { series });
      if (!series) return `Cancelled. It cost ${money(charged_nanos)}.`;
      // Each of the others may have a fee of its own.
      const all = await api.list("/bookings", { series: booking.series, limit: 1000 });
      return `Cancelled. The whole series cost ${money(sum(all, (one) => one.charged_nanos))}.`;
    },
    done: toast,
  });
}
