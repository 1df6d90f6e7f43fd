// Lets the viewer choose a time by dragging over a row's free time. A click or a tap chooses an hour.

import { div, strong } from "../lib/dom.js";
import { HOUR, now, showClocks, showDuration, showWindow } from "../lib/time.js";

const CLICK_PX = 4;
const WORDS_PX = 110;

export function beginDrag(down, window, bars, book) {
  const track = down.currentTarget;
  if (down.button !== 0 || down.target !== track) return;
  const timeAt = ({ clientX }) => window.timeAt((clientX - track.getBoundingClientRect().left) / track.offsetWidth);
  const anchor = timeAt(down);
  const opens = Math.max(now(), ...bars.map(({ end }) => end).filter((end) => end <= anchor));
  const closes = Math.min(...bars.map(({ start }) => start).filter((start) => start > anchor));

  /** Returns the chosen range in whole steps, kept within the free time around where the drag began. */
  function chosen(event) {
    const [early, late] = [anchor, timeAt(event)].sort((one, other) => one - other);
    const isClick = Math.abs(event.clientX - down.clientX) < CLICK_PX;
    const end = isClick ? +window.floor(early) + HOUR : window.ceil(late);
    return { start: new Date(Math.max(opens, window.floor(early))), end: new Date(Math.min(closes, end)) };
  }

  // The outline is outside the rows, which a refresh may redraw under the pointer.
  const outline = div({ class: "selection" });
  function show(event) {
    const { start, end } = chosen(event);
    const { left, top, width, height } = track.getBoundingClientRect();
    const [from, to] = [window.place(start), window.place(end)];
    const box = { left: left + from * width, width: (to - from) * width, top, height };
    for (const side in box) outline.style[side] = `${box[side]}px`;
    outline.hidden = start >= end;
    const isInside = end < window.end && window.days === 1 && box.width > WORDS_PX;
    const when = (isInside ? showClocks : showWindow)(start, Math.max(start, end));
    const words = div({ class: isInside ? "inside" : "above" }, strong(when), " ", showDuration(end - start));
    outline.replaceChildren(words);
    document.body.append(outline);
  }

  function finish(event) {
    const { start, end } = chosen(event);
    stop();
    if (start < end) book({ start: start > now() ? start : null, end });
  }

  function stop() {
    listening.abort();
    outline.remove();
  }

  const listening = new AbortController();
  const on = (name, listener) => addEventListener(name, listener, { signal: listening.signal });
  on("pointermove", show);
  on("pointerup", finish);
  on("pointercancel", stop); // This happens when a finger scrolls.
  on("keydown", ({ key }) => key === "Escape" && stop());
}
