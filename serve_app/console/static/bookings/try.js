// This box sends one prompt to a booking's model, and shows the answer as it comes.

import { Refusal, send } from "../lib/api.js";
import { div, p, textarea } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { actionForm, labelled } from "../lib/forms.js";
import { viewer } from "../lib/viewer.js";
import { action, card, empty } from "../lib/widgets.js";

const MOST_TOKENS = 200;
const TIERS = { gpu: "Served on your device", seat: "Served by your seat", spot: "Served as spot, and paid per token" };
const ABOUT = "One prompt, under this booking. You can send it once the booking is active.";

/**
 * Makes the box. If the viewer can send prompts, it has a method `follow`, to be called with each new state of the
 * booking.
 */
export function tryBox({ id, model, task, keys }, answered) {
  const closed = (why) => card("Try it", {}, empty(why));
  if (viewer.isStaff) return closed("Only a tenant can use a model, since somebody has to be billed.");
  if (keys.length && !keys.includes(viewer.key)) return closed("This booking is only for other keys than yours.");
  const [answer, summary] = [
    div({ class: "answer", role: "log", "aria-label": "Answer" }),
    p({ class: "quiet small" }),
  ];
  let running = new AbortController();
  const stop = Object.assign(
    action("Stop", () => running.abort()),
    { hidden: true },
  );

  async function submit({ prompt }) {
    running = new AbortController();
    addEventListener("hashchange", () => running.abort(), { signal: running.signal });
    answer.textContent = summary.textContent = "";
    stop.hidden = false;
    try {
      const how = { headers: { "x-slotbook-booking": id }, signal: running.signal };
      summary.textContent = await ({ embed, rerank }[task] ?? chat)(model, prompt ?? "", answer, how);
    } catch (error) {
      if (!running.signal.aborted) throw error;
      summary.textContent = "Stopped.";
    } finally {
      running.abort();
      stop.hidden = true;
      answered();
    }
  }

  const [label, rows] = task === "rerank" ? ["A query, and then one document on each line", 4] : ["Prompt", 2];
  const fields = labelled(label, textarea({ name: "prompt", rows, required: true }));
  const form = actionForm({ fields, action: "Send", submit, beside: stop });
  const follow = ({ state }) => (form.querySelector("[type=submit]").disabled = state !== "active");
  return Object.assign(card("Try it", { about: ABOUT }, form, answer, summary), { follow });
}

async function chat(model, content, answer, how) {
  const messages = [{ role: "user", content }];
  const body = { model, messages, max_tokens: MOST_TOKENS, stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  const response = await send("POST", "/v1/chat/completions", { body, ...how });
  const thoughts = div({ class: "quiet" });
  let [tokens, wasCut] = [0, false];
  for await (const event of events(response)) {
    if (event.error) throw new Refusal(event.error);
    const { delta = {}, finish_reason } = event.choices[0] ?? {};
    // A model that reasons may spend all its tokens on that.
    const thought = delta.reasoning ?? delta.reasoning_content;
    if (thought && !thoughts.parentNode) answer.prepend(thoughts);
    thoughts.append(thought ?? "");
    answer.append(delta.content ?? "");
    wasCut ||= finish_reason === "length";
    answer.scrollTop = answer.scrollHeight;
    tokens = event.usage?.completion_tokens ?? tokens;
  }
  const cut = wasCut ? " It was cut off there." : "";
  return `${tierOf(response)}: ${tokens} tokens in ${number((performance.now() - began) / 1000)} s.${cut}`;
}

async function embed(model, input, answer, how) {
  const response = await send("POST", "/v1/embeddings", { body: { model, input }, ...how });
  const { data, truncated } = await response.json();
  const { embedding } = data[0];
  answer.textContent = `${embedding
    .slice(0, 8)
    .map((value) => value.toFixed(4))
    .join(", ")}, …`;
  return `${tierOf(response)}: ${embedding.length} dimensions.${cutNote(truncated)}`;
}

async function rerank(model, lines, answer, how) {
  const [query, ...documents] = lines.split("\n").filter((line) => line.trim());
  const response = await send("POST", "/v1/rerank", { body: { model, query, documents }, ...how });
  const { results, usage, truncated } = await response.json();
  answer.textContent = results.map((one) => `${one.relevance_score.toFixed(4)} ${documents[one.index]}`).join("\n");
  return `${tierOf(response)}: ${usage.prompt_tokens} tokens.${cutNote(truncated)}`;
}

const cutNote = (truncated) => (truncated ? " The input was cut to fit the model." : "");
const tierOf = (response) => TIERS[response.headers.get("x-slotbook-tier")];

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}
