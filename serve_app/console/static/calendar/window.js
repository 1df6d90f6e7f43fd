// A TimeWindow is the stretch of time that the calendar shows. It is laid out by elapsed time, and labelled by local
// time.

import { HOUR, MINUTE, startOfDay, wallTime } from "../lib/time.js";

const formatter = (options) => new Intl.DateTimeFormat(undefined, options);
const floorToQuarter = (at) => new Date(at - (at % (15 * MINUTE)));
const floorToHour = (at) => new Date(at - (at % MINUTE) - at.getMinutes() * MINUTE);

export const SPANS = {
  day: { days: 1, step: 15 * MINUTE, floor: floorToQuarter, label: formatter({ hour: "numeric" }) },
  week: {
    days: 7,
    step: HOUR,
    floor: floorToHour,
    label: formatter({ weekday: "short", month: "short", day: "numeric" }),
  },
  month: { days: 30, step: HOUR, floor: floorToHour, label: formatter({ day: "numeric" }) },
};

export class TimeWindow {
  constructor(span, day) {
    Object.assign(this, SPANS[span], { span, start: startOfDay(day) });
    this.end = startOfDay(day, this.days);
  }

  get day() {
    return wallTime(this.start).slice(0, 10);
  }

  get title() {
    const style = { weekday: this.days === 1 ? "long" : undefined, month: "long", day: "numeric", year: "numeric" };
    return formatter(style).formatRange(this.start, this.end - 1);
  }

  shifted(windows) {
    return new TimeWindow(this.span, startOfDay(this.start, windows * this.days));
  }

  /** Returns the position of a time, from 0 at the window's start to 1 at its end. */
  place(at) {
    return Math.min(1, Math.max(0, (at - this.start) / (this.end - this.start)));
  }

  timeAt(place) {
    return new Date(+this.start + Math.min(1, Math.max(0, place)) * (this.end - this.start));
  }

  ceil(at) {
    return this.floor(new Date(+at + this.step - 1));
  }

  /** Returns the style that places something which lasts from `start` to `end`. */
  box(start, end) {
    return { left: `${100 * this.place(start)}%`, width: `${100 * (this.place(end) - this.place(start))}%` };
  }

  /** Returns a tick for each hour of a day, however many it has, or for each day of a longer span. */
  ticks() {
    const nth = (n) => (this.days === 1 ? new Date(+this.start + n * HOUR) : startOfDay(this.start, n));
    const labelOf = (at) => (this.days === 1 && at.getHours() % 2 ? "" : this.label.format(at));
    const ticks = [];
    for (let n = 0; nth(n) < this.end; n++) ticks.push({ start: nth(n), end: nth(n + 1), text: labelOf(nth(n)) });
    return ticks;
  }
}
