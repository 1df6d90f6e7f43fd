// The Keys page shows a tenant its own keys, and the operator everyone's.

import { api, path } from "../lib/api.js";
import { formDialog, orToast, toast } from "../lib/dialog.js";
import { span } from "../lib/dom.js";
import { money } from "../lib/format.js";
import { changesOf, choice, field, pair } from "../lib/forms.js";
import { liveQuery } from "../lib/query.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { openTenants } from "../lib/tenants.js";
import { showDated } from "../lib/time.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, card, page, stack, switcher, twoLines } from "../lib/widgets.js";
import { feed } from "./feed.js";
import { expiryField, limitFields, limitTexts, limitsOf } from "./key-limits.js";
import { revoke } from "./revoke.js";
import { showOnce } from "./secret.js";
import { untrustedHosts } from "./untrusted-hosts.js";

const ROLES = { tenant: "Tenants", operator: "Operators", reader: "Readers" };

export function keysPage(query) {
  const list = liveQuery(query, { role: "tenant", tenant: "" }, (choices) => api.all("/keys", choices), draw, 30_000);
  const tools = [
    viewer.isStaff && switcher("Role", ROLES, list.choices.role, (role) => list.choose({ role, tenant: "" })),
    viewer.mayMakeKeys && action("New key", () => orToast(create(list.choices)), "primary"),
  ];
  const about = "A key is shown once, when it is made. Revoking one also ends its sign-ins.";
  return page("Keys", { about, tools }, stack(list.element, viewer.tenant && feed(), viewer.tenant && untrustedHosts()));
}

function draw(keys, { role, tenant }) {
  const columns = [
    column("Key", named),
    viewer.isStaff && role === "tenant" && column("Tenant", (key) => key.tenant),
    viewer.seesAll && keys.some((key) => key.member) && column("Member", (key) => key.member),
    column("State", (key) => twoLines(badge(key.state.replace("_", " ")), key.state_reason)),
    column("Limits", (key) => limits(key).join(" · ") || "None"),
    column("Made", madeBy),
    role === "tenant" && numeric("This month", spending),
    actions((key) => changes(key, keys)),
  ];
  const sorted = keys.toReversed().sort((one, other) => Boolean(one.revoked_at) - Boolean(other.revoked_at));
  const title = tenant ? `Keys of ${tenant}` : viewer.isStaff ? `Keys of ${ROLES[role].toLowerCase()}` : "Your keys";
  return card(title, {}, table(sorted, columns, { none: "There are no keys yet." }));
}

function named({ id, name, tags }) {
  const about = [span({ class: "unbroken" }, id), tags && ` · ${tags.join(", ")}`];
  return twoLines([name ?? "Unnamed", id === viewer.key && " (signed in)"], about);
}

function madeBy({ created_at, created_by_name, subject }) {
  const by = subject ? "by single sign-on" : created_by_name && `by ${created_by_name}`;
  return twoLines(span({ class: "unbroken" }, showDated(created_at)), by);
}

/**
 * Shows a key's own spending, so that the column adds up. Below it is what counts against its budget, which includes
 * its child keys.
 */
function spending({ own_month_nanos: own, month_nanos: all }) {
  return twoLines(money(own), all !== own && `${money(all)} with its keys`);
}

function limits(key) {
  const shared = key.member ? "Shares its member's limits" : "Shares its maker's limits";
  return [...(key.maker ? [shared] : []), ...limitTexts(key)];
}

function changes(key, keys) {
  // A person's next key takes the limits of their last, so an expiry on that one keeps them out until it is lifted.
  const isSamePerson = (other) => other.subject === key.subject && other.tenant === key.tenant;
  const hasLimits = !key.revoked_at || (key.subject && keys.findLast(isSamePerson) === key);
  const mayRevoke = key.subject && !key.member ? viewer.isOperator : viewer.mayActOn([key.id, key.maker]);
  return [
    viewer.isOperator && hasLimits && action("Limits", () => limit(key), "small"),
    mayRevoke && !key.revoked_at && action("Revoke", () => revoke(key), "small danger"),
  ];
}

async function create({ role, tenant }) {
  const tenants = viewer.isStaff && role === "tenant" && (await openTenants());
  if (tenants.length === 0) return toast("Add a tenant first.");
  const name = field("Name", { name: "name", maxlength: 64, placeholder: "What will use it" });
  formDialog(role === "tenant" ? "New key" : `New ${role} key`, {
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
  formDialog(`Limits of ${key.name ?? key.id}`, {
    fields: [expiryField(key), key.tenant && limitFields(key)],
    action: "Save",
    submit: (_, form) => api.patch(path`/keys/${key.id}`, limitsOf(changesOf(form))),
  });
}
