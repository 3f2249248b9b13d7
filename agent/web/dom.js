// Builds the page from elements. A string becomes a text node, so no name is ever read as markup.

/** @typedef {Node | string | false | null | undefined} Child */

const TOAST_MILLISECONDS = 5000;
let toastTimer = 0;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Record<string, string>} attributes A string is the class.
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function el(tag, attributes, ...children) {
  const element = document.createElement(tag);
  return fill(
    withAttributes(element, typeof attributes === "string" ? { class: attributes } : attributes),
    ...children,
  );
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Record<string, string>} attributes
 * @param {...Child} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes, ...children) {
  return fill(withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes), ...children);
}

/**
 * @template {Element} Kind
 * @param {Kind} element
 * @param {Record<string, string>} attributes
 * @returns {Kind}
 */
function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/**
 * Replaces an element's children. The keyboard's focus stays on the control that has the same name.
 * @template {Element} Kind
 * @param {Kind} parent
 * @param {...Child} children
 * @returns {Kind}
 */
export function fill(parent, ...children) {
  /** @type {(control: Element) => string | null} */
  const nameOf = (control) => control.getAttribute("aria-label") ?? control.getAttribute("href") ?? control.textContent;
  const active = document.activeElement;
  const focused = active && active !== parent && parent.contains(active) ? nameOf(active) : null;
  parent.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
  const same = focused && [...parent.querySelectorAll("a, button")].find((one) => nameOf(one) === focused);
  if (same instanceof HTMLElement) same.focus({ preventScroll: true });
  return parent;
}

/**
 * @param {string} text
 * @param {() => void} action
 * @param {{kind?: string, label?: string, disabled?: boolean}} [options]
 * @returns {HTMLButtonElement}
 */
export function button(text, action, { kind = "", label = text, disabled = false } = {}) {
  const element = el("button", { type: "button", class: `button ${kind}`, "aria-label": label }, text);
  element.disabled = disabled;
  element.addEventListener("click", action);
  return element;
}

/**
 * @param {[value: string, text: string][]} options
 * @param {string} chosen
 * @returns {HTMLSelectElement}
 */
export function select(options, chosen) {
  return el("select", {}, ...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
}

/** @typedef {"good" | "warn" | "bad" | "idle"} Tone */

/** @type {(tone: Tone, text: string) => HTMLElement} */
export const badge = (tone, text) => el("span", `badge ${tone}`, text);

/** @type {(tone: Tone, ...content: Child[]) => HTMLElement} */
export const notice = (tone, ...content) =>
  el("div", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : "note" }, ...content);

/** @type {(text: string) => HTMLElement} */
export const waiting = (text) => el("p", "waiting muted", text);

/** @type {(title: string, ...content: Child[]) => HTMLElement} */
export const card = (title, ...content) => el("section", "card stack", el("h2", {}, title), ...content);

/** @type {(title: string, text: string, ...more: Child[]) => HTMLElement} */
export const emptyState = (title, text, ...more) =>
  el("section", "card stack empty", el("h2", {}, title), el("p", "muted", text), ...more);

/** @type {(pairs: Record<string, Child>) => HTMLElement} */
export const facts = (pairs) =>
  el(
    "dl",
    {},
    ...Object.entries(pairs).flatMap(([term, value]) => (value ? [el("dt", {}, term), el("dd", {}, value)] : [])),
  );

/**
 * On a phone each cell shows its heading, in place of the table's head.
 * @param {string[]} headings
 * @param {Child[][]} rows
 * @returns {HTMLElement}
 */
export function table(headings, rows) {
  const head = el("tr", {}, ...headings.map((heading) => el("th", { scope: "col" }, heading)));
  const body = rows.map((cells) =>
    el("tr", {}, ...cells.map((cell, index) => el("td", { "data-heading": headings[index] ?? "" }, cell))),
  );
  return el("table", {}, el("thead", {}, head), el("tbody", {}, ...body));
}

/** @param {string} text */
export function toast(text) {
  const element = document.getElementById("toast");
  element?.replaceChildren(text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element?.replaceChildren(), TOAST_MILLISECONDS);
}

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
