// Shows the steps from a booking's sale to its first token, and which one it has reached.

import { li, ol, p, section } from "../lib/dom.js";
import { localize, showTime } from "../lib/time.js";
import { meter } from "../lib/widgets.js";

const STEPS = ["Booked", "Download", "Load", "Check", "Active"];
const BARE_STEPS = ["Booked", "Clear", "Active"];

function stepOf({ state, download_percent, bare }) {
  if (bare && ["loading", "verifying"].includes(state)) return "Clear";
  if (state === "loading") return download_percent == null ? "Load" : "Download";
  return { scheduled: "Booked", verifying: "Check", active: "Active" }[state];
}

export function progress(booking) {
  const steps = booking.bare ? BARE_STEPS : STEPS;
  const at = steps.indexOf(stepOf(booking));
  const step = (name, n) => {
    const isDone = n < at || (n === at && ["scheduled", "active"].includes(booking.state));
    return li({ class: isDone && "done", "aria-current": n === at && "step" }, name);
  };
  const work = booking.bare ? "empty its GPUs" : "load and check its model";
  const changeover = `Its changeover begins ${showTime(booking.changeover_start)}, to ${work}.`;
  const early = booking.state === "scheduled" && changeover;
  const why = localize(booking.waiting_for) ?? early;
  return section(
    { class: "card", key: "progress", "aria-label": "Progress" },
    ol({ class: "steps" }, steps.map(step)),
    booking.download_percent != null &&
      meter(booking.download_percent / 100, `${booking.download_percent}% of this file`),
    why && p({ class: "quiet centered", role: "status" }, why),
  );
}
