// Makes form fields, and a form that sends one request and shows its refusal.

import { button, div, footer, form, input, label, option, redraw, select, span } from "./dom.js";
import { wallTime } from "./time.js";
import { notice } from "./widgets.js";

let hints = 0;

export function labelled(text, control, hint) {
  const id = `hint-${++hints}`;
  if (hint) control.setAttribute("aria-describedby", id);
  return div({ class: "field" }, label(span(text), control), hint && span({ class: "quiet small", id }, hint));
}

export const field = (text, attributes, hint) => labelled(text, input({ autocomplete: "off", ...attributes }), hint);
export const checkbox = (text, name, checked) =>
  label({ class: "check" }, input({ type: "checkbox", name, checked }), text);
export const pair = (...fields) => div({ class: "pair" }, fields);

/** Makes a select element. `options` holds values, or pairs of a value and its label. */
export const menu = ({ value, ...attributes }, options) => select(attributes, optionsOf(options, value));

/** Gives a menu other options, and keeps its choice if that is among them. */
export const offer = (menu, options, value = menu.value) => menu.replaceChildren(...optionsOf(options, value));

function optionsOf(options, value) {
  const pairs = options.map((one) => (Array.isArray(one) ? one : [one, one]));
  return pairs.map(([its, text]) => option({ value: its, selected: its === value }, text));
}

export const choice = (text, attributes, options, hint) => labelled(text, menu(attributes, options), hint);

/**
 * Makes an input for a time. It remembers the instant that it was given, since a local time names two instants when the
 * clocks go back.
 */
export function timeInput(name, at) {
  const element = input({ type: "datetime-local", name, max: "8999-12-31T00:00" });
  element.set = (instant) => ([at, element.value] = [instant, instant ? wallTime(instant) : ""]);
  element.read = () => {
    if (!element.value) return null;
    if (at && wallTime(at) === element.value) return at;
    const typed = new Date(element.value);
    if (wallTime(typed) !== element.value) throw new Error("The clocks skip that time. Choose another.");
    return typed;
  };
  element.set(at);
  return element;
}

/** Returns a form's values by their names. A blank field gives null. */
export function valuesOf(form) {
  const read = (control) => {
    if (control.type === "checkbox") return control.checked;
    if (control.read) return control.read();
    if (!control.value.trim()) return null;
    return control.type === "number" ? control.valueAsNumber : control.value.trim();
  };
  return Object.fromEntries([...form.elements].filter((control) => control.name).map((c) => [c.name, read(c)]));
}

/** Throws if a field is invalid. The browser checks only on submitting, which is too late for a preview. */
export function requireValid(form) {
  const control = form.querySelector(":invalid");
  if (control) throw new Error(`${labelOf(control)}: ${control.validationMessage}`);
}

const labelOf = (control) => control?.labels?.[0]?.querySelector("span")?.textContent;

/** Rewrites a refusal, which names fields as the API does, with the labels that they have in this form. */
export function withLabels(error, form) {
  const label = (name) => labelOf(form.elements.namedItem(name)) ?? name.replaceAll("_", " ");
  const lastOf = (path) => path.match(/[a-z_]+/g).at(-1);
  const capital = (text) => text[0].toUpperCase() + text.slice(1);
  error.message = error.message
    .replace(/^The body: (.*)/s, (_, problem) => capital(problem))
    .replace(/^([a-z_]+(?:\.\w+|\[\d+\])*): (?:Input )?/, (_, path) => `${capital(label(lastOf(path)))}: `)
    .replace(/`([a-z_]+)`/g, (_, name) => `“${label(name)}”`)
    .replace(/ \(the limit \w+, in [^)]+\)/, "");
  return error;
}

/** Returns only the values that were edited, so that a change made elsewhere in the meantime is not undone. */
export function changesOf(form) {
  const isEdited = (control) => control.value !== control.defaultValue || control.checked !== control.defaultChecked;
  return Object.fromEntries(Object.entries(valuesOf(form)).filter(([name]) => isEdited(form.elements[name])));
}

/** Makes a form that calls `submit` with its values and shows any refusal, which `explain` may draw in its own way. */
export function actionForm({ fields, action, submit, tone = "primary", beside, explain }) {
  const problem = div({ class: "problem" });
  const send = button({ type: "submit", class: tone }, action);

  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = true;
    redraw(problem);
    try {
      await submit(valuesOf(element), element);
    } catch (error) {
      withLabels(error, element);
      redraw(problem, explain ? explain(error) : notice("bad", error.message));
    } finally {
      element.ariaBusy = null;
    }
  }

  const element = form({ onsubmit, oninput: () => redraw(problem) }, fields, problem, footer(beside, send));
  return element;
}
