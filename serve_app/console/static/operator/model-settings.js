// This dialog shows the keys that a model was given, and changes some of them.

import { ABOUT_PRICES, PRICES } from "../account/models.js";
import { api, path } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { changesOf, field, pair } from "../lib/forms.js";
import { copyable } from "../lib/widgets.js";

const COUNTS = { context: "Context", slots: "Slots", min_replicas: "Fewest replicas", max_replicas: "Most replicas" };
const OTHERS_HINT = 'As JSON, such as {"aliases": ["gpt-4o"]}. Null unsets a key';

export async function changeModel(name) {
  const { settings } = await api.get(path`/models/${name}`);
  const prices = Object.entries(PRICES).map(([key, text]) => field(text, { name: key, value: settings.prices?.[key] }));
  const counts = Object.entries(COUNTS).map(([key, text]) =>
    field(text, { name: key, type: "number", value: settings[key] }),
  );
  formDialog(`Change ${name}`, {
    about: `${ABOUT_PRICES} A new price applies from now on. Leave a field blank for its default.`,
    fields: [
      [prices, counts].map((fields) => [pair(fields.slice(0, 2)), pair(fields.slice(2))]),
      field("Other keys", { name: "others" }, OTHERS_HINT),
      copyable(JSON.stringify(settings)),
    ],
    action: "Save",
    submit: (_, form) => api.patch(path`/models/${name}`, keysOf(changesOf(form))),
  });
}

function keysOf({ others, ...edited }) {
  const keys = Object(JSON.parse(others ?? "{}"));
  for (const [key, value] of Object.entries(edited)) (key in PRICES ? (keys.prices ??= {}) : keys)[key] = value;
  return keys;
}
