// Shows the limits of a key or a member, and makes the fields for them. A blank field sets no limit.

import { amount, money, number } from "../lib/format.js";
import { field, labelled, pair, timeInput } from "../lib/forms.js";
import { showDated } from "../lib/time.js";

export function expiryField({ expires_at }) {
  const input = timeInput("expires_at", expires_at && new Date(expires_at));
  input.defaultValue = input.value;
  return labelled("Expires", input);
}

export const modelsField = (models) =>
  field("Models", { name: "models", value: models?.join(", "), placeholder: "All" }, "Separate them with commas");

export function limitFields(key) {
  const rate = (text, name) => field(text, { name, value: key[name], type: "number", min: 1, placeholder: "No limit" });
  const budget = { name: "monthly_budget", value: amount(key.monthly_budget_nanos), inputmode: "decimal" };
  return [
    modelsField(key.models),
    pair(field("Monthly budget", { ...budget, placeholder: "No limit" }), rate("Requests at once", "concurrency")),
    pair(rate("Requests per minute", "requests_per_minute"), rate("Tokens per minute", "tokens_per_minute")),
    field("Tags", { name: "tags", value: key.tags?.join(", ") }, "To group usage by, with commas between"),
  ];
}

export function limitsOf(values) {
  const { models, tags } = values;
  return {
    ...values,
    ...(models && { models: models.split(/[\s,]+/).filter(Boolean) }),
    ...(tags && { tags: tags.split(",") }),
  };
}

export function limitTexts(key) {
  return [
    key.models?.join(", "),
    key.monthly_budget_nanos != null && `${money(key.monthly_budget_nanos)} a month`,
    key.requests_per_minute && `${number(key.requests_per_minute)} requests/min`,
    key.tokens_per_minute && `${number(key.tokens_per_minute)} tokens/min`,
    key.concurrency && `${number(key.concurrency)} at once`,
    key.expires_at && `until ${showDated(key.expires_at)}`,
  ].filter(Boolean);
}
