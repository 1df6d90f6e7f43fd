// The Devices page shows every node, with its devices' readings, engines and queues.

import { api } from "../lib/api.js";
import { a, div, input } from "../lib/dom.js";
import { number, plural, sum } from "../lib/format.js";
import { live } from "../lib/live.js";
import { remember } from "../lib/query.js";
import { localize } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, empty, longList, notice, page, stack, stats } from "../lib/widgets.js";
import { linkTo } from "./affected.js";
import { maintenanceCard, planMaintenance } from "./maintenance.js";
import { nodeCard } from "./node.js";

const NODES_AT_FIRST = 10;

export function devicesPage(query) {
  const search = input({ type: "search", "aria-label": "Find nodes", placeholder: "Node, device or model" });
  search.value = query.get("search") ?? "";
  const dashboard = a({ class: "button", target: "_blank", rel: "noreferrer", hidden: true }, "Ray dashboard ↗");
  let most = NODES_AT_FIRST;

  async function load() {
    const lists = ["/devices", "/nodes", "/maintenance", "/faults", "/delays"].map((path) => api.list(path));
    const [cluster, devices, nodes, blocks, faults, delays] = await Promise.all([api.get("/cluster"), ...lists]);
    if (cluster.ray_dashboard) Object.assign(dashboard, { href: cluster.ray_dashboard, hidden: false });
    return { devices, nodes, blocks, faults, delays, queues: cluster.queues };
  }

  function draw({ devices, nodes, blocks, faults, delays, queues }) {
    const [devicesOn, queuesOn] = [devices, queues].map((items) => Map.groupBy(items, ({ node }) => node));
    const found = nodes.filter((node) => matches(node, search.value));
    found.sort((one, other) => isHealthy(one) - isHealthy(other));
    const more = () => ((most += 2 * NODES_AT_FIRST), shown.redraw());
    return stack(
      faults.map((fault) => notice("bad", localize(fault))),
      delayedBookings(delays.filter((booking) => booking.at_risk)),
      summary(devices, queues),
      blocks.length > 0 && maintenanceCard(blocks),
      found.slice(0, most).map((node) => nodeCard(node, devicesOn.get(node.name) ?? [], queuesOn.get(node.name) ?? [])),
      !found.length && empty(nodes.length ? "No node matches." : "No node has joined yet."),
      found.length > most && div({ class: "pager" }, action(`Show more of the ${found.length} nodes`, more)),
    );
  }

  const shown = live(load, draw);
  search.oninput = () => (remember({ search: search.value }), shown.redraw());
  const tools = [search, dashboard, viewer.isOperator && action("Plan maintenance", () => planMaintenance())];
  return page("Devices", { about: "Nodes that need a look come first.", tools }, shown);
}

const isHealthy = (node) => [node, ...node.devices].every(({ state }) => state === "ready");

function matches({ name, devices, engines }, search) {
  const text = [name, devices.map(({ id, type }) => [id, type]), engines.map(({ model }) => model)]
    .join()
    .toLowerCase();
  return search
    .toLowerCase()
    .split(" ")
    .every((word) => text.includes(word));
}

function delayedBookings(bookings) {
  const lines = bookings.map((booking) => [linkTo(booking), ": ", localize(booking.waiting_for ?? booking.at_risk)]);
  return lines.length > 0 && notice("warn", `${plural(lines.length, "booking")} held up:`, longList(lines));
}

function summary(devices, queues) {
  const bookable = devices.filter((device) => device.bookable);
  const engines = [...new Map(devices.flatMap((device) => device.engines).map((one) => [one.id, one])).values()];
  const ready = engines.filter(({ state }) => state === "ready");
  const inService = bookable.filter(({ state, maintenance, drained }) => state === "ready" && !maintenance && !drained);
  return stats(
    ["In service", number(inService.length), `of ${plural(bookable.length, "device")}`],
    ["Booked now", number(bookable.filter((device) => device.booking).length), "the rest are for spot work"],
    [
      "Slots in use",
      number(sum(ready, (one) => one.slots_in_use)),
      `of ${number(sum(ready, (one) => one.slots))}, in ${plural(ready.length, "engine")}`,
    ],
    ["Waiting", number(sum(queues, (queue) => queue.waiting)), "requests, for a slot"],
  );
}
