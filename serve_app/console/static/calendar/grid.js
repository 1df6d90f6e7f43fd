// The grid has devices down the side and time across. Only the rows near those in view are fetched and drawn, so that
// it stays quick with hundreds of devices.

import { api } from "../lib/api.js";
import { div, span, strong } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { live } from "../lib/live.js";
import { HOUR, now, showClock } from "../lib/time.js";
import { empty } from "../lib/widgets.js";
import { demandRow } from "./demand.js";
import { moveFocus } from "./keyboard.js";
import { row } from "./row.js";

const ROW_PX = 48;
const MOST_IN_VIEW = 30;
/** This many rows are fetched beyond each edge, and scrolling this far fetches again. */
const SPARE = 5;

/** Makes the grid. `showing` is called with the tenants whose bookings are drawn. */
export function grid(window, search, showing) {
  const firstWanted = () => Math.max(0, SPARE * (Math.floor(scroller.scrollTop / ROW_PX / SPARE) - 1));
  let [offset, isPlaced, isFollowing] = [0, false, false];

  async function load() {
    const limit = Math.min(MOST_IN_VIEW, Math.ceil(innerHeight / ROW_PX)) + 2 * SPARE;
    const query = { start: window.start.toISOString(), end: window.end.toISOString(), search, offset, limit };
    return { ...(await api.get("/calendar", query)), first: query.offset };
  }

  function draw({ devices, total, first, unmet_demand }) {
    showing([...new Set(devices.flatMap(({ claims }) => claims.flatMap(({ tenant }) => tenant ?? [])))].sort());
    if (!total) return empty(search ? "No device matches." : "There is no device to book yet.");
    if (!isPlaced) requestAnimationFrame(scrollToNow);
    isPlaced = true;
    const ticks = window.ticks();
    const atNow = window.start <= now() && now() < window.end && { left: `${100 * window.place(now())}%` };
    const clock = atNow && window.days === 1 && strong({ class: "clock", style: atNow }, showClock(now()));
    const rows = { height: `${total * ROW_PX}px`, "padding-top": `${Math.min(first, total) * ROW_PX}px` };
    return div(
      { class: `canvas ${window.span}`, style: { "--row": `${ROW_PX}px` } },
      div(
        { class: "ruler" },
        div({ class: "device" }, plural(total, "device")),
        div({ class: "track" }, ticks.filter((one) => !clock || !isNearNow(one)).map(tick), clock),
      ),
      div(
        { class: "backdrop" },
        ticks.map((one) => tick({ ...one, text: "" })),
        span({ class: "past", style: window.box(window.start, now()) }),
        atNow && span({ class: "now", style: atNow }),
      ),
      div(
        { class: "rows", style: rows },
        devices.map((device) => row(device, window)),
      ),
      unmet_demand?.length > 0 && demandRow(unmet_demand, window),
    );
  }

  const isNearNow = ({ start }) => now() - 2 * HOUR < start && start < +now() + HOUR;

  function tick({ start, end, text }) {
    const isWeekend = window.days > 1 && start.getDay() % 6 === 0;
    return span({ class: isWeekend ? "weekend" : null, style: window.box(start, end) }, text);
  }

  function scrollToNow() {
    const track = scroller.querySelector(".track");
    if (track && now() < window.end) scroller.scrollLeft = window.place(now()) * track.offsetWidth - 60;
  }

  /** Fetches the rows that have come into view, with one request at a time however quickly the grid scrolls. */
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
