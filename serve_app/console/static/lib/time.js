// Formats times in the viewer's zone. Days are counted on the calendar, since one may have 23 or 25 hours.

export const MINUTE = 60_000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;
export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

const formatter = (options) => new Intl.DateTimeFormat(undefined, options);
const CLOCK = { hour: "numeric", minute: "2-digit" };
const DATE = { weekday: "short", month: "short", day: "numeric" };
const [clock, day, moment] = [CLOCK, DATE, { ...DATE, ...CLOCK }].map(formatter);
const zoned = formatter({ ...DATE, ...CLOCK, timeZoneName: "short" });
const dated = formatter({ dateStyle: "medium", timeStyle: "short" });

export const showClock = (at) => clock.format(new Date(at));
export const showClocks = (start, end) => clock.formatRange(start, end);
export const showDay = (at) => day.format(new Date(at));
export const showTime = (at) => moment.format(new Date(at));
export const showDated = (at) => dated.format(new Date(at));

/** Formats a time range. Across a change of the clocks, each end names its zone. */
export function showWindow(start, end) {
  [start, end] = [new Date(start), new Date(end)];
  if (start.getTimezoneOffset() === end.getTimezoneOffset()) return moment.formatRange(start, end);
  return `${zoned.format(start)} – ${zoned.format(end)}`;
}

/** Rewrites the times in one of the API's messages, which are in UTC, in the viewer's zone. */
export const localize = (text) => text?.replace(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ/g, showTime);

/** Formats a duration as it could be typed, such as 1h 30m. It is rounded down to `most` units. */
export function showDuration(ms, most = 2) {
  const seconds = Math.max(0, Math.round(ms / 1000));
  const [d, h, m] = [seconds / 86_400, (seconds / 3600) % 24, (seconds / 60) % 60].map(Math.floor);
  const parts = Object.entries({ d, h, m, s: seconds % 60 });
  const first = parts.findIndex(([, count]) => count);
  const shown = parts.slice(first, first + most).filter(([, count]) => count);
  return shown.map(([unit, count]) => count + unit).join(" ") || "0s";
}

/** Returns the first instant of the day that is `days` after that of `at`. */
export const startOfDay = (at, days = 0) => new Date(at.getFullYear(), at.getMonth(), at.getDate() + days);

/** Formats a time for a datetime-local input. Its first ten characters are what a date input holds. */
export const wallTime = (at) => new Date(at - at.getTimezoneOffset() * MINUTE).toISOString().slice(0, 16);

let skew = 0;

/** Returns the server's time, even on a machine whose clock is wrong. */
export const now = () => new Date(Date.now() + skew);

export function followClock(dateHeader) {
  const ahead = Date.parse(dateHeader) - Date.now();
  skew = Math.abs(ahead) > 3000 ? ahead : 0; // The header has only whole seconds, and is a little old.
}
