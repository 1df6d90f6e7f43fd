// The Bookings page.

import { api } from "../lib/api.js";
import { a, div } from "../lib/dom.js";
import { money } from "../lib/format.js";
import { chosen } from "../lib/query.js";
import { actions, column, figure, pager, table } from "../lib/table.js";
import { showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, page, switcher, twoLines } from "../lib/widgets.js";
import { changes } from "./actions.js";
import { addressOf, whatItHas } from "./describe.js";
import { openBookingForm } from "./form.js";

const SHOWN = {
  live: { query: { starts_before: "9000-01-01T00:00:00Z" }, none: "Nothing is booked. Requests are paid per token." },
  ended: { query: { live: false, newest_first: true }, none: "No booking has ended yet." },
};

export function bookingsPage(query) {
  const shown = (show) => (show === "ended" ? SHOWN.ended : SHOWN.live);
  const load = ({ show, after }) => api.get("/bookings", { ...shown(show).query, after, limit: 50 });
  const list = chosen(query, { show: "live", after: "" }, load, draw);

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
    viewer.mayChange && action("New booking", () => openBookingForm(), "primary"),
  ];
  return page("Bookings", { tools }, list.element);
}

function columns() {
  return [
    column("Model", (booking) => twoLines(a({ href: addressOf(booking) }, booking.model), whatItHas(booking))),
    viewer.isStaff && column("Tenant", (booking) => booking.tenant),
    column("When", (booking) => showWindow(booking.booked_start, booking.booked_end)),
    column("State", (booking) => [badge(booking.state), " ", booking.at_risk && badge("at risk")]),
    figure("Price", (booking) => money(booking.price_nanos)),
    figure("Charged", (booking) => money(booking.charged_nanos)),
    actions((booking) => changes(booking, "small")),
  ];
}
