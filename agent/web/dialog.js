// Modal dialogs. The browser keeps the keyboard's focus inside, and Escape closes them.

import { button, el, fill, messageOf, notice, waiting } from "./dom.js";

/** @import {Child} from "./dom.js" */

/**
 * @param {string} title
 * @param {...Child} content
 * @returns {HTMLDialogElement} It leaves the page when it is closed, and a key in it does too.
 */
export function openDialog(title, ...content) {
  const dialog = el("dialog", { "aria-label": title }, el("div", "stack", el("h2", {}, title), ...content));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * A dialog with one action. It stays open, with the error, if that fails.
 * @param {object} options
 * @param {string} options.title
 * @param {Child[]} options.content
 * @param {string} options.action The button's text.
 * @param {string} options.progress What to say while the action runs.
 * @param {boolean} [options.isDangerous]
 * @param {() => Promise<void>} options.run
 */
export function ask({ title, content, action, progress, isDangerous, run }) {
  const state = el("div", { role: "status", hidden: "" });
  const submit = el("button", `button primary ${isDangerous ? "danger" : ""}`, action);
  const cancel = button("Cancel", () => dialog.close());
  const form = el("form", "stack", ...content, state, el("div", "row end", cancel, submit));
  const dialog = openDialog(title, form);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    submit.disabled = cancel.disabled = true;
    fill(state, waiting(progress)).hidden = false;
    try {
      await run();
      dialog.close();
    } catch (error) {
      fill(state, notice("bad", messageOf(error)));
      submit.disabled = cancel.disabled = false;
      submit.focus();
    }
  });
}
