// Describes a booking in words and badges.

import { path } from "../lib/api.js";
import { number, plural } from "../lib/format.js";
import { localize } from "../lib/time.js";
import { badge, notice } from "../lib/widgets.js";

export const addressOf = ({ id }) => path`#/bookings/${id}`;
export const titleOf = ({ model }) => model || "Bare GPUs";
export const isLive = ({ state }) => !["completed", "cancelled", "failed"].includes(state);

export function describeKind({ kind, devices, tokens_per_s, streams }) {
  if (kind === "seat") return `A seat of ${plural(streams, "stream")} at ${number(tokens_per_s)} tokens/s`;
  if (kind === "bare") return `${plural(devices.length, "GPU")} with no model`;
  return devices.length > 1 ? `${devices.length} whole devices` : "A whole device";
}

/** Describes the size of a seat, from its quote or its booking. One that was sold without a size gives nothing. */
export function describeSize({ prompt_tokens, requests_per_minute, first_token_s }) {
  if (!prompt_tokens) return null;
  const size = `Prompts of up to ${plural(prompt_tokens, "token")}, ${requests_per_minute.toLocaleString()} a minute`;
  return `${size}, with a first token in ${number(first_token_s)} s`;
}

export function marks({ state, at_risk, series }) {
  return [state, at_risk && "at risk", series && "series"].filter(Boolean).map((mark) => [badge(mark), " "]);
}

export function problemNotices({ at_risk, bare, reason }) {
  const warnings = [at_risk, bare?.warning].map((text) => text && notice("warn", localize(text)));
  return [...warnings, reason && notice("bad", localize(reason))];
}
