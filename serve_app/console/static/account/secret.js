// Shows a new key or feed address once. Slotbook keeps only its hash, so it cannot be shown again.

import { closer, open } from "../lib/dialog.js";
import { footer, p } from "../lib/dom.js";
import { copyable } from "../lib/widgets.js";

export function showOnce(title, secret, more) {
  const lost = "It was made, but the answer that held it was lost. Revoke it, and make another.";
  const shown = secret ? [p({ class: "quiet" }, "Copy it now. It is not shown again."), copyable(secret)] : p(lost);
  open(title, shown, more, footer(closer("Done")));
}
