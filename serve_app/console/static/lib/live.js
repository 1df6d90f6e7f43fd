// A live part of a page loads its data, draws it, and keeps it current for as long as it is shown.

import { div, p, redraw } from "./dom.js";
import { failure, notice } from "./widgets.js";

const DEFAULT_INTERVAL_MS = 5000;

/** Returns an element that can also `refresh()` or `redraw()` at once. `everyMs` may be a function of the data. */
export function live(load, draw, everyMs = DEFAULT_INTERVAL_MS) {
  const element = div({ class: "live", "aria-busy": "true" }, p({ class: "loading" }, "Loading…"));
  let turn = 0;
  let data, error, timer;

  function show() {
    const stale = error && notice("warn stale", `This may be out of date. ${error.message}`);
    if (data) redraw(element, draw(data), stale);
    else if (error) redraw(element, failure(error, refresh));
  }

  async function refresh() {
    const myTurn = ++turn;
    clearTimeout(timer);
    const outcome = await load().then(
      (fresh) => [fresh, null],
      (refusal) => [data, refusal],
    );
    if (myTurn !== turn) return; // A later refresh has begun, so this answer is stale.
    [data, error] = outcome;
    show();
    element.ariaBusy = null;
    const wait = error ? DEFAULT_INTERVAL_MS : typeof everyMs === "number" ? everyMs : everyMs(data);
    timer = setTimeout(() => element.isConnected && !document.hidden && refresh(), wait);
  }

  refresh();
  return Object.assign(element, { refresh, redraw: show });
}

export function refreshAll() {
  for (const element of document.querySelectorAll(".live")) element.refresh();
}

document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
