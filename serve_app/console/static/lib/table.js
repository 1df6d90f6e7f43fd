// Makes tables. On a narrow screen each row becomes a list, in which each cell has its column's name.

import { div, span, table as tableElement, tbody, td, th, thead, tr } from "./dom.js";
import { action, empty } from "./widgets.js";

export const column = (name, cell) => ({ name, cell });
export const numeric = (name, cell) => ({ name, cell, kind: "numeric" });
export const actions = (cell) => ({ name: "Actions", cell, kind: "actions" });

export function table(items, columns, { none = "There are none.", key = (item) => item.id } = {}) {
  if (!items.length) return empty(none);
  columns = columns.filter(Boolean);
  const heading = ({ name, kind }) => th({ class: kind, scope: "col" }, span(name));
  const cells = (item) =>
    columns.map(({ name, cell, kind }) => td({ class: kind, "data-name": name }, div(cell(item))));
  const rows = items.map((item) => tr({ key: key(item) }, cells(item)));
  return div({ class: "table" }, tableElement(thead(tr(columns.map(heading))), tbody(rows)));
}

/** Makes the buttons for a list that the API pages. `next` is null on the last page, and `first` on the first. */
export function pager({ first, next }) {
  return (
    (first || next) && div({ class: "pager" }, first && action("First page", first), next && action("Next page", next))
  );
}
