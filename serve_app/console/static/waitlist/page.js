// The Waitlist page lists the bookings that wait for room, and what became of those of the last week.

import { addressOf } from "../bookings/describe.js";
import { api, path } from "../lib/api.js";
import { orToast, toast } from "../lib/dialog.js";
import { a, div } from "../lib/dom.js";
import { refreshAll } from "../lib/live.js";
import { liveQuery } from "../lib/query.js";
import { actions, column, pager, table } from "../lib/table.js";
import { localize } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, page, twoLines } from "../lib/widgets.js";
import { entryColumns } from "./describe.js";

const ABOUT = "An entry is booked when room appears, in order of arrival.";
const NONE = "Nothing is on the waitlist. A new booking that has no room can join it.";

export function waitlistPage(query) {
  const list = liveQuery(query, { after: "" }, ({ after }) => api.get("/waitlist", { after, limit: 50 }), draw);

  function draw({ data, has_more }, { after }) {
    const go = (after) => () => list.choose({ after });
    return div(
      { class: "card" },
      table(data, [...entryColumns(), column("State", state), actions(next)], { none: NONE }),
      pager({ first: after && go(""), next: has_more && go(data.at(-1).id) }),
    );
  }

  return page("Waitlist", { about: ABOUT }, list.element);
}

function state({ state, reason, hindrance }) {
  return twoLines(badge(state), localize(hindrance ? `It cannot be booked now. ${hindrance.message}` : reason));
}

function next({ id, state, booking, owner_keys }) {
  if (booking) return a({ class: "button small", href: addressOf({ id: booking }) }, "Open the booking");
  const withdraw = () => orToast(api.delete(path`/waitlist/${id}`).then(() => toast("Withdrawn."))).then(refreshAll);
  return state === "waiting" && viewer.mayActOn(owner_keys) && action("Withdraw", withdraw, "danger small");
}
