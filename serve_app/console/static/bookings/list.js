// The Bookings page lists the current bookings, or those that have ended.

import { api } from "../lib/api.js";
import { a, div } from "../lib/dom.js";
import { money } from "../lib/format.js";
import { liveQuery } from "../lib/query.js";
import { actions, column, numeric, pager, table } from "../lib/table.js";
import { showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, page, switcher, twoLines } from "../lib/widgets.js";
import { changes } from "./actions.js";
import { addressOf, describeKind, marks, titleOf } from "./describe.js";
import { openBookingForm } from "./form.js";

const SHOWN = {
  live: { query: { starts_before: "9000-01-01T00:00:00Z" }, none: "Nothing is booked. Requests are paid per token." },
  ended: { query: { live: false, newest_first: true }, none: "No booking has ended yet." },
};

export function bookingsPage(query) {
  const shown = (show) => (show === "ended" ? SHOWN.ended : SHOWN.live);
  const list = liveQuery(query, { show: "live", after: "" }, load, draw);

  async function load({ show, after }) {
    const found = await api.get("/bookings", { ...shown(show).query, after, limit: 50 });
    // The bookings of a later page may all have ended since, which does not mean that there are none.
    const isStillShown = list.element.isConnected && list.choices.after === after;
    if (after && !found.data.length && isStillShown) list.choose({ after: "" });
    return found;
  }

  function draw({ data, has_more }, { show, after }) {
    const go = (after) => () => list.choose({ after });
    return div(
      { class: "card" },
      table(data, columns(), shown(show)),
      pager({ first: after && go(""), next: has_more && go(data.at(-1).id) }),
    );
  }

  const tools = [
    switcher("Show", { live: "Current", ended: "Ended" }, list.choices.show, (show) =>
      list.choose({ show, after: "" }),
    ),
    viewer.mayBook && action("New booking", () => openBookingForm(), "primary"),
  ];
  return page("Bookings", { tools }, list.element);
}

function columns() {
  return [
    column("Model", (booking) => twoLines(a({ href: addressOf(booking) }, titleOf(booking)), describeKind(booking))),
    viewer.isStaff && column("Tenant", (booking) => booking.tenant),
    column("When", (booking) => showWindow(booking.booked_start, booking.booked_end)),
    column("State", marks),
    numeric("Price", (booking) => money(booking.price_nanos)),
    numeric("Charged", (booking) => money(booking.charged_nanos)),
    actions((booking) => changes(booking, "small")),
  ];
}
