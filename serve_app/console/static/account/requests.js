// The Requests page lists recent requests, and shows where the time of one of them went.

import { addressOf } from "../bookings/describe.js";
import { api, path } from "../lib/api.js";
import { a, div, span } from "../lib/dom.js";
import { money, number } from "../lib/format.js";
import { actionForm, choice, field, labelled, timeInput } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { liveQuery } from "../lib/query.js";
import { column, numeric, pager, table } from "../lib/table.js";
import { showDated } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { badge, card, facts, notice, page, stack, stats, twoLines } from "../lib/widgets.js";

const OUTCOMES = [["", "Any"], "running", "completed", "refused", "failed", "abandoned"];
const FILTERS = ["id", "tenant", "key", "model", "user", "tag", "outcome", "slower_than", "since", "before"];
const REASONS = {
  slots: "Every slot was taken",
  loading: "The model was loading",
  restarting: "Its engine was restarting",
  unavailable: "No replica could answer",
  seat_input: "Its seat's input was used up",
  seat_speed: "Seats needed the speed",
  long_context: "Other long prompts were running",
  kv_memory: "The KV cache was full",
  balance: "Money was being set aside",
};

const seconds = (value) => (value == null ? "–" : `${value.toFixed(2)} s`);
const reasonOf = ({ queue_reason: reason }) => reason !== "none" && (REASONS[reason] ?? reason);
const errorOf = ({ status, error }) => error && `${status} ${error}`;
const link = ({ id, at }) => a({ href: `#/requests/${id}`, class: "unbroken" }, showDated(at));

export function requestsPage(query) {
  const blank = Object.fromEntries(FILTERS.map((name) => [name, ""]));
  const list = liveQuery(query, blank, (choices) => api.get("/requests", choices), draw, 15_000);
  const text = (label, name, placeholder) => field(label, { name, value: list.choices[name], placeholder });
  const time = (label, name) => labelled(label, timeInput(name, list.choices[name] && new Date(list.choices[name])));
  const filters = actionForm({
    fields: div(
      { class: "filters" },
      text("Request id", "id", "x-request-id"),
      viewer.isStaff && text("Tenant", "tenant"),
      text("Key id", "key"),
      text("Model", "model"),
      text("User", "user"),
      text("Tag", "tag"),
      choice("Outcome", { name: "outcome", value: list.choices.outcome }, OUTCOMES),
      text("Slower than", "slower_than", "Such as 30s"),
      time("Since", "since"),
      time("Before", "before"),
    ),
    action: "Find",
    submit: ({ since, before, ...rest }) =>
      list.choose({ ...rest, since: since?.toISOString(), before: before?.toISOString() }),
  });

  function draw({ data, has_more, unreachable }, { before }) {
    const go = (before) => () => list.choose({ before });
    const columns = [
      column("Arrived", link),
      column("Sent by", (one) => twoLines(one.member ?? one.key_name ?? one.key ?? "No valid key", viewer.isStaff && one.tenant)),
      column("Model", (one) => one.model ?? one.requested_model),
      column("Outcome", (one) => twoLines(badge(one.outcome), errorOf(one))),
      numeric("Queued", (one) => twoLines(seconds(one.queue_s), reasonOf(one))),
      numeric("First token", (one) => seconds(one.first_token_s)),
      numeric("Took", (one) => seconds(one.duration_s)),
      numeric("Tokens in, out", (one) => `${number(one.input_tokens)}, ${number(one.output_tokens)}`),
    ];
    return div(
      { class: "card" },
      unreachable.length > 0 && notice("warn", `No answer from ${unreachable.join(", ")}, so some may be missing.`),
      table(data, columns, { none: "No such request is kept.", key: ({ id, at }) => id + at }),
      pager({ first: before && go(""), next: has_more && go(data.at(-1).at) }),
    );
  }

  const about = "The newest come first. Their prompts and answers are not kept.";
  return page("Requests", { about }, stack(div({ class: "card" }, filters), list.element));
}

export function requestPage(id) {
  const load = () => api.get(path`/requests/${id}`);
  const everyMs = ({ outcome }) => (outcome === "running" ? 2000 : 600_000);
  return page("Request", { about: id }, live(load, drawOne, everyMs));
}

function drawOne(one) {
  const tokens = `${number(one.input_tokens)} in (${number(one.cached_input_tokens)} cached), ${number(one.output_tokens)} out`;
  const attempts = [
    column("Model", (attempt) => attempt.model),
    column("Replica", (attempt) => twoLines(attempt.replica ?? "None", attempt.tier)),
    column("Wait", (attempt) => reasonOf(attempt) || "None"),
    numeric("Started at", (attempt) => seconds(attempt.started_s)),
    numeric("Ended at", ({ ended_s, preempted_for: cause }) => twoLines(seconds(ended_s), cause && `Preempted: ${cause}`)),
  ];
  return stack(
    stats(
      ["Queued", seconds(one.queue_s), reasonOf(one)],
      ["First token", seconds(one.first_token_s)],
      ["Speed", one.tokens_per_s == null ? "–" : number(one.tokens_per_s), "tokens/s"],
      ["Took", seconds(one.duration_s)],
    ),
    card(
      "Details",
      {},
      facts({
        Outcome: span(badge(one.outcome), " ", errorOf(one)),
        Arrived: `${showDated(one.at)}, at ${one.endpoint} on ${one.gateway}`,
        Tenant: one.tenant,
        Key: one.key_name ? `${one.key_name} (${one.key})` : one.key,
        Member: one.member,
        User: one.user,
        Tags: one.tags.join(", "),
        Model: one.model,
        "Asked for": one.requested_model !== one.model && one.requested_model,
        "Given up": one.fallbacks.map(({ model, error }) => `${model} (${error})`).join(", "),
        Booking: one.booking && a({ href: addressOf({ id: one.booking }) }, one.booking),
        Overflow: one.overflow,
        Paused: one.paused_s > 0 && seconds(one.paused_s),
        "Slow reader": one.slow_reader_s > 0 && seconds(one.slow_reader_s),
        Tokens: one.input_tokens > 0 && `${tokens}${one.estimated ? ", estimated" : ""}`,
        Charged: money(one.charged_nanos),
        Response: one.response_id,
        Trace: one.trace_id,
      }),
    ),
    card("Attempts", {}, table(one.attempts, attempts, { none: "It reached no queue.", key: (it) => it.queued_s })),
  );
}
