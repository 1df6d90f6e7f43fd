// The Models page shows each model's prices, replicas, profile and files.

import { PRICES, showContext, showPrice } from "../account/models.js";
import { api, path } from "../lib/api.js";
import { formDialog, orToast } from "../lib/dialog.js";
import { div, p } from "../lib/dom.js";
import { number, palette, plural, shortId } from "../lib/format.js";
import { live } from "../lib/live.js";
import { lines } from "../lib/plots.js";
import { column, numeric, table } from "../lib/table.js";
import { localize } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import {
  action, badge, card, columns, empty, facts, longList, meter, notice, page, stack, twoLines,
} from "../lib/widgets.js";
import { changeModel } from "./model-settings.js";

const MOST_REPLICAS = 8;

const COMMANDS = {
  pull: ["Fetch", "Its files are downloaded to the nodes that can serve it. Nothing is loaded."],
  "cancel-pull": ["Stop fetching", "The next fetch resumes where this one stops."],
  load: ["Keep loaded", "It is loaded now, and stays loaded."],
  unload: ["Unload", "Its engines finish their requests and stop. From then on it loads on demand."],
};

export function modelsPage() {
  const draw = (models) => stack(models.length ? models.map(modelCard) : empty("There are no models yet."));
  const about = "Add or remove one in the configuration, or with the slotbook model command.";
  return page(
    "Models",
    { about },
    live(() => api.list("/models"), draw),
  );
}

function modelCard(model) {
  const providers = model.providers.map((one) => ({ ...one, state: one.fault ? "failed" : "ready", error: one.fault }));
  const replicas = [...model.engines, ...providers].sort(
    (one, other) => (one.state === "ready") - (other.state === "ready"),
  );
  const unlisted = replicas.length - MOST_REPLICAS;
  const told = new Set([model.problem, model.waiting_for, ...replicas.map(({ error }) => error)]);
  model.adapters.forEach(({ problem }) => told.add(problem));
  const problems = [...told].filter(Boolean).map(localize);
  const wanted = model.min_replicas ? `at least ${model.min_replicas}` : "loaded on demand";
  const prices = Object.entries(PRICES).map(([key, name]) => `${name}: ${showPrice(model.prices[key])}`);
  const change = action("Change", () => orToast(changeModel(model.name)), "small");
  return card(
    model.name,
    { about: model.source, tools: [badge(model.state), viewer.isOperator && [commands(model), change]] },
    problems.length > 0 && notice("warn", problems.length > 1 ? longList(problems) : problems),
    columns(
      stack(
        facts({
          Task: model.task,
          Aliases: model.aliases.join(", "),
          Fallbacks: model.fallbacks.join(", "),
          Context: showContext(model.context),
          Prices: prices.join(" · "),
          Replicas: `${replicas.length}, ${wanted}`,
          Cache: cache(model),
          Revision: model.revision,
        }),
        replicas.length > 0 && table(replicas.slice(0, MOST_REPLICAS), REPLICA),
        unlisted > 0 && p({ class: "quiet small" }, `Devices lists the other ${unlisted}.`),
        model.adapters.length > 0 && table(model.adapters, ADAPTER),
      ),
      model.task === "generate" && profile(replicas),
    ),
  );
}

const ADAPTER = [
  column("Adapter", (one) => twoLines(one.name, one.source)),
  column("State", (one) => badge(one.state.replace("_", " "))),
  column("Tenants", (one) => (one.tenants ? one.tenants.join(", ") || "none" : "all")),
];

const REPLICA = [
  column("Replica", (one) => twoLines(one.url ?? one.devices.map(shortId).join(", "), one.engine ?? "provider")),
  column("State", (one) => badge(one.state)),
  column("Check", (one) => one.checks.model_check && badge(one.checks.model_check)),
  numeric("Slots", (one) => `${one.slots_in_use} of ${one.slots}`),
];

function cache({ source, progress, fetching, fetched_on: nodes }) {
  if (progress) return meter(progress.done_bytes / progress.total_bytes, `${progress.step} ${progress.file}`);
  if (fetching) return "Fetching";
  if (nodes.length) return `On ${nodes.length > 3 ? plural(nodes.length, "node") : nodes.join(", ")}`;
  return source ? "Not fetched" : "It has no files";
}

/** Plots the measured speeds. Equal replicas share one profile, which is drawn once. */
function profile(replicas) {
  const measured = Map.groupBy(
    replicas.filter((one) => one.profile),
    (one) => JSON.stringify(one.profile),
  );
  if (!measured.size) return empty("Its profile shows here while a replica that has been measured is loaded.");
  const colorOf = palette();
  const series = [...measured].map(([key, alike]) => {
    const { decode_tokens_per_s: speeds, prefill_tokens_per_s: prefill } = alike[0].profile;
    const points = Object.entries(speeds).map(([batch, y]) => ({
      x: Math.log2(batch),
      y,
      batch,
      tip: `${number(y)} tokens/s`,
    }));
    return {
      name: `${plural(alike.length, "replica")}, prefill ${number(Math.round(prefill))} tokens/s`,
      color: colorOf(key),
      points,
    };
  });
  const ticks = new Map(series.flatMap(({ points }) => points.map(({ x, batch }) => [x, batch])));
  const title = "Tokens per second for each stream, by streams in the batch";
  return div(
    p({ class: "quiet small" }, title),
    lines({ title, from: 0, to: Math.max(...ticks.keys()), ticks: [...ticks], series }),
  );
}

function commands({ name, source, fetched, fetching, min_replicas, engines, providers }) {
  const offered = {
    pull: source && !fetched && !fetching,
    "cancel-pull": fetching && !min_replicas,
    load: !min_replicas && (source || !providers.length),
    unload: engines.length || (min_replicas && source),
  };
  return Object.entries(COMMANDS).map(([command, [text, about]]) => {
    const submit = () => api.post(path`/models/${name}/${command}`);
    const open = () => formDialog(`${text}: ${name}`, { about, action: text, submit });
    return Boolean(offered[command]) && action(text, open, "small");
  });
}
