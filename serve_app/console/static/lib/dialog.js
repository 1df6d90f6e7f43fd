// Opens dialogs, one at a time, and toasts. The browser keeps the focus inside a dialog, closes it on Escape, and gives
// the focus back.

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

/** Opens a form that makes a change, and then refreshes the page. `done` is given what `submit` returned. */
export function formDialog(title, { about, submit, done, ...form }) {
  async function change(...values) {
    const result = await submit(...values);
    element.close();
    refreshAll();
    done?.(result);
  }
  const formElement = actionForm({ ...form, submit: change, beside: closer() });
  const element = open(title, about && p({ class: "quiet" }, about), formElement);
  return formElement;
}

export function toast(...text) {
  const element = div({ class: "toast" }, text);
  document.getElementById("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** Shows a failure as a toast. It is for a button that must fetch something before it can open its dialog. */
export const orToast = (opening) => opening.catch((error) => toast(error.message));
