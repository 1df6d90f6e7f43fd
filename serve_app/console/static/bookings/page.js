// This page shows one booking, with its progress, its speed and its charges.

import { api, path, url } from "../lib/api.js";
import { a, div, h1, header, p, span, strong } from "../lib/dom.js";
import { compact, money, number, plural, shortId } from "../lib/format.js";
import { live } from "../lib/live.js";
import { column, numeric, table } from "../lib/table.js";
import { localize, now, showDuration, showTime, showWindow } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, card, columns, facts, notice, stack, stats } from "../lib/widgets.js";
import { changes } from "./actions.js";
import { gpusCard, gpuUse } from "./bare.js";
import { addressOf, describeKind, describeSize, isLive, marks, problemNotices, titleOf } from "./describe.js";
import { openBookingForm } from "./form.js";
import { progress } from "./progress.js";
import { snippet } from "./snippet.js";
import { speed } from "./speed.js";
import { tryBox } from "./try.js";
import { workspaceCard } from "./workspace.js";

const STATEMENT_EVERY_MS = 5000;
const ENDS = { completed: "until its end", cancelled: "until it was cancelled", failed: "until it failed" };

export function bookingPage(id) {
  // The snippet and the prompt box hold what is typed, so they are made once and no refresh touches them.
  const using = div();
  let [statement, statedAt, stated, trying] = [null, 0, null, null];

  async function load() {
    const booking = await api.get(path`/bookings/${id}`);
    // A statement makes every gateway send its usage to the ledger, so it is fetched less often than the booking.
    if (stated !== booking.state + booking.end || Date.now() - statedAt > STATEMENT_EVERY_MS) {
      statement = await api.get(path`/bookings/${id}/statement`);
      [statedAt, stated] = [Date.now(), booking.state + booking.end];
    }
    if (booking.bare) using.firstChild ?? using.append(workspaceCard(booking));
    else if (!isLive(booking)) using.replaceChildren();
    else if (!using.firstChild) using.append(columns(snippet(booking), (trying = tryBox(booking, answered))));
    trying?.follow?.(booking);
    return { booking, statement };
  }

  function answered() {
    statedAt = 0;
  }

  return stack(
    live(load, draw, ({ booking }) => (isLive(booking) ? 1000 : 30_000)),
    using,
  );
}

function draw({ booking, statement }) {
  const { delivered } = statement;
  return stack(
    header(
      { class: "heading" },
      div(
        h1(titleOf(booking), " ", marks(booking)),
        p({ class: "quiet" }, `${describeKind(booking)} · ${showWindow(booking.start, booking.end)}`),
      ),
      div({ class: "tools" }, changes(booking)),
    ),
    problemNotices(booking),
    isLive(booking) && progress(booking),
    stats(
      timeLeft(booking, delivered),
      ["Charged", money(statement.charged_nanos), `of ${money(booking.price_nanos)} booked`],
      ["Credited", money(statement.credited_nanos), "for delays, downtime and misses"],
      !booking.bare && [
        "Tokens",
        compact(delivered.input_tokens + delivered.output_tokens),
        `in ${plural(delivered.served_requests, "request")}`,
      ],
    ),
    booking.bare ? [isLive(booking) && gpusCard(booking), gpuUse(statement)] : served(booking, statement),
    columns(charges(statement), details(booking)),
  );
}

function served(booking, statement) {
  return [
    statement.summary.length > 0 && requests(booking, statement),
    !["embed", "rerank"].includes(booking.task) && speed(statement), // These generate no tokens to time.
  ];
}

function timeLeft({ state, start, end }, delivered) {
  if (state === "active") return ["Time left", showDuration(new Date(end) - now()), `until ${showTime(end)}`];
  if (!isLive({ state })) return ["Time served", showDuration(1000 * delivered.seconds), ENDS[state]];
  if (new Date(start) > now()) return ["Starts in", showDuration(new Date(start) - now()), showTime(start)];
  return ["Time left", "Starting", "The wait is not charged"];
}

function requests({ tenant, model, kind, tokens_per_s, overflow }, { summary, advice }) {
  const book = () => openBookingForm({ tenant, model, kind, tokens_per_s, overflow, ...advice });
  return card(
    "Requests",
    {},
    div(summary.map((sentence) => p(sentence))),
    advice && notice("warn", p(advice.text), viewer.mayBook && action("Book such a seat", book)),
  );
}

function charges({ id, lines, notes, charged_nanos, overrun_nanos }) {
  const total = { text: strong("Charged"), nanos: charged_nanos, item: "total" };
  const csv = a(
    { class: "button small", href: url(path`/bookings/${id}/statement`, { format: "csv" }), download: "" },
    "Download CSV",
  );
  const overrun = overrun_nanos > 0 && `Tokens after its end cost another ${money(overrun_nanos)}, as spot.`;
  return card(
    "Charges and credits",
    { tools: csv },
    table(
      [...lines, total],
      [
        column("Item", (line) => line.text),
        numeric("Time", (line) => line.seconds > 0 && showDuration(1000 * line.seconds)),
        numeric("Amount", (line) => (line === total ? strong : span)(money(line.nanos))),
      ],
    ),
    [...notes, overrun].map((note) => note && p({ class: "quiet small" }, localize(note))),
  );
}

function details(booking) {
  return card(
    "Details",
    {},
    facts({
      Id: booking.id,
      Tenant: viewer.isStaff && booking.tenant,
      "Made by": booking.member,
      Device: [booking.gpu_type, booking.devices.map(shortId).join(", ")].filter(Boolean).join(" · "),
      "Model check": booking.model_check && badge(booking.model_check),
      Covers: describeSize(booking),
      "Uncached input": booking.input_tokens_per_s && `${number(60 * booking.input_tokens_per_s)} tokens a minute`,
      "Beyond the seat": { spot: "Requests are paid per token", wait: "Requests wait" }[booking.overflow],
      "While idle": booking.lend && "Spot work may use it",
      "Only for keys": booking.keys.join(", "),
      "No fee to cancel until": new Date(booking.no_fee_until) > now() && showTime(booking.no_fee_until),
      "First of its series": booking.series && a({ href: addressOf({ id: booking.series }) }, booking.series),
    }),
  );
}
