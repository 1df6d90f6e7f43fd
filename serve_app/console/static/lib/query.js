// A page's choices live in its address, so that a reload or a link shows the same thing.

import { div } from "./dom.js";
import { live } from "./live.js";

export function remember(choices) {
  const given = new URLSearchParams(Object.entries(choices).filter(([, value]) => value));
  history.replaceState(null, "", `${location.hash.split("?")[0] || "#/calendar"}?${given}`);
}

/** Makes a live part that starts afresh at each `choose`, so that an old answer never passes for the new one. */
export function liveQuery(query, defaults, load, draw, everyMs) {
  const choices = Object.fromEntries(Object.entries(defaults).map(([name, value]) => [name, query.get(name) ?? value]));
  const show = (fixed) =>
    live(
      () => load(fixed),
      (data) => draw(data, fixed),
      everyMs,
    );
  const element = div(show({ ...choices }));

  function choose(changes) {
    remember(Object.assign(choices, changes));
    element.replaceChildren(show({ ...choices }));
  }

  return { element, choices, choose };
}
