// This dialog imports a roster. It shows what would change first, and hands out the new keys as a file, once.

import { expiryField, limitFields, limitsOf } from "../account/key-limits.js";
import { api, path } from "../lib/api.js";
import { confirmDialog } from "../lib/confirm.js";
import { toast } from "../lib/dialog.js";
import { div, p, strong } from "../lib/dom.js";
import { base64Of, fileField, offerFile } from "../lib/files.js";
import { checkbox, choice, field, pair } from "../lib/forms.js";
import { longList } from "../lib/widgets.js";
import { ending } from "./ending.js";

const BOOKING = [
  ["", "As it is; new members may"],
  ["allowed", "Allowed"],
  ["denied", "Denied"],
];

export function importRoster(tenant) {
  const address = path`/tenants/${tenant}/roster`;
  confirmDialog("Import a roster", {
    about: "The limits that you fill in apply to everyone on it.",
    fields: [
      pair(
        fileField("File", { name: "file", required: true }, "CSV or xlsx, from a course system or a spreadsheet"),
        field("Column", { name: "column", placeholder: "Email, or else a login" }, "The heading that names the members"),
      ),
      limitFields({}),
      pair(expiryField({}), choice("Booking", { name: "booking", value: "" }, BOOKING)),
      checkbox("Remove the members whom it lacks, but for admins", "remove_absent"),
    ],
    preview: async (values) => api.post(`${address}/preview`, await bodyOf(values)),
    show,
    action: "Import",
    submit: async (values, confirmation) => api.post(`${address}?${confirmation}`, await bodyOf(values)),
    done: ({ keys_csv }) => (keys_csv ? offerKeys(tenant, keys_csv) : toast("Imported. Nobody is new.")),
  });
}

async function bodyOf({ file, booking, ...values }) {
  const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value != null));
  return { ...limitsOf(given), file: await base64Of(file), ...(booking && { may_book: booking === "allowed" }) };
}

function show(preview) {
  const { column, added, changed, unchanged, admins, absent, removed } = preview;
  const list = (title, names) => names.length > 0 && div(strong(`${title} (${names.length})`), longList(names));
  const changes = Object.entries(changed).map(([member, fields]) => `${member}: ${fields.join(", ")}`);
  return [
    p(`Members are named by the column ${column}. Unchanged: ${unchanged}.`),
    list("To add", added),
    list("To change", changes),
    list("To become admins", admins),
    list(removed.length ? "To remove" : "Not on the roster, and kept", absent),
    removed.length > 0 && ending(preview),
  ];
}

function offerKeys(tenant, csv) {
  const about = p({ class: "quiet" }, "Save them now. They are not shown again. Hand them out, and then delete the file.");
  offerFile("The new members' keys", about, { action: "Download CSV", name: `${tenant}-keys.csv`, text: csv });
}
