// The Configuration page reloads the configuration file, and stores the keys of providers.

import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { formDialog, toast } from "../lib/dialog.js";
import { p } from "../lib/dom.js";
import { listed } from "../lib/format.js";
import { field } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { actions, column, table } from "../lib/table.js";
import { showDated } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, card, facts, notice, page, stack, twoLines } from "../lib/widgets.js";

const SOURCES = { stored: "Stored", environment: "The environment", missing: "Missing" };

export function configurationPage() {
  const load = () => Promise.all([api.get("/config"), api.list("/provider-keys")]);
  const draw = ([config, keys]) => stack(fileCard(config), keysCard(keys));
  return page("Configuration", { about: "Changes here need no restart." }, live(load, draw, 30_000));
}

function fileCard({ file, reloaded_at }) {
  const about = file ? "Edit it on the server, and then reload it." : "Slotbook was started without one.";
  return card(
    "Configuration file",
    { about, tools: viewer.isOperator && file && action("Reload", reload, "small") },
    facts({ File: file, "Last reload": reloaded_at && showDated(reloaded_at) }),
  );
}

function reload() {
  confirmDialog("Reload the configuration", {
    preview: () => api.post("/config/reload/preview"),
    show: ({ changes, restarts_engines: models, needs_restart: waiting }) => [
      changesTable(changes),
      models.length > 0 && notice("warn", `The engines of ${listed(models)} restart, each once it is not in use.`),
      waiting.length > 0 && [notice("warn", "These keep their old values until a restart:"), changesTable(waiting)],
    ],
    action: "Reload",
    submit: (_, confirmed) => api.post(`/config/reload?${confirmed}`),
    done: () => toast("The configuration is reloaded."),
  });
}

function changesTable(changes) {
  const shown = (value) => (value == null ? "Not set" : typeof value === "string" ? value : JSON.stringify(value));
  return table(
    changes,
    [column("Key", (one) => one.key), column("From", (one) => shown(one.old)), column("To", (one) => shown(one.new))],
    { none: "It changes nothing now.", key: (one) => one.key },
  );
}

function keysCard(keys) {
  const about = "A provider names its key in api_key_env. A stored key is never shown again.";
  const columns = [
    column("Name", (key) => key.name),
    column("From", (key) => twoLines(SOURCES[key.source], key.set_at && showDated(key.set_at))),
    column("Models", (key) => key.models.join(", ")),
    actions(
      ({ name, set_at }) =>
        viewer.isOperator && [
          action("Rotate", () => storeKey(name), "small"),
          set_at && action("Remove", () => removeKey(name), "small"),
        ],
    ),
  ];
  return card(
    "Provider keys",
    { about, tools: viewer.isOperator && action("Add a key", () => storeKey(), "small") },
    table(keys, columns, { key: (key) => key.name }),
  );
}

/** The preview is asked for without the key, so that a part of one is not sent to the provider as it is typed. */
function storeKey(given) {
  confirmDialog("Store a provider's key", {
    fields: [
      field("Name", { name: "name", value: given, required: true }, "Such as OPENAI_API_KEY"),
      field("Key", { name: "key", type: "password", required: true }, "It is stored only if its providers accept it"),
    ],
    preview: ({ name }) => api.post(path`/provider-keys/${name}/preview`),
    show: ({ models, warning }) => [
      p(models.length ? `The providers of ${listed(models)} get this key.` : "No provider names this key yet."),
      warning && notice("warn", warning),
    ],
    action: "Store",
    submit: ({ name, key }, confirmed) => api.post(`${path`/provider-keys/${name}`}?${confirmed}`, { key }),
  });
}

function removeKey(name) {
  formDialog(`Remove ${name}`, {
    about: "The environment variable of that name applies again.",
    action: "Remove",
    submit: () => api.delete(path`/provider-keys/${name}`),
  });
}
