// The Members page lets a tenant's admins, and the operator, manage its people.

import { limitFields, limitTexts, expiryField, limitsOf } from "../account/key-limits.js";
import { showOnce } from "../account/secret.js";
import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { formDialog } from "../lib/dialog.js";
import { div } from "../lib/dom.js";
import { money } from "../lib/format.js";
import { changesOf, checkbox, field, pair } from "../lib/forms.js";
import { live } from "../lib/live.js";
import { actions, column, numeric, table } from "../lib/table.js";
import { viewer } from "../lib/viewer.js";
import { action, badge, empty, page, twoLines } from "../lib/widgets.js";
import { ending } from "./ending.js";
import { importRoster } from "./roster.js";

export function membersPage(query) {
  const tenant = viewer.tenant ?? query.get("tenant");
  if (!tenant) return page("Members", {}, empty("Choose a tenant on the Tenants page."));
  const mayManage = viewer.mayChange && !viewer.isRestricted;
  const columns = [
    column("Member", ({ member, name }) => twoLines(member, name)),
    column("Role", ({ role, may_book }) => twoLines(role === "admin" ? "Admin" : "Member", !may_book && "May not book")),
    column("State", ({ state }) => badge(state)),
    column("Limits", (member) => limitTexts(member).join(" · ") || "None"),
    numeric("Keys", ({ keys }) => String(keys)),
    numeric("This month", ({ month_nanos }) => money(month_nanos)),
    actions((member) => mayManage && member.state !== "removed" && changes(member)),
  ];
  const draw = (members) => div({ class: "card" }, table(members, columns, { none: "There are no members yet." }));
  const tools = mayManage && [
    action("Import a roster", () => importRoster(tenant)),
    action("New member", () => add(tenant), "primary"),
  ];
  const about = "A member's limits hold across all their keys. Only admins see what others use.";
  return page(
    `Members of ${tenant}`,
    { about, tools },
    live(() => api.list(path`/tenants/${tenant}/members`), draw, 30_000),
  );
}

const addressOf = ({ tenant, member }) => path`/tenants/${tenant}/members/${member}`;

function changes(member) {
  return [
    action("Change", () => change(member), "small"),
    action("New key", () => giveKey(member), "small"),
    action("Remove", () => remove(member), "small danger"),
  ];
}

function memberFields(member) {
  return [
    pair(field("Full name", { name: "name", value: member.name, maxlength: 128 }), expiryField(member)),
    limitFields(member),
    checkbox("May book", "may_book", member.may_book),
    checkbox("Is an admin, who sees and manages the whole tenant", "is_admin", member.role === "admin"),
  ];
}

function termsOf({ is_admin, ...values }) {
  return { ...limitsOf(values), ...(is_admin != null && { role: is_admin ? "admin" : "member" }) };
}

function add(tenant) {
  formDialog("New member", {
    fields: [
      field("Member", { name: "member", required: true, maxlength: 128 }, "An address, a login or an id"),
      memberFields({ may_book: true }),
    ],
    action: "Add the member",
    submit: (values) => api.post(path`/tenants/${tenant}/members`, termsOf(values)),
    done: ({ member, key }) => showOnce(`The key of ${member}`, key),
  });
}

function change(member) {
  formDialog(`Change ${member.member}`, {
    fields: memberFields(member),
    action: "Save",
    submit: (_, form) => api.patch(addressOf(member), termsOf(changesOf(form))),
  });
}

function giveKey({ tenant, member }) {
  formDialog(`New key for ${member}`, {
    about: "Their other keys go on working. Revoke a lost one on the Keys page.",
    action: "Make the key",
    submit: () => api.post(path`/tenants/${tenant}/keys`, { member }),
    done: ({ key }) => showOnce(`The key of ${member}`, key),
  });
}

function remove(member) {
  confirmDialog(`Remove ${member.member}?`, {
    about: "What they have used stays in the reports.",
    preview: () => api.post(`${addressOf(member)}/remove/preview`),
    show: ending,
    action: "Remove",
    tone: "destroy",
    submit: (_, confirmation) => api.delete(`${addressOf(member)}?${confirmation}`),
  });
}
