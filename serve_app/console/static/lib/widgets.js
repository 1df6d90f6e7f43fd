// Makes the widgets that pages are built from.

import { button, code, dd, div, dl, dt, h1, h2, header, li, p, pre, section, span, strong, ul } from "./dom.js";

export function page(title, { about, tools }, ...content) {
  const heading = div(h1(title), about && p({ class: "quiet" }, about));
  return [header({ class: "heading" }, heading, div({ class: "tools" }, tools)), content];
}

export function card(title, { about, tools }, ...content) {
  const heading = div(h2(title), about && p({ class: "quiet small" }, about));
  return section(
    { class: "card", key: title, "aria-label": title },
    header({ class: "heading" }, heading, div({ class: "tools" }, tools)),
    content,
  );
}

export const columns = (...parts) => div({ class: "columns" }, parts);
export const stack = (...parts) => div({ class: "stack" }, parts);

/** Makes a row of headline numbers. Each argument is [name, value, note]. */
export function stats(...all) {
  const one = ([name, value, note]) => div({ class: "card" }, dt(name), dd(strong(value), span(note)));
  return dl({ class: "stats" }, all.filter(Boolean).map(one));
}

/** Makes a list of names and values. Names without a value are left out. */
export function facts(named) {
  const given = Object.entries(named).filter(([, value]) => value);
  return dl(
    { class: "facts" },
    given.map(([name, value]) => [dt(name), dd(value)]),
  );
}

export const action = (text, onclick, kind = "") => button({ type: "button", class: kind, onclick }, text);
export const twoLines = (first, second) => [div(first), second && div({ class: "quiet small" }, second)];
export const notice = (tone, ...text) => div({ class: `notice ${tone}`, role: tone === "bad" && "alert" }, text);
export const empty = (text, next) => div({ class: "empty" }, p(text), next);

const LINES_IN_VIEW = 8;

/** Makes a list of every item. A long one scrolls and says so, since a scroll bar may be hidden. */
export function longList(items) {
  const isLong = items.length > LINES_IN_VIEW;
  const style = isLong ? { "max-height": `${LINES_IN_VIEW + 0.5}lh` } : {};
  const lines = items.map((item) => li(item));
  return [ul({ class: "long", style }, lines), isLong && p({ class: "quiet small" }, `Scroll for all ${items.length}.`)];
}

export function failure(error, retry) {
  return div(
    { class: "empty", role: "alert" },
    strong("This could not be loaded"),
    p(error.message),
    action("Try again", retry),
  );
}

const TONES = {
  good: ["active", "ready", "passed", "completed", "booked", "connected"],
  busy: ["waiting", "scheduled", "loading", "verifying", "restarting", "changeover", "running", "in progress"],
  warn: ["draining", "drained", "paused", "leaving", "not offered", "stopping", "maintenance", "unreachable", "inconclusive", "at risk", "refused", "expired"],
  bad: ["failed", "lapsed", "lost", "quarantined", "unavailable"],
};

export function badge(state) {
  return span({ class: `badge ${Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? ""}` }, state);
}

export function meter(fraction, text, color = "var(--accent)") {
  const filled = span({ style: { width: `${100 * Math.min(1, fraction || 0)}%`, background: color } });
  return div({ class: "meter" }, text && div(text), div({ class: "bar" }, filled));
}

/** Makes a group of buttons of which one is pressed. `options` maps values to their labels. */
export function switcher(name, options, current, choose) {
  const buttons = Object.entries(options).map(([value, text]) => {
    const onclick = ({ currentTarget: pressed }) => {
      for (const other of pressed.parentNode.children) other.ariaPressed = other === pressed;
      choose(value);
    };
    return button({ type: "button", "aria-pressed": String(value === current), onclick }, text);
  });
  return div({ class: "switcher", role: "group", "aria-label": name }, buttons);
}

export function copyable(text) {
  async function copy({ currentTarget: pressed }) {
    getSelection().selectAllChildren(pressed.previousSibling);
    // Browsers offer the clipboard only over HTTPS and on localhost.
    const copied = await navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    );
    pressed.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
  }
  return div({ class: "copyable" }, pre({ tabindex: 0 }, code(text)), action("Copy", copy, "small"));
}
