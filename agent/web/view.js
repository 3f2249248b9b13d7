// A part of the page that shows the newest answer to a request.

import { repeat } from "./api.js";
import { el, fill, messageOf, notice, waiting } from "./dom.js";

/** @import {Child} from "./dom.js" */

/**
 * It draws again only when the answer or the minute has changed, so a selection of text stays. After an
 * error it keeps the last answer.
 * @template Answer
 * @param {number} seconds
 * @param {AbortSignal} signal
 * @param {() => Promise<Answer>} load
 * @param {(answer: Answer) => Child[]} draw
 * @param {HTMLElement} [content] The element to draw into.
 * @returns {HTMLElement}
 */
export function liveView(seconds, signal, load, draw, content = el("div", "stack", waiting("Loading…"))) {
  const problem = el("div", { hidden: "" });
  let drawn = "";
  repeat(seconds, signal, async () => {
    try {
      const answer = await load();
      const version = JSON.stringify([answer, new Date().getMinutes()]);
      if (signal.aborted) return;
      if (version !== drawn) fill(content, ...draw(answer));
      [drawn, problem.hidden] = [version, true];
    } catch (error) {
      if (!drawn) fill(content);
      if (problem.textContent !== messageOf(error)) fill(problem, notice("bad", messageOf(error)));
      problem.hidden = false;
    }
  });
  return el("div", "stack", problem, content);
}
