// Shows code that uses a booking's model, ready to paste.

import { div } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { menu } from "../lib/forms.js";
import { card, copyable, notice } from "../lib/widgets.js";
import { recipes } from "./recipes.js";

const CODING_AGENTS = ["Codex", "Claude Code"];
const CODING_TOKENS = 32_768; // Their instructions and tools alone take a third of this.

export function snippet(booking) {
  const [code, shown] = [recipes(booking, location.origin), div({ class: "stack" })];
  const show = (client) => shown.replaceChildren(...warnings(booking, client), copyable(code[client]));
  show("Python");
  const tools = menu({ "aria-label": "Client", onchange: ({ target }) => show(target.value) }, Object.keys(code));
  return card("Use it", { about: "Set OPENAI_API_KEY to a key of yours.", tools }, shown);
}

function warnings({ context, prompt_tokens: covered }, client) {
  if (!CODING_AGENTS.includes(client)) return [];
  const warning = (text) => [notice("warn", `${client} sends prompts of 10,000 tokens and more. ${text}`)];
  if (context < CODING_TOKENS) return warning(`This model's context of ${number(context)} is too small for it.`);
  if (covered && covered < CODING_TOKENS) return warning(`This seat covers none above ${number(covered)}.`);
  return [];
}
