// This dialog shows what its change would do, and has the server make the change only as it was shown.

import { formDialog } from "./dialog.js";
import { div } from "./dom.js";
import { requireValid, valuesOf, withLabels } from "./forms.js";
import { refreshAll } from "./live.js";
import { action, notice } from "./widgets.js";

const PREVIEW_AFTER_MS = 200;
const CHANGED = "This has changed since it was shown, so nothing was done. Read it again before you confirm.";

/**
 * Opens the dialog. `preview` asks the API about the form's values, and `show` draws its answer. `submit` is given the
 * values, and a query with that answer's confirmation code. `adjust` may fit the fields to each other after an edit.
 *
 * The preview never changes by itself, since somebody could then confirm what they had not read.
 */
export function confirmDialog(title, { fields, preview, show, submit, adjust, explain = refusal, ...rest }) {
  const area = div({ class: "preview", "aria-live": "polite" }, notice("", "Working it out…"));
  const form = formDialog(title, { ...rest, fields: [fields, area], submit: confirm, explain: explainOrAskAgain });
  const button = form.querySelector("[type=submit]");
  let turn = 0;
  let timer, confirmation;

  function confirm(values) {
    return submit(values, new URLSearchParams({ confirmation }));
  }

  function explainOrAskAgain(error) {
    if (error.code !== "confirmation_outdated") return explain(error);
    changed();
    refreshAll();
    return notice("bad", CHANGED);
  }

  async function loadPreview(myTurn) {
    let shown;
    try {
      requireValid(form);
      const fresh = await preview(valuesOf(form));
      shown = div({ class: "stack" }, show(fresh));
      if (myTurn === turn) [confirmation, button.disabled] = [fresh.confirmation, false];
    } catch (error) {
      shown = explain(withLabels(error, form));
      if (error.isTransient) shown.append(div(action("Ask again", changed)));
    }
    if (myTurn !== turn) return;
    area.replaceChildren(shown);
    area.ariaBusy = null;
    if (!form.parentNode.contains(document.activeElement)) button.focus();
  }

  function changed() {
    adjust?.(form);
    button.disabled = area.ariaBusy = true;
    clearTimeout(timer);
    timer = setTimeout(loadPreview, turn && PREVIEW_AFTER_MS, ++turn);
  }

  form.addEventListener("input", changed);
  changed();
  return form;
}

const refusal = (error) => notice("bad", error.message);
