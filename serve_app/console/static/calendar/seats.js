// Seats that overlap are one bar, which is filled to their share of the device at each moment.

import { openBooking } from "../bookings/actions.js";
import { closer, open } from "../lib/dialog.js";
import { footer, span } from "../lib/dom.js";
import { percent, plural } from "../lib/format.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { now, showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, twoLines } from "../lib/widgets.js";

/** Groups the seats that overlap. `seats` must be sorted by their starts. */
export function seatGroups(seats) {
  const groups = [];
  for (const seat of seats) {
    if (!(seat.start < groups.at(-1)?.end)) groups.push({ start: seat.start, end: seat.end, claims: [] });
    const group = groups.at(-1);
    group.claims.push(seat);
    if (seat.end > group.end) group.end = seat.end;
  }
  return groups;
}

export function seatsBar(group, window, book) {
  const levels = sharesOf(group.claims);
  const [left, right] = [window.place(group.start), window.place(group.end)];
  const across = (at) => (100 * (window.place(at) - left)) / (right - left);
  const mark = ({ start, end, share }) => {
    const style = { left: `${across(start)}%`, right: `${100 - across(end)}%`, height: `${100 * Math.min(1, share)}%` };
    return span({ class: "share", style });
  };
  const known = group.claims.filter((seat) => seat.id);
  const count = plural(group.claims.length, "seat");
  const most = percent(Math.max(...levels.map(({ share }) => share)));
  return {
    ...group,
    kind: "seats",
    name: known[0]?.model ?? "Taken",
    note: [
      count,
      !viewer.isStaff && known.length && `${known.length} yours`,
      levels.length > 1 ? `up to ${most}` : most,
    ]
      .filter(Boolean)
      .join(" · "),
    marks: levels.map(mark),
    onclick: () => openSeats(group, book),
  };
}

function sharesOf(seats) {
  const edges = seats.flatMap(({ start, end, share }) => [
    [start, share],
    [end, -share],
  ]);
  edges.sort(([one], [other]) => one - other);
  let share = 0;
  const levels = edges.map(([start, change], at) => ({ start, end: edges[at + 1]?.[0], share: (share += change) }));
  return levels.filter(({ start, end }) => start < end);
}

function openSeats({ claims, start, end }, book) {
  const another = {
    kind: "seat",
    model: claims.find((seat) => seat.model)?.model,
    start: start > now() ? start : null,
    end,
  };
  open(
    "Seats on this device",
    table(claims, [
      column("Seat", (seat) => twoLines(seat.tenant ?? "Taken", showWindow(seat.start, seat.end))),
      numeric("Share", (seat) => percent(seat.share)),
      actions((seat) => seat.id && action("Open", () => openBooking(seat.id), "small")),
    ]),
    footer(closer(), viewer.mayBook && end > now() && action("Book a seat", () => book(another), "primary")),
  );
}
