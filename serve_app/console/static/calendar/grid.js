// Devices down the side and time across. Only the rows near those in view are fetched and drawn.

import { api } from "../lib/api.js";
import { div, span } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { live } from "../lib/live.js";
import { now } from "../lib/time.js";
import { empty } from "../lib/widgets.js";
import { moveFocus } from "./keyboard.js";
import { row } from "./row.js";

const ROW_PX = 48;
const MOST_IN_VIEW = 30;
/** Rows beyond each edge, and how far it scrolls before it fetches again. */
const SPARE = 5;

export function grid(window, search) {
  const firstWanted = () => Math.max(0, SPARE * (Math.floor(scroller.scrollTop / ROW_PX / SPARE) - 1));
  let [offset, isPlaced, isFollowing] = [0, false, false];

  async function load() {
    const limit = Math.min(MOST_IN_VIEW, Math.ceil(innerHeight / ROW_PX)) + 2 * SPARE;
    const query = { start: window.start.toISOString(), end: window.end.toISOString(), search, offset, limit };
    return { ...(await api.get("/calendar", query)), first: query.offset };
  }

  function draw({ devices, total, first }) {
    if (!total) return empty(search ? "No device matches." : "There is no device to book yet.");
    if (!isPlaced) requestAnimationFrame(scrollToNow);
    isPlaced = true;
    const ticks = window.ticks();
    const rows = { height: `${total * ROW_PX}px`, "padding-top": `${Math.min(first, total) * ROW_PX}px` };
    return div(
      { class: `canvas ${window.span}`, style: { "--row": `${ROW_PX}px` } },
      div(
        { class: "ruler" },
        div({ class: "device" }, plural(total, "device")),
        div({ class: "track" }, ticks.map(tick)),
      ),
      div(
        { class: "backdrop" },
        ticks.map((one) => tick({ ...one, text: "" })),
        span({ class: "past", style: window.box(window.start, now()) }),
      ),
      div(
        { class: "rows", style: rows },
        devices.map((device) => row(device, window)),
      ),
      window.start <= now() && now() < window.end && nowLine(),
    );
  }

  function tick({ start, end, text }) {
    const isWeekend = window.days > 1 && start.getDay() % 6 === 0;
    return span({ class: isWeekend ? "weekend" : null, style: window.box(start, end) }, text);
  }

  function nowLine() {
    return div({ class: "overlay" }, span({ class: "now", style: { left: `${100 * window.place(now())}%` } }));
  }

  function scrollToNow() {
    const track = scroller.querySelector(".track");
    if (track && now() < window.end) scroller.scrollLeft = window.place(now()) * track.offsetWidth - 60;
  }

  /** One request at a time, however quickly it scrolls. */
  async function onscroll() {
    if (isFollowing) return;
    isFollowing = true;
    while (scroller.isConnected && offset !== firstWanted()) {
      offset = firstWanted();
      await rows.refresh();
    }
    isFollowing = false;
  }

  const rows = live(load, draw, 10_000);
  const style = { "--most": `${MOST_IN_VIEW * ROW_PX}px` };
  const attributes = { class: "grid", tabindex: 0, role: "group", "aria-label": "Devices over time", style };
  const scroller = div({ ...attributes, onscroll, onkeydown: moveFocus }, rows);
  return scroller;
}
