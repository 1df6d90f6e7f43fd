// A row shows one device, and the bookings and maintenance that take its time.

import { openBooking } from "../bookings/actions.js";
import { titleOf } from "../bookings/describe.js";
import { openBookingForm } from "../bookings/form.js";
import { close, closer, open } from "../lib/dialog.js";
import { button, div, footer, p, span, strong } from "../lib/dom.js";
import { palette, shortId } from "../lib/format.js";
import { now, showTime, showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action } from "../lib/widgets.js";
import { removeMaintenance } from "../operator/maintenance.js";
import { beginDrag } from "./drag.js";
import { seatGroups, seatsBar } from "./seats.js";

/** A bar that is narrower than this share of the window has no space for a label. */
const MIN_SHARE_FOR_LABEL = 0.05;

export const colorOf = palette();

export function row(device, window) {
  const claims = device.claims.map((claim) => ({ ...claim, start: new Date(claim.start), end: new Date(claim.end) }));
  const book = (times) => viewer.mayBook && openBookingForm({ device: device.id, type: device.type, ...times });

  /** Draws one bar. Overlapping seats are drawn together, so their bar has several `claims`. */
  function bar({ start, end, name, note, kind, onclick, marks, claims }) {
    const [known, another] = new Set(claims.flatMap((claim) => claim.tenant ?? []));
    // Formatting a range is slow, and a month has thousands of bars.
    const when = window.days === 1 ? showWindow(start, end) : `${showTime(start)} – ${showTime(end)}`;
    const title = [name, note, when].filter(Boolean).join(", ");
    const style = { ...window.box(start, end), "--color": another ? "var(--mixed)" : known ? colorOf(known) : "" };
    const isWide = window.place(end) - window.place(start) > MIN_SHARE_FOR_LABEL;
    const classes = `claim ${kind} ${known ? "" : "others"} ${end <= now() ? "ended" : ""}`;
    return button(
      { key: claims[0].id ?? +start, class: classes, tabindex: -1, title, "aria-label": title, style, onclick },
      marks,
      isWide && span({ class: "words" }, strong(name), span(note)),
    );
  }

  function changeover({ start, end }) {
    return span({ class: "changeover", style: window.box(new Date(start), new Date(end)) });
  }

  const seats = seatGroups(claims.filter(({ kind }) => kind === "seat")).map((group) => seatsBar(group, window, book));
  const others = claims
    .filter(({ kind }) => kind !== "seat")
    .map((claim) => ({ ...claim, ...describe(claim), claims: [claim] }));
  const bars = [...seats, ...others].sort((one, other) => one.start - other.start);
  const start = window.start > now() ? window.start : null;
  return div(
    { class: "row", key: device.id, role: "group", "aria-label": `${device.node} ${shortId(device.id)}` },
    button(
      { class: "device", tabindex: -1, title: `${device.id}\n${device.type}`, onclick: () => book({ start }) },
      div(strong(device.node), span(shortId(device.id))),
      device.in_service ? span(device.type) : span({ class: "out" }, "Out of service"),
    ),
    div(
      { class: "track", onpointerdown: viewer.mayBook ? (event) => beginDrag(event, window, bars, book) : null },
      window.span !== "month" && device.changeovers.map(changeover), // In a month they would be narrower than a pixel.
      bars.map(bar),
      device.has_more && span({ class: "more" }, "More are booked than fit. Choose a shorter span."),
    ),
  );
}

function describe(claim) {
  const tell = (title, text, more) => () => open(title, p(text), footer(more, closer()));
  const when = () => showWindow(claim.start, claim.end);
  if (claim.kind === "drain") {
    return { name: "Drained", onclick: tell("Drained", "This device is out of service until further notice.") };
  }
  if (claim.kind === "not_offered") {
    return { name: "Not offered", onclick: tell("Not offered", "This device's owner does not offer it at this time.") };
  }
  if (claim.kind === "maintenance") {
    const remove = viewer.isOperator && action("Remove", () => (close(), removeMaintenance(claim)), "danger");
    return {
      name: "Maintenance",
      note: claim.reason,
      onclick: tell("Maintenance", [when(), ". ", claim.reason], remove),
    };
  }
  if (!claim.id) return { name: "Taken", onclick: () => tell("Taken", `Another tenant has this device: ${when()}.`)() };
  const note = viewer.isStaff ? claim.tenant : claim.state;
  return { name: titleOf(claim), note, kind: `gpu ${claim.state}`, onclick: () => openBooking(claim.id) };
}
