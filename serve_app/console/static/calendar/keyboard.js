// The grid is one stop for Tab. Within it, up and down go between devices, and left and right along their time.

const STOPS = "button";

export function moveFocus(event) {
  const [grid, here] = [event.currentTarget, event.target];
  const row = here.closest(".row");
  if (!event.key.startsWith("Arrow") || event.altKey) return;
  event.preventDefault();
  if (!row) return firstInView(grid)?.querySelector(STOPS).focus();
  const stops = [...row.querySelectorAll(STOPS)];
  const next = {
    ArrowLeft: stops[stops.indexOf(here) - 1],
    ArrowRight: stops[stops.indexOf(here) + 1],
    ArrowUp: row.previousSibling?.querySelector(STOPS),
    ArrowDown: row.nextSibling?.querySelector(STOPS),
  };
  next[event.key]?.focus();
}

function firstInView(grid) {
  const { top } = grid.getBoundingClientRect();
  return [...grid.querySelectorAll(".row")].find((row) => row.getBoundingClientRect().top > top);
}
