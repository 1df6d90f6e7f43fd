// This form makes a new booking. It shows the price of what is typed before it lets anything be booked.

import { api } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { orToast, toast } from "../lib/dialog.js";
import { a, div } from "../lib/dom.js";
import { checkbox, choice, field, labelled, offer, pair, timeInput, valuesOf } from "../lib/forms.js";
import { openTenants } from "../lib/tenants.js";
import { MINUTE, ZONE, now, showDuration } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { openWaitlistForm } from "../waitlist/join.js";
import { addressOf } from "./describe.js";
import { showConflict, showQuote, showTimes } from "./quote.js";
import { workspaceFields } from "./workspace.js";

const KINDS = [
  ["gpu", "A whole device"],
  ["seat", "A seat of set speed"],
  ["bare", "GPUs with no model"],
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

/**
 * Opens the form. `given` may preset a `start`, an `end`, a `device` and its `type`, a `kind`, a `model`, a `tenant`,
 * and a seat's terms, named as in the API.
 */
export function openBookingForm(given = {}) {
  const loading = [api.get("/offers").then(withBare), tenants(), api.list("/workspaces")];
  orToast(Promise.all(loading).then((lists) => openWith(given, ...lists)));
}

/** Bare GPUs are offered beside every model, and alone if there is no model. */
function withBare({ data, bare }) {
  const offers = data.length || !bare.length ? data : [{ model: "", gpu: [], seat: [] }];
  return offers.map((offer) => ({ ...offer, bare }));
}

async function tenants() {
  return viewer.isStaff ? await openTenants() : null;
}

function openWith(given, offers, tenants, workspaces) {
  if (!offers.length) return toast("No model can be booked now.");
  if (tenants?.length === 0) return toast("A booking is for a tenant. ", a({ href: "#/tenants" }, "Add one first"));
  const start = timeInput("start", given.start);
  const workspace = workspaceFields(workspaces, "None");
  const request = (values) => ({
    ...requestOf(values),
    prefer_device: given.device,
    workspace: values.kind === "bare" ? workspace.read() : null,
  });
  const take = (at) => (start.set(at), form.dispatchEvent(new Event("input")));
  const wait = () => openWaitlistForm(request(valuesOf(form)));
  const form = confirmDialog("New booking", {
    fields: [
      fields(given, offers, tenants, start),
      workspaces.length > 0 && div({ "data-for": "bare" }, workspace.fields),
    ],
    adjust: (form) => adjust(form, offers),
    preview: (values) => api.post("/quotes", request(values)),
    show: showQuote,
    action: "Book",
    submit: (values, confirmation) => api.post(`/bookings?${confirmation}`, request(values)),
    explain: (error) => showConflict(error, take, !form.elements.repeat.value && wait),
    done: booked,
  });
}

/** Offers only the kinds and devices that the model has, and only the fields that apply. */
function adjust(form, offers) {
  const { model, kind, gpu_type, repeat } = form.elements;
  const types = offers.find((one) => one.model === model.value);
  offer(kind, KINDS.filter(([name]) => types[name].length));
  offer(gpu_type, [["", "The cheapest that is free"], ...types[kind.value]]);
  model.disabled = kind.value === "bare";
  const applies = { [kind.value]: true, series: repeat.value, days: repeat.value === "chosen" };
  for (const part of form.querySelectorAll("[data-for]")) {
    part.hidden = !applies[part.dataset.for];
    for (const control of part.querySelectorAll("input")) control.disabled = part.hidden;
  }
}

/** Returns the model that was asked for or last booked, unless the chosen device cannot serve it. */
function firstModel({ model = lastModel, type }, offers) {
  const fitting = offers.filter(({ gpu, seat }) => !type || [...gpu, ...seat].includes(type));
  return (fitting.find((one) => one.model === model) ?? fitting[0])?.model;
}

function fields(given, offers, tenants, start) {
  const { start: from, end, type, kind } = given;
  const models = offers.map(({ model }) => model);
  const minutes = end ? Math.max(1, Math.floor((end - (from ?? now())) / MINUTE)) : 60;
  const duration = showDuration(minutes * MINUTE, 3);
  const whole = (name, value, max) => ({ name, value, type: "number", min: 1, max, required: true });
  const term = (name, value, more) => ({ ...whole(name, given[name] ?? value), ...more });
  const [fraction, optional] = [{ min: 0.01, step: "any" }, { required: false, placeholder: "Enough for chat" }];
  const payers = tenants?.length > 1 ? [["", "Choose…"], ...tenants] : tenants;
  return [
    payers && choice("Tenant", { name: "tenant", value: given.tenant }, payers),
    pair(
      choice("Model", { name: "model", value: firstModel(given, offers) }, models),
      choice("Kind", { name: "kind", value: kind ?? (type === "provider" ? "seat" : "gpu") }, KINDS),
    ),
    div(
      { "data-for": "seat" },
      pair(
        field("Tokens per second", term("tokens_per_s", 20, fraction), "For each stream"),
        field("Streams", term("streams", 1, { max: 4096 }), "Requests at a time"),
      ),
    ),
    div(
      { "data-for": "seat" },
      pair(
        field("Longest prompt", term("prompt_tokens", null, optional), "In tokens"),
        field(
          "Requests per minute",
          term("requests_per_minute", null, { ...fraction, ...optional }),
          "Of that length, with nothing cached",
        ),
      ),
    ),
    div(
      { "data-for": "seat" },
      choice("Requests beyond the seat", { name: "overflow", value: given.overflow }, OVERFLOWS),
    ),
    div(
      { "data-for": "bare" },
      pair(
        field("GPUs", term("gpus", 1, { max: 4096 })),
        field("Most nodes", term("max_nodes", null, { required: false, placeholder: "As few as are free" })),
      ),
    ),
    pair(
      labelled("Start", start, "Leave it blank to start now"),
      field("Duration", { name: "duration", value: duration, required: true }, "Such as 90m, 2h or 3 days"),
    ),
    pair(
      choice("Type of device", { name: "gpu_type" }, [type ?? ""]),
      choice("Repeat", { name: "repeat" }, REPEATS),
    ),
    div({ "data-for": "days" }, field("Days", { name: "days", required: true }, "Such as mon, thu or mon-thu")),
    div({ "data-for": "series" }, field("Occurrences", whole("count", 4, 366))),
    div({ "data-for": "gpu" }, checkbox("Let spot work use the device while it is idle", "lend")),
  ];
}

function requestOf({ lend, repeat, days, count, model, gpus, max_nodes, ...rest }) {
  const { tokens_per_s, streams, prompt_tokens, requests_per_minute, overflow, ...common } = rest;
  if (common.tenant === null) throw new Error("Choose the tenant that pays.");
  if (repeat && !common.start) throw new Error("Give a start, which sets the first day and the time of day.");
  if (repeat === "chosen" && !days) throw new Error("Name the days.");
  const terms = {
    gpu: { model, lend },
    seat: { model, tokens_per_s, streams, prompt_tokens, requests_per_minute, overflow },
    bare: { gpus, max_nodes },
  };
  return {
    ...common,
    ...terms[common.kind],
    repeat: repeat && { days: repeat === "chosen" ? days : repeat, count, timezone: ZONE },
  };
}

/** Opens the page of a booking that starts now, since it has progress to watch. Any other gets a toast. */
function booked(booking) {
  lastModel = booking.model ?? lastModel;
  if (new Date(booking.start) - now() < MINUTE) location.hash = addressOf(booking);
  else toast(`Booked for ${showTimes(booking)}. `, a({ href: addressOf(booking) }, "Open it"));
}
