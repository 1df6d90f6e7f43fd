// Shows what only a bare booking has: its terms, where its GPUs are, and how much they were used.

import { code, p } from "../lib/dom.js";
import { number, plural } from "../lib/format.js";
import { lines } from "../lib/plots.js";
import { column, table } from "../lib/table.js";
import { showClock, showDuration } from "../lib/time.js";
import { card, columns, empty } from "../lib/widgets.js";
import { axis } from "./speed.js";

export function describeTerms(terms) {
  if (!terms) return [];
  const [grace, idle, notice] = [terms.grace_s, terms.release_idle_after_s, terms.notice_s].map(
    (seconds) => seconds && showDuration(1000 * seconds),
  );
  return [
    `${plural(terms.gpus, "GPU")} on ${plural(terms.max_nodes, "node")}`,
    `Your processes must stop within ${grace} of the end`,
    idle && `If the GPUs are idle for ${idle} you are warned, and ${notice} later the booking is cancelled`,
  ].filter(Boolean);
}

export function gpusCard({ state, bare }) {
  const about = state === "active" ? "They are yours now." : "They may change, so use them only once it is active.";
  return card(
    "GPUs",
    { about },
    table(bare.nodes, [
      column("Node", ({ node }) => node),
      column("Environment", (node) => code(`CUDA_VISIBLE_DEVICES=${node.cuda_visible_devices}`)),
    ]),
    p({ class: "quiet small" }, `${describeTerms(bare).join(". ")}.`),
  );
}

export function gpuUse({ gpu_use }) {
  return columns(
    plot("GPU use", "Percent of the time, averaged over its GPUs.", gpu_use, "utilization_percent", 1, "%"),
    plot("GPU memory", "GiB in use on its fullest GPU.", gpu_use, "memory_bytes", 2 ** 30, " GiB"),
  );
}

function plot(title, about, periods, measure, unit, unitName) {
  const points = periods
    .filter((period) => period[measure] != null)
    .map(({ start, end, [measure]: value }) => ({
      x: (Date.parse(start) + Date.parse(end)) / 2,
      y: value / unit,
      tip: `${showClock(start)}: ${number(value / unit)}${unitName}`,
    }));
  const none = periods.length ? "Its GPUs do not report it." : "Not measured yet.";
  if (!points.length) return card(title, { about }, empty(none));
  const range = axis(Date.parse(periods[0].start), Date.parse(periods.at(-1).end));
  const series = [{ name: title, color: "var(--series-0)", points }];
  return card(title, { about }, lines({ title: about, ...range, series }));
}
