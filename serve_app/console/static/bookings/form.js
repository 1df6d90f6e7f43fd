// The form for a new booking. It shows the price of what is typed before it lets anything be booked.

import { api, send } from "../lib/api.js";
import { ask, orToast, toast } from "../lib/dialog.js";
import { a, div, redraw } from "../lib/dom.js";
import { checkbox, choice, field, labelled, pair, requireValid, timeInput, valuesOf } from "../lib/forms.js";
import { MINUTE, ZONE, now, showDuration } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, notice } from "../lib/widgets.js";
import { addressOf } from "./describe.js";
import { showConflict, showQuote, showTimes } from "./quote.js";

const QUOTE_AFTER_MS = 200;
const KINDS = [
  ["gpu", "A whole device"],
  ["seat", "A seat of set speed"],
];
const REPEATS = [
  ["", "Never"],
  ["daily", "Every day"],
  ["weekdays", "On weekdays"],
  ["weekly", "Every week"],
  ["chosen", "On days of your choice"],
];
const OVERFLOWS = [
  ["spot", "Run as spot work, paid per token"],
  ["wait", "Wait for the seat"],
];

let lastModel;

/** `given` may hold a `start`, an `end`, a `device` and its `type`, a `kind` and a `model`. */
export function openBookingForm(given = {}) {
  orToast(Promise.all([models(), tenants(), types()]).then((lists) => openWith(given, ...lists)));
}

async function models() {
  if (viewer.isStaff) return (await api.list("/models")).map(({ name }) => name);
  return (await (await send("GET", "/v1/models")).json()).data.map(({ id }) => id);
}

async function tenants() {
  return viewer.isStaff ? (await api.list("/tenants")).map(({ name }) => name) : null;
}

async function types() {
  const [start, end] = [now(), new Date(+now() + MINUTE)].map((at) => at.toISOString());
  return (await api.get("/calendar", { start, end, limit: 1 })).types;
}

function openWith(given, models, tenants, types) {
  if (!models.length) return toast("There is no model to book yet.");
  if (tenants?.length === 0) return toast("A booking is for a tenant. ", a({ href: "#/tenants" }, "Add one first"));
  const start = timeInput("start", given.start);
  const price = div({ class: "quote", "aria-live": "polite" });
  const explain = (error) => showConflict(error, (at) => (start.set(at), form.dispatchEvent(new Event("input"))));
  const form = ask("New booking", {
    fields: [fields(given, models, tenants, types, start), price],
    action: "Book",
    submit,
    explain,
    done: booked,
  });
  const book = form.querySelector("[type=submit]");
  let [turn, timer, quoted] = [0, undefined, undefined];

  async function submit(values) {
    const request = { ...requestOf(values), prefer_device: given.device, max_price_nanos: quoted.price_nanos };
    return api.post("/bookings", request).catch((error) => {
      if (error.code === "price_too_high") changed();
      throw error;
    });
  }

  async function quote(mine) {
    let shown;
    try {
      requireValid(form);
      const fresh = await api.post("/quotes", requestOf(valuesOf(form)));
      shown = showQuote(fresh);
      if (mine === turn) [quoted, book.disabled] = [fresh, false];
    } catch (error) {
      shown = explain(error);
      if (error.mayPass) shown.append(div(action("Ask again", changed)));
    }
    if (mine !== turn) return;
    const hadFocus = price.contains(document.activeElement);
    price.replaceChildren(shown);
    price.ariaBusy = null;
    if (hadFocus) book.focus();
  }

  function changed() {
    const { kind, repeat } = form.elements;
    const applies = { [kind.value]: true, series: repeat.value, days: repeat.value === "chosen" };
    for (const part of form.querySelectorAll("[data-for]")) {
      part.hidden = !applies[part.dataset.for];
      for (const control of part.querySelectorAll("input")) control.disabled = part.hidden;
    }
    book.disabled = price.ariaBusy = true;
    clearTimeout(timer);
    timer = setTimeout(quote, QUOTE_AFTER_MS, ++turn);
  }

  redraw(price, notice("", "Working out the price…"));
  form.addEventListener("input", changed);
  changed();
}

function fields({ start: from, end, type, kind, model }, models, tenants, types, start) {
  const minutes = end ? Math.max(1, Math.floor((end - (from ?? now())) / MINUTE)) : 60;
  const duration = showDuration(minutes * MINUTE, 3);
  const whole = (name, value, max) => ({ name, value, type: "number", min: 1, max, required: true });
  return [
    tenants && choice("Tenant", { name: "tenant" }, tenants.length > 1 ? [["", "Choose…"], ...tenants] : tenants),
    pair(
      choice("Model", { name: "model", value: model ?? lastModel }, models),
      choice("Kind", { name: "kind", value: kind ?? (type === "provider" ? "seat" : "gpu") }, KINDS),
    ),
    div(
      { "data-for": "seat" },
      pair(
        field("Tokens per second", { ...whole("tokens_per_s", 20), min: 0.01, step: "any" }, "For each stream"),
        field("Streams", whole("streams", 1, 4096), "Requests at a time"),
      ),
    ),
    div({ "data-for": "seat" }, choice("Requests beyond the seat", { name: "overflow" }, OVERFLOWS)),
    pair(
      labelled("Start", start, "Leave it blank to start now"),
      field("Duration", { name: "duration", value: duration, required: true }, "Such as 90m, 2h or 3 days"),
    ),
    pair(
      choice("Type of device", { name: "gpu_type", value: type }, [["", "The cheapest that is free"], ...types]),
      choice("Repeat", { name: "repeat" }, REPEATS),
    ),
    div({ "data-for": "days" }, field("Days", { name: "days", required: true }, "Such as mon, thu or mon-thu")),
    div({ "data-for": "series" }, field("Occurrences", whole("count", 4, 366))),
    div({ "data-for": "gpu" }, checkbox("Let spot work use the device while it is idle", "lend")),
  ];
}

function requestOf({ tokens_per_s, streams, overflow, lend, repeat, days, count, ...common }) {
  if (common.tenant === null) throw new Error("Choose the tenant that pays.");
  if (repeat && !common.start) throw new Error("Give a start, which sets the first day and the time of day.");
  if (repeat === "chosen" && !days) throw new Error("Name the days.");
  return {
    ...common,
    ...(common.kind === "seat" ? { tokens_per_s, streams, overflow } : { lend }),
    repeat: repeat && { days: repeat === "chosen" ? days : repeat, count, timezone: ZONE },
  };
}

/** One for now has progress to watch. */
function booked(booking) {
  lastModel = booking.model;
  if (new Date(booking.start) - now() < MINUTE) location.hash = addressOf(booking);
  else toast(`Booked for ${showTimes(booking)}. `, a({ href: addressOf(booking) }, "Open it"));
}
