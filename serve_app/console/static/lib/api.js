// Calls the public API as the viewer. The server accepts the cookie for a change only with the console's header.

import { refreshAll } from "./live.js";
import { followClock, localize } from "./time.js";

const TIMEOUT_MS = 40_000;

// After one of these errors it is not known whether the request was carried out.
const UNCERTAIN_CODES = ["unreachable", "timeout", "restarting", "ledger_unavailable", "ledger_unwritable"];
const SAFE_TO_RETRY = "It may have been done all the same. Try again in this dialog, and it is done only once.";
const DONE_BEFORE =
  "Your earlier try was done after all, as you sent it then. This one was not. Send it again only if you want both.";

// An error from the API, or a failure to reach it. `isTransient` says whether trying again later may work.
export class Refusal extends Error {
  constructor({ message, code, next_available }) {
    super(localize(message));
    this.code = code;
    this.isTransient = [...UNCERTAIN_CODES, "starting", "draining", "not_profiled"].includes(code);
    this.nextAvailable = next_available && new Date(next_available);
  }
}

export const api = {
  get: (path, query) => json("GET", url(path, query)),
  post: (path, body = {}) => post(url(path), body),
  put: (path, body) => json("PUT", url(path), { body }),
  patch: (path, body) => json("PATCH", url(path), { body }),
  delete: (path, query) => json("DELETE", url(path, query)),
  list: async (path, query) => (await api.get(path, query)).data,
  /** Returns the items of every page of a list. */
  async all(path, query) {
    const { data, has_more } = await api.get(path, query);
    return has_more ? data.concat(await api.all(path, { ...query, after: data.at(-1).id })) : data;
  },
};

/** Escapes the values that go into a path, as in path`/tenants/${name}`. */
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

/** Returns the response if it is a success, and otherwise throws a Refusal. */
export async function send(method, address, { body, headers, signal = AbortSignal.timeout(TIMEOUT_MS) } = {}) {
  const isForm = body instanceof FormData;
  headers = { "x-slotbook-console": "1", ...(isForm || { "content-type": "application/json" }), ...headers };
  body = isForm ? body : JSON.stringify(body);
  const response = await fetch(address, { method, headers, signal, body }).catch(unreachable);
  followClock(response.headers.get("date"));
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // A proxy's error may not be JSON.
  if (response.status === 401) signedOut(error?.code);
  throw new Refusal(error ?? { code: "unreachable", message: `Slotbook does not answer (${response.status}).` });
}

function unreachable() {
  throw new Refusal({ code: "unreachable", message: "Slotbook does not answer. Check your connection." });
}

export async function json(...request) {
  const text = await (await send(...request)).text().catch(unreachable);
  return text ? JSON.parse(text) : null;
}

/** This holds, for each dialog and path, the idempotency key of a request that has not succeeded yet. */
const retryKeys = new WeakMap();

/**
 * Pressing a dialog's button again is a retry, which must not do twice what may have been done once. The same request
 * from another dialog is meant as a new one. So a key lasts until its request succeeds or its dialog closes.
 */
async function post(address, body) {
  const dialog = document.querySelector("dialog[open]");
  const [target] = address.split("?");
  const isPreview = /\/(quotes|preview)$/.test(target) || body.dry_run;
  if (!dialog || isPreview) return json("POST", address, { body });
  const keys = retryKeys.get(dialog) ?? retryKeys.set(dialog, new Map()).get(dialog);
  const key = keys.get(target) ?? keys.set(target, crypto.getRandomValues(new Uint32Array(4)).join("-")).get(target);
  try {
    const answer = await json("POST", address, { body, headers: { "idempotency-key": key } });
    keys.delete(target);
    return answer;
  } catch (error) {
    if (error.code === "idempotency_key_reused") {
      keys.delete(target);
      error.message = DONE_BEFORE;
    } else if (UNCERTAIN_CODES.includes(error.code)) {
      error.message += ` ${SAFE_TO_RETRY}`;
    } else throw error;
    dialog.addEventListener("close", refreshAll);
    throw error;
  }
}
