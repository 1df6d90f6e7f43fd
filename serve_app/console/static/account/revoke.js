// This dialog revokes a key, and first shows which of the keys that it made end with it.

import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { div, p, strong } from "../lib/dom.js";
import { checkbox } from "../lib/forms.js";
import { viewer } from "../lib/viewer.js";
import { longList } from "../lib/widgets.js";

export function revoke(key) {
  const about = [
    "It is refused within two seconds. This cannot be undone.",
    key.id === viewer.key && "You signed in with it, so you will be signed out.",
    key.subject && "The person can sign in again, to a new key, unless you give this one an expiry.",
  ];
  confirmDialog(`Revoke ${key.name ?? key.id}?`, {
    about: about.filter(Boolean).join(" "),
    fields: key.role === "operator" && checkbox("Keep the operators' and readers' keys that it made", "keep_made"),
    preview: ({ keep_made = false }) => api.post(path`/keys/${key.id}/revoke/preview?keep_made=${keep_made}`),
    show,
    action: "Revoke",
    tone: "destroy",
    submit: ({ keep_made = false }, confirmation) =>
      api.delete(path`/keys/${key.id}?keep_made=${keep_made}&` + confirmation),
  });
}

function show({ ended, kept }) {
  if (!ended.length && !kept.length) return p("No key that it made is still in use.");
  const describe = (key) => `${key.name ?? key.id} (${key.tenant ?? key.role}), made by ${key.created_by_name}`;
  const list = (title, keys) => keys.length > 0 && div(strong(title), longList(keys.map(describe)));
  return [list("These end with it", ended), list("These go on working", kept)];
}
