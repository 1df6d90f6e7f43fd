// This row shows the operator the demand that has found no room. Entries that overlap are one bar.

import { closer, open } from "../lib/dialog.js";
import { a, button, div, footer, span, strong } from "../lib/dom.js";
import { number, sum } from "../lib/format.js";
import { column, table } from "../lib/table.js";
import { badge } from "../lib/widgets.js";
import { entryColumns } from "../waitlist/describe.js";
import { seatGroups } from "./seats.js";

const TITLE = "Unmet demand";

export function demandRow(entries, window) {
  const spans = entries.map((entry) => ({ ...entry, start: new Date(entry.start), end: new Date(entry.deadline) }));

  function bar({ start, end, claims }) {
    const [name, note] = [gpuHours(claims), counts(claims)];
    const title = `${name}, ${note}`;
    return button(
      { class: "claim unmet", title, "aria-label": title, style: window.box(start, end), onclick: () => list(claims) },
      span({ class: "words" }, strong(name), span(note)),
    );
  }

  return div(
    { class: "demand", role: "group", "aria-label": TITLE },
    button({ class: "device", onclick: () => list(entries) }, div(strong(TITLE)), span(gpuHours(entries))),
    div({ class: "track" }, seatGroups(spans).map(bar)),
  );
}

const gpuHours = (entries) => `${number(sum(entries, ({ gpus, duration_s }) => gpus * duration_s) / 3600)} GPU-hours`;

function counts(entries) {
  const byState = Object.entries(Object.groupBy(entries, ({ state }) => state));
  return byState.map(([state, { length }]) => `${length} ${state}`).join(" · ");
}

function list(entries) {
  open(
    TITLE,
    table(entries, [...entryColumns(), column("State", ({ state }) => badge(state))]),
    footer(closer(), a({ class: "button", href: "#/waitlist" }, "Waitlist")),
  );
}
