// Makes elements. A string only ever becomes a text node, so no name or answer can become markup.

const SVG = "http://www.w3.org/2000/svg";
const EVENTS = ["onclick", "oninput", "onpointerdown"];

const tags = (create) =>
  new Proxy(
    {},
    {
      get:
        (_, name) =>
        (...parts) =>
          fill(create(name), parts),
    },
  );

/**
 * Each of these takes an optional object of attributes, then children. Lists are flattened, and null and false are left
 * out.
 */
export const {
  a, button, code, dd, dialog, div, dl, dt, footer, form, h1, h2, h3, header, img, input, label, li, main, nav, ol,
  option, p, pre, section, select, span, strong, table, tbody, td, textarea, th, thead, tr, ul,
} = tags((name) => document.createElement(name));

export const { svg, polyline } = tags((name) => document.createElementNS(SVG, name));

function fill(element, parts) {
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "key" || name.startsWith("on")) element[name] = value;
    else if (name === "style") for (const rule in value) element.style.setProperty(rule, value[rule]);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...nodes(parts));
  return element;
}

function nodes(children) {
  const shown = [children].flat(Infinity).filter((child) => child || child === 0);
  return shown.map((child) => (child instanceof Node ? child : new Text(child)));
}

/**
 * Makes an element's children equal to these, and keeps the nodes that it can, so that focus, selected text and a
 * click under way all outlast a refresh. Children are matched by `key` if they have one, and else in order.
 */
export function redraw(parent, ...children) {
  const kindOf = (node) => `${node.nodeName} ${node.key ?? ""}`;
  const spare = Map.groupBy(parent.childNodes, kindOf);
  const wanted = nodes(children).map((node) => {
    const old = spare.get(kindOf(node))?.shift();
    return old ? update(old, node) : node;
  });
  for (const node of [...spare.values()].flat()) {
    // Without this the keyboard's focus would start again from the top of the page.
    if (node.contains(document.activeElement)) parent.closest("[tabindex]")?.focus({ preventScroll: true });
    node.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style")
      old.style.cssText = value; // The content security policy forbids setting the attribute.
    else old.setAttribute(name, value);
  }
  for (const name of EVENTS) old[name] = fresh[name];
  redraw(old, [...fresh.childNodes]);
  return old;
}
