// The Import page converts LiteLLM's configuration, and takes over its teams and keys.

import { api } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { formDialog, toast } from "../lib/dialog.js";
import { div, p, strong } from "../lib/dom.js";
import { base64Of, fileField, offerFile } from "../lib/files.js";
import { listed } from "../lib/format.js";
import { field } from "../lib/forms.js";
import { viewer } from "../lib/viewer.js";
import { action, card, facts, longList, page, stack } from "../lib/widgets.js";

export function importPage() {
  const step = (title, about, text, onclick) => card(title, { about, tools: viewer.isOperator && action(text, onclick) });
  return page(
    "Import from LiteLLM",
    { about: "Clients keep their model names and their keys." },
    stack(
      step("1. Models", "Add the converted models to Slotbook's configuration file, and reload it.", "Convert", convert),
      step("2. Teams and keys", "What exists already is left as it is, so you can repeat this.", "Import", importKeys),
    ),
  );
}

const uploaded = async (file) => file && { name: file.name, content: await base64Of(file) };
const notesOf = (notes) => notes.length > 0 && div(strong("Left out or changed"), longList(notes));

function convert() {
  formDialog("Convert LiteLLM's configuration", {
    about: "If addresses come from variables or included files, run slotbook import litellm beside LiteLLM instead.",
    fields: [
      fileField("Configuration", { name: "config", required: true }, "config.yaml, or the answer of /model/info"),
      fileField("Price list", { name: "prices" }, "LiteLLM's own, for the models that have no prices"),
      field("Models", { name: "models" }, "Names that clients send and only a wildcard matches, with commas"),
    ],
    action: "Convert",
    submit: async ({ config, prices, models }) =>
      api.post("/imports/litellm/preview", {
        config: await uploaded(config),
        prices: await uploaded(prices),
        models: models?.split(",").filter((name) => name.trim()),
      }),
    done: offerConfig,
  });
}

function offerConfig({ config, text, variables, notes }) {
  offerFile(
    "The converted configuration",
    stack(
      p(`It has the models ${listed(config.models.map(({ name }) => name))}.`),
      variables.length > 0 && p(`Set ${listed(variables)}, or store them as provider keys, before you reload.`),
      notesOf(notes),
    ),
    { action: "Download YAML", name: "imported.yaml", text },
  );
}

function importKeys() {
  const bodyOf = async ({ lists, config }) => ({
    lists: await Promise.all(lists.map(uploaded)),
    config: await uploaded(config),
  });
  const counted = ({ created = 0, unchanged = 0 }) => `${created} to create, ${unchanged} here already`;
  confirmDialog("Import LiteLLM's teams and keys", {
    fields: [
      fileField("Lists", { name: "lists", multiple: true, required: true }, "The answers of /team/list and /key/list"),
      fileField("Configuration", { name: "config" }, "config.yaml, if it has access groups"),
    ],
    preview: async (values) => api.post("/imports/litellm-keys/preview", await bodyOf(values)),
    show: ({ tenants, keys, notes }) => [facts({ Tenants: counted(tenants), Keys: counted(keys) }), notesOf(notes)],
    action: "Import",
    submit: async (values, confirmation) => api.post(`/imports/litellm-keys?${confirmation}`, await bodyOf(values)),
    done: () => toast("Imported. The keys work here now."),
  });
}
