// The Keys page: a tenant's own, or for the operator everyone's.

import { api, path } from "../lib/api.js";
import { ask, orToast, toast } from "../lib/dialog.js";
import { money, number } from "../lib/format.js";
import { changesOf, choice, field, pair } from "../lib/forms.js";
import { chosen } from "../lib/query.js";
import { actions, column, figure, table } from "../lib/table.js";
import { now, showDated } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, card, page, stack, switcher, twoLines } from "../lib/widgets.js";
import { feed } from "./feed.js";
import { expiryField, limitFields, limitsOf } from "./key-limits.js";
import { showOnce } from "./secret.js";

const ROLES = { tenant: "Tenants", operator: "Operators", reader: "Readers" };

export function keysPage(query) {
  const list = chosen(query, { role: "tenant", tenant: "" }, (choices) => api.list("/keys", choices), draw, 30_000);
  const tools = [
    viewer.isStaff && switcher("Role", ROLES, list.choices.role, (role) => list.choose({ role, tenant: "" })),
    viewer.mayChange && action("New key", () => orToast(create(list.choices)), "primary"),
  ];
  const about = "A key is shown once, when it is made. Revoking one also ends its sign-ins.";
  return page("Keys", { about, tools }, stack(list.element, viewer.tenant && feed()));
}

function draw(keys, { role, tenant }) {
  const columns = [
    column("Key", (key) => twoLines([key.name ?? "Unnamed", key.id === viewer.key && " (signed in)"], key.id)),
    viewer.isStaff && role === "tenant" && column("Tenant", (key) => key.tenant),
    column("State", (key) => badge(stateOf(key))),
    column("Limits", (key) => limits(key).join(" · ") || "None"),
    column("Made", (key) => showDated(key.created_at)),
    role === "tenant" && figure("This month", (key) => money(key.month_nanos)),
    actions((key) => viewer.mayChange && !key.revoked_at && changes(key)),
  ];
  const sorted = keys.toReversed().sort((one, other) => Boolean(one.revoked_at) - Boolean(other.revoked_at));
  const title = tenant ? `Keys of ${tenant}` : viewer.isStaff ? `Keys of ${ROLES[role].toLowerCase()}` : "Your keys";
  return card(title, {}, table(sorted, columns, { none: "There are no keys yet." }));
}

function stateOf({ revoked_at, expires_at }) {
  return revoked_at ? "revoked" : expires_at && new Date(expires_at) <= now() ? "expired" : "active";
}

function limits(key) {
  return [
    key.maker && "Shares the limits of the key that made it",
    key.models?.join(", "),
    key.monthly_budget_nanos != null && `${money(key.monthly_budget_nanos)} a month`,
    key.requests_per_minute && `${number(key.requests_per_minute)} requests/min`,
    key.tokens_per_minute && `${number(key.tokens_per_minute)} tokens/min`,
    key.concurrency && `${number(key.concurrency)} at once`,
    key.expires_at && `until ${showDated(key.expires_at)}`,
  ].filter(Boolean);
}

function changes(key) {
  return [
    viewer.isOperator && key.tenant && action("Limits", () => limit(key), "small"),
    (viewer.isOperator || !key.subject) && action("Revoke", () => revoke(key), "small danger"),
  ];
}

async function create({ role, tenant }) {
  const tenants = viewer.isStaff && role === "tenant" && (await api.list("/tenants")).map(({ name }) => name);
  if (tenants.length === 0) return toast("Add a tenant first.");
  const name = field("Name", { name: "name", maxlength: 64, placeholder: "What will use it" });
  ask(role === "tenant" ? "New key" : `New ${role} key`, {
    fields: [
      tenants && choice("Tenant", { name: "tenant", value: tenant }, tenants),
      pair(name, expiryField({})),
      role === "tenant" && limitFields({}),
    ],
    action: "Make the key",
    submit({ tenant = viewer.tenant, ...values }) {
      const given = limitsOf(Object.fromEntries(Object.entries(values).filter(([, value]) => value != null)));
      return tenant ? api.post(path`/tenants/${tenant}/keys`, given) : api.post("/keys", { ...given, role });
    },
    done: ({ key }) => showOnce("Your new key", key),
  });
}

function limit(key) {
  ask(`Limits of ${key.name ?? key.id}`, {
    fields: [expiryField(key), limitFields(key)],
    action: "Save",
    submit: (_, form) => api.patch(path`/keys/${key.id}`, limitsOf(changesOf(form))),
  });
}

function revoke(key) {
  const signOut = key.id === viewer.key ? " You signed in with it, so you will be signed out." : "";
  ask(`Revoke ${key.name ?? key.id}?`, {
    about: `It and any keys that it made are refused within two seconds. This cannot be undone.${signOut}`,
    action: "Revoke",
    tone: "destroy",
    submit: () => api.delete(path`/keys/${key.id}`),
  });
}
