// Plots the speed that was delivered over time, beside the one that a seat was promised.

import { number, plural } from "../lib/format.js";
import { lines } from "../lib/plots.js";
import { DAY, MINUTE, showClock, showDay } from "../lib/time.js";
import { card, empty } from "../lib/widgets.js";

const STEPS = [
  ...[1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * MINUTE),
  ...[1, 2, 7, 30, 92].map((days) => days * DAY),
];

export function speed({ promised, delivered }) {
  const rate = promised.tokens_per_s;
  const all = delivered.periods.map((period) =>
    pointOf(period, rate ? period.tokens_per_s : period.total_tokens_per_s),
  );
  const points = all.filter(({ y }) => y != null);
  const about = rate
    ? `${number(rate)} tokens/s promised for each stream.`
    : "Tokens per second, of all its streams together. A whole device promises time, not a speed.";
  if (!points.length) return card("Speed", { about }, empty("It has served no requests."));

  const first = Math.min(new Date(delivered.start ?? points[0].x), points[0].x);
  const { from, to, ticks } = axis(first, Math.max(new Date(delivered.end), points.at(-1).x));
  const missed = points.filter((point) => point.missed);
  const series = [
    { name: "Delivered", color: "var(--series-0)", points },
    rate && {
      name: "Promised",
      color: "var(--quiet)",
      kind: "dashed",
      points: [from, to].map((x) => ({ x, y: rate })),
    },
    missed.length && { name: "With a miss, which is credited", color: "var(--bad)", kind: "dots", points: missed },
  ];
  return card("Speed", { about }, lines({ title: about, from, to, ticks, series: series.filter(Boolean) }));
}

/** Returns a time axis that goes from one round local time to another in a few steps. */
export function axis(first, last) {
  const step = STEPS.find((step) => 4 * step >= last - first) ?? STEPS.at(-1);
  const from = first - ((first - new Date(first).getTimezoneOffset() * MINUTE) % Math.min(step, DAY));
  const times = Array.from({ length: Math.max(1, Math.ceil((last - from) / step)) + 1 }, (_, n) => from + n * step);
  return { from, to: times.at(-1), ticks: times.map((at) => [at, (step < DAY ? showClock : showDay)(at)]) };
}

function pointOf({ start, end, requests, missed_requests: missed, overflowed }, y) {
  const counts = [plural(requests, "request"), missed && `${missed} missed`, overflowed && `${overflowed} overflowed`];
  const tip = `${showClock(start)}: ${number(y)} tokens/s in ${counts.filter(Boolean).join(", ")}`;
  return { x: (Date.parse(start) + Date.parse(end)) / 2, y, missed, tip };
}
