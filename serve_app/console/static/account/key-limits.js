// Makes the fields for a key's limits. A blank field sets no limit.

import { amount } from "../lib/format.js";
import { field, labelled, pair, timeInput } from "../lib/forms.js";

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
