// Takes files from the user, and hands them out.

import { closer, open } from "./dialog.js";
import { a, footer, input } from "./dom.js";
import { labelled } from "./forms.js";

/** Makes a field whose value is a file, or with `multiple` a list of them. */
export function fileField(text, attributes, hint) {
  const control = input({ type: "file", ...attributes });
  control.read = () => (control.multiple ? [...control.files] : control.files[0]);
  return labelled(text, control, hint);
}

export async function base64Of(file) {
  return btoa(Array.from(new Uint8Array(await file.arrayBuffer()), (byte) => String.fromCharCode(byte)).join(""));
}

/** Opens a dialog that offers text as a file, for as long as it is open. */
export function offerFile(title, about, { action, name, text }) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  const link = a({ class: "button primary", href, download: name }, action);
  open(title, about, footer(closer("Done"), link)).addEventListener("close", () => URL.revokeObjectURL(href));
}
