// The public API, as the viewer. The cookie stands for a key only beside the console's own header.

import { followClock, localize } from "./time.js";

const ANSWER_WITHIN_MS = 40_000;

const IN_DOUBT = ["unreachable", "timeout", "restarting", "ledger_unavailable", "ledger_unwritable"];

export class Refusal extends Error {
  constructor({ message, code, next_available }) {
    super(localize(message));
    this.code = code;
    this.mayPass = [...IN_DOUBT, "starting", "draining", "not_profiled"].includes(code);
    this.nextAvailable = next_available && new Date(next_available);
  }
}

export const api = {
  get: (path, query) => json("GET", url(path, query)),
  post: (path, body = {}) => post(url(path), body),
  patch: (path, body) => json("PATCH", url(path), { body }),
  delete: (path, query) => json("DELETE", url(path, query)),
  list: async (path, query) => (await api.get(path, query)).data,
};

/** Escapes what goes into a path: path`/tenants/${name}`. */
export function path(parts, ...names) {
  return String.raw({ raw: parts }, ...names.map(encodeURIComponent));
}

export function url(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  return `/api/v1${path}${given.size ? "?" : ""}${given}`;
}

let signedOut = () => {};

export function onSignedOut(listener) {
  signedOut = listener;
}

/** Gives the response, or throws its refusal. */
export async function send(method, address, { body, headers, signal = AbortSignal.timeout(ANSWER_WITHIN_MS) } = {}) {
  headers = { "x-slotbook-console": "1", "content-type": "application/json", ...headers };
  const response = await fetch(address, { method, headers, signal, body: JSON.stringify(body) }).catch(() => {
    throw new Refusal({ code: "unreachable", message: "Slotbook does not answer. Check your connection." });
  });
  followClock(response.headers.get("date"));
  if (response.ok) return response;
  if (response.status === 401) signedOut();
  const { error } = await response.json().catch(() => ({})); // a proxy answers in its own words
  throw new Refusal(error ?? { code: "unreachable", message: `Slotbook does not answer (${response.status}).` });
}

async function json(...request) {
  const text = await (await send(...request)).text();
  return text ? JSON.parse(text) : null;
}

const unanswered = new Map();

/** One that may or may not have happened is repeated under the same key, so that nothing is bought twice. */
async function post(address, body) {
  const request = address + JSON.stringify(body);
  const key = unanswered.get(request) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  unanswered.delete(request);
  try {
    return await json("POST", address, { body, headers: { "idempotency-key": key } });
  } catch (error) {
    if (IN_DOUBT.includes(error.code)) unanswered.set(request, key);
    throw error;
  }
}
