// Dialogs, one at a time. The browser keeps the focus inside, closes them on Escape, and gives the focus back.

import { dialog, div, h2, p } from "./dom.js";
import { actionForm } from "./forms.js";
import { refreshAll } from "./live.js";
import { action } from "./widgets.js";

const TOAST_MS = 8000;

export const close = () => document.querySelector("dialog[open]")?.close();
export const closer = (text = "Close") => action(text, close);

export function open(title, ...content) {
  close();
  const element = dialog({ "aria-label": title, onclose: () => element.remove() }, h2(title), content);
  document.body.append(element);
  element.showModal();
  return element;
}

/** Asks for a change, and has the page show it. `done` is given what `submit` returned. */
export function ask(title, { about, submit, done, ...form }) {
  async function change(...values) {
    const result = await submit(...values);
    element.close();
    refreshAll();
    done?.(result);
  }
  const asking = actionForm({ ...form, submit: change, beside: closer() });
  const element = open(title, about && p({ class: "quiet" }, about), asking);
  return asking;
}

export function toast(...text) {
  const element = div({ class: "toast" }, text);
  document.getElementById("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** For a button that must fetch something before it can open its dialog. */
export const orToast = (opening) => opening.catch((error) => toast(error.message));
