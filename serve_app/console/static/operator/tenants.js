// The Tenants page shows and changes the tenants' credit and settings.

import { limitsOf, modelsField } from "../account/key-limits.js";
import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { formDialog, toast } from "../lib/dialog.js";
import { a, div } from "../lib/dom.js";
import { amount, money } from "../lib/format.js";
import { changesOf, checkbox, field, pair } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { showDuration } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, meter, page, twoLines } from "../lib/widgets.js";
import { ending } from "../members/ending.js";

const moneyField = (text, attributes, hint) => field(text, { inputmode: "decimal", ...attributes }, hint);

export function tenantsPage() {
  const columns = [
    column("Tenant", (tenant) => twoLines(tenant.name, tenant.archived_at ? "Archived" : tenant.prepaid ? "Prepaid" : "Metered")),
    column("This month", thisMonth),
    numeric("Balance", (tenant) => (tenant.prepaid ? money(tenant.balance_nanos) : "–")),
    numeric("After bookings", (tenant) => (tenant.prepaid ? money(tenant.available_nanos) : "–")),
    numeric("Weight", (tenant) => String(tenant.weight)),
    actions(changes),
  ];
  const options = {
    none: "There are no tenants yet. A tenant is a team with keys and a bill.",
    key: ({ name }) => name,
  };
  const draw = (tenants) => div({ class: "card" }, table(tenants, columns, options));
  const tools = viewer.isOperator && action("New tenant", create, "primary");
  const about = "A prepaid tenant never spends more than its credit. A month counts what is spent and what is booked.";
  return page(
    "Tenants",
    { about, tools },
    live(() => api.list("/tenants"), draw, 15_000),
  );
}

function thisMonth({ month_nanos: spent, monthly_budget_nanos: budget }) {
  return budget == null ? money(spent) : meter(spent / budget, `${money(spent)} of ${money(budget)}`);
}

function changes(tenant) {
  const isOpen = !tenant.archived_at;
  return [
    viewer.isOperator && isOpen && tenant.prepaid && action("Add credit", () => credit(tenant), "small"),
    viewer.isOperator && action("Settings", () => change(tenant), "small"),
    a({ class: "button small", href: path`#/keys?tenant=${tenant.name}` }, "Keys"),
    a({ class: "button small", href: path`#/members?tenant=${tenant.name}` }, "Members"),
    viewer.isOperator && isOpen && action("Archive", () => archive(tenant), "small danger"),
    viewer.isOperator && !isOpen && action("Restore", () => restore(tenant), "small"),
  ];
}

function settingFields(tenant) {
  const { monthly_budget_nanos: budget, weight = 1, models, keep_in_cluster, cost_centre } = tenant;
  const limit = (text, name, attributes) =>
    field(text, { name, value: tenant[name], placeholder: "As for all tenants", ...attributes });
  const duration = (text, name) => limit(text, name, { value: tenant[name] && showDuration(1000 * tenant[name], 4) });
  const bounds = { type: "number", min: 0.01, max: 100, step: "any", required: true };
  return [
    pair(
      moneyField("Monthly budget", { name: "monthly_budget", value: amount(budget), placeholder: "No limit" }),
      field("Weight", { name: "weight", value: weight, ...bounds }, "Its share when spot requests queue"),
    ),
    pair(modelsField(models), field("Cost centre", { name: "cost_centre", value: cost_centre, maxlength: 64 })),
    pair(
      limit("Devices at once", "gpus_at_once", { type: "number", min: 0 }),
      limit("Device hours a week", "gpu_hours_per_week", { inputmode: "decimal" }),
    ),
    pair(duration("Longest booking", "longest_booking"), duration("Furthest start", "furthest_start")),
    checkbox("Keep its prompts from outside providers", "keep_in_cluster", keep_in_cluster),
    checkbox("It agrees that untrusted hosts may read its prompts", "untrusted_hosts", tenant.untrusted_hosts),
  ];
}

function create() {
  formDialog("New tenant", {
    fields: [
      field("Name", { name: "name", required: true, maxlength: 64 }),
      moneyField("Credit", { name: "credit" }, "With credit it is prepaid. Leave it blank to only meter it"),
      settingFields({}),
    ],
    action: "Add the tenant",
    submit: (values) => api.post("/tenants", limitsOf(values)),
    done: ({ name }) => toast(`Added ${name}. `, a({ href: path`#/keys?tenant=${name}` }, "Give it a key")),
  });
}

function credit({ name, balance_nanos }) {
  formDialog(`Add credit to ${name}`, {
    about: `Its balance is ${money(balance_nanos)}.`,
    fields: moneyField("Amount", { name: "amount", required: true }),
    action: "Add credit",
    submit: (values) => api.post(path`/tenants/${name}/credits`, values),
  });
}

function change(tenant) {
  formDialog(`Settings of ${tenant.name}`, {
    fields: settingFields(tenant),
    action: "Save",
    submit: (_, form) => api.patch(path`/tenants/${tenant.name}`, limitsOf(changesOf(form))),
  });
}

function archive({ name }) {
  confirmDialog(`Archive ${name}?`, {
    about: "Its usage, statements and invoices stay. What ends cannot be brought back.",
    preview: () => api.post(path`/tenants/${name}/archive/preview`),
    show: ending,
    action: "Archive",
    tone: "destroy",
    submit: (_, confirmation) => api.post(path`/tenants/${name}/archive?` + confirmation),
  });
}

function restore({ name }) {
  formDialog(`Restore ${name}?`, {
    about: "It can have members, keys and bookings again. Those that ended stay so.",
    action: "Restore",
    submit: () => api.delete(path`/tenants/${name}/archive`),
  });
}
