// Draws bar and line plots. Marks are placed in percent, so they fit any width and their labels never stretch.

import { div, li, polyline, span, svg, ul } from "./dom.js";
import { compact, sum } from "./format.js";

const pct = (fraction) => `${100 * fraction}%`;

export function legend(series) {
  const one = ({ name, color, kind = "" }) => li(span({ class: `swatch ${kind}`, style: { "--color": color } }), name);
  return ul({ class: "legend" }, series.map(one));
}

/** Draws stacked bars. `series` are {name, color, values}, with a value for each of `labels`. */
export function bars({ title, labels, series, show = compact }) {
  const totals = labels.map((_, at) => sum(series, ({ values }) => values[at]));
  const levels = levelsTo(Math.max(...totals));
  const stacks = labels.map((text, at) => {
    const parts = series.filter(({ values }) => values[at] > 0);
    const tip = [text, ...parts.map(({ name, values }) => `${name}: ${show(values[at])}`)].join("\n");
    const part = ({ color, values }) => span({ style: { height: pct(values[at] / levels.at(-1)), background: color } });
    return div({ title: tip }, parts.map(part));
  });
  const every = Math.ceil(labels.length / 5);
  const ticks = labels.flatMap((text, at) => (at % every ? [] : [[(at + 0.5) / labels.length, text]]));
  return [frame(title, levels, ticks, div({ class: "bars" }, stacks)), legend(series)];
}

/**
 * Draws lines with dots. `series` are {name, color, points: [{x, y, tip}], kind}. The kind "dashed" has only the line,
 * and "dots" has only the dots.
 */
export function lines({ title, from, to, ticks, series }) {
  const levels = levelsTo(1.1 * Math.max(...series.flatMap(({ points }) => points.map(({ y }) => y))));
  const across = (x) => (to > from ? (x - from) / (to - from) : 0.5);
  const up = (y) => y / levels.at(-1);
  const line = ({ points, color, kind }) =>
    polyline({
      class: kind,
      style: { stroke: color },
      points: points.map(({ x, y }) => [across(x), 1 - up(y)]).join(" "),
    });
  const dots = ({ points, color }) =>
    points.map(({ x, y, tip }) =>
      span({ class: "dot", title: tip, style: { left: pct(across(x)), bottom: pct(up(y)), background: color } }),
    );
  const marks = [
    svg({ viewBox: "0 0 1 1", preserveAspectRatio: "none" }, series.filter(({ kind }) => kind !== "dots").map(line)),
    series.filter(({ kind }) => kind !== "dashed").map(dots),
  ];
  return [
    frame(
      title,
      levels,
      ticks.map(([x, text]) => [across(x), text]),
      marks,
    ),
    legend(series),
  ];
}

function frame(title, levels, ticks, marks) {
  return div(
    { class: "plot", role: "img", "aria-label": title },
    levels.map((level) => div({ class: "level", style: { bottom: pct(level / levels.at(-1)) } }, span(compact(level)))),
    ticks.map(([x, text]) => span({ class: "tick", style: { left: pct(x) } }, text)),
    marks,
  );
}

/** Returns round numbers from zero for the vertical axis, the last of which is at least `most`. */
function levelsTo(most) {
  const rough = (most > 0 ? most : 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.ceil((4 * rough) / step) + 1 }, (_, count) => count * step);
}
