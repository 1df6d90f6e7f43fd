// A tenant's Models page lists the models that its key may use, with their context and prices.

import { send } from "../lib/api.js";
import { number } from "../lib/format.js";
import { live } from "../lib/live.js";
import { column, numeric, table } from "../lib/table.js";
import { card, page } from "../lib/widgets.js";

export const PRICES = {
  input_mtok: "Input",
  cached_input_mtok: "Cached input",
  output_mtok: "Output",
  seat_tok_s_hour: "Seat",
  batch_factor: "Batch factor",
};
export const ABOUT_PRICES =
  "Prices are for a million spot tokens, and a seat's is for one token/s for an hour. " +
  "A batch pays the spot prices times the batch factor.";

export const showContext = (context) => (context ? `${number(context)} tokens` : "Not known");
export const showPrice = (price) => price ?? "By quote";

export function offeredModelsPage() {
  const load = async () => (await (await send("GET", "/v1/models")).json()).data;
  return page("Models", { about: "Send one of these names as the model of a request." }, live(load, draw, 30_000));
}

function draw(models) {
  const prices = Object.entries(PRICES).map(([key, name]) => numeric(name, (one) => showPrice(one.prices[key])));
  const columns = [column("Model", (one) => one.id), numeric("Context", (one) => showContext(one.context)), ...prices];
  return card("Context and prices", { about: ABOUT_PRICES }, table(models, columns, { none: "There are no models yet." }));
}
