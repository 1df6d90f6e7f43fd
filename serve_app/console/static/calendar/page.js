// The Calendar page puts its controls and its legend around the grid.

import { openBookingForm } from "../bookings/form.js";
import { div, h2, input, p, redraw } from "../lib/dom.js";
import { COLORS } from "../lib/format.js";
import { legend } from "../lib/plots.js";
import { remember } from "../lib/query.js";
import { ZONE, now } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, page, switcher } from "../lib/widgets.js";
import { planMaintenance } from "../operator/maintenance.js";
import { grid } from "./grid.js";
import { colorOf } from "./row.js";
import { SPANS, TimeWindow } from "./window.js";

const HOW =
  "Drag over free time to book it. Slotbook may move a booking to an equal device to make room. " +
  "With the keyboard, the arrows move and Enter opens.";

export function calendarPage(query) {
  const span = Object.hasOwn(SPANS, query.get("span")) ? query.get("span") : "day";
  let shown = new TimeWindow(span, dayOf(query.get("day")) ?? now());
  const [title, container, colors] = [h2({ "aria-live": "polite" }), div(), div(key([]))];
  const search = input({ type: "search", "aria-label": "Find devices", placeholder: "Find devices", maxlength: 200 });
  const day = input({ type: "date", "aria-label": "First day" });

  function show(window, { typed } = {}) {
    shown = window;
    title.textContent = shown.title;
    if (!typed) day.value = shown.day;
    container.replaceChildren(grid(shown, search.value, (tenants) => redraw(colors, key(tenants))));
  }

  function go(window, how) {
    show(window, how);
    remember({ span: shown.span, day: shown.day, search: search.value });
  }

  function step(name, text, windows) {
    return Object.assign(
      action(text, () => go(shown.shifted(windows)), "icon"),
      { ariaLabel: name },
    );
  }

  search.value = query.get("search") ?? "";
  search.oninput = () => go(shown);
  day.oninput = () => dayOf(day.value) && go(new TimeWindow(shown.span, dayOf(day.value)), { typed: true });
  show(shown);

  const tools = [
    viewer.isOperator && action("Plan maintenance", () => planMaintenance()),
    viewer.mayBook && action("New booking", () => openBookingForm(), "primary"),
  ];
  const spans = { day: "Day", week: "Week", month: "Month" };
  return page(
    "Calendar",
    { about: `Times are in ${ZONE.replaceAll("_", " ")}.`, tools },
    div(
      { class: "card calendar" },
      div(
        { class: "toolbar" },
        div(
          { class: "tools" },
          action("Today", () => go(new TimeWindow(shown.span, now()))),
          step("Earlier", "‹", -1),
          step("Later", "›", 1),
          title,
        ),
        div(
          { class: "tools" },
          search,
          day,
          switcher("Span", spans, span, (span) => go(new TimeWindow(span, shown.start))),
        ),
      ),
      container,
      div({ class: "key" }, colors, viewer.mayBook && p({ class: "quiet small" }, HOW)),
    ),
  );
}

function dayOf(text) {
  const day = new Date(`${text}T12:00`);
  return day.getFullYear() > 2000 && day.getFullYear() < 3000 ? day : null;
}

function key(tenants) {
  const color = viewer.isStaff ? "var(--mixed)" : colorOf(viewer.tenant);
  const ofTenant = [
    { name: "Your bookings", color },
    { name: "Taken by others", color: "var(--taken)" },
  ];
  const ofStaff = tenants.length > COLORS ? [] : tenants.map((name) => ({ name, color: colorOf(name) }));
  return legend([
    ...(viewer.isStaff ? ofStaff : ofTenant),
    { name: "Seats, filled to their share of the device", color, kind: "half" },
    { name: "Changeover, while a booking's model loads", color: "var(--taken)", kind: "striped" },
    { name: "Maintenance", color: "#e9a23b", kind: "striped" },
    { name: "Now", color: "var(--bad)", kind: "upright" },
  ]);
}
