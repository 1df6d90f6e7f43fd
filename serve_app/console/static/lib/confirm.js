// A dialog that shows what its change would do, and has the server make the change only as it was shown.

import { ask } from "./dialog.js";
import { div } from "./dom.js";
import { inWords, requireValid, valuesOf } from "./forms.js";
import { refreshAll } from "./live.js";
import { action, notice } from "./widgets.js";

const PREVIEW_AFTER_MS = 200;
const CHANGED = "This has changed since it was shown, so nothing was done. Read it again before you confirm.";

/**
 * `preview` asks the API about the form's values, and `show` draws its answer. `submit` is given the values, and the
 * query that holds the change to that answer. `adjust` may fit the form's fields to one another after each edit.
 *
 * The preview never changes by itself, since somebody could then confirm what they had not read.
 */
export function askToConfirm(title, { fields, preview, show, submit, adjust, explain = refusal, ...rest }) {
  const area = div({ class: "preview", "aria-live": "polite" }, notice("", "Working it out…"));
  const form = ask(title, { ...rest, fields: [fields, area], submit: confirm, explain: explainOrAskAgain });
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

  async function look(mine) {
    let shown;
    try {
      requireValid(form);
      const fresh = await preview(valuesOf(form));
      shown = div({ class: "stack" }, show(fresh));
      if (mine === turn) [confirmation, button.disabled] = [fresh.confirmation, false];
    } catch (error) {
      shown = explain(inWords(error, form));
      if (error.mayPass) shown.append(div(action("Ask again", changed)));
    }
    if (mine !== turn) return;
    area.replaceChildren(shown);
    area.ariaBusy = null;
    if (!form.parentNode.contains(document.activeElement)) button.focus();
  }

  function changed() {
    adjust?.(form);
    button.disabled = area.ariaBusy = true;
    clearTimeout(timer);
    timer = setTimeout(look, turn && PREVIEW_AFTER_MS, ++turn);
  }

  form.addEventListener("input", changed);
  changed();
  return form;
}

const refusal = (error) => notice("bad", error.message);
