// Words for states, times and rates.

import { badge, el } from "./dom.js";

/** @import {State} from "./api.js" */
/** @import {Tone} from "./dom.js" */

/** @type {Record<State, [Tone, string]>} */
export const STATES = {
  connected: ["good", "Connected"],
  ready: ["idle", "Not connected"],
  waiting: ["warn", "Waiting for a gateway"],
  error: ["bad", "Not working"],
  expired: ["warn", "Expired"],
  revoked: ["bad", "Revoked"],
};

/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
];
const MOST_DESTINATIONS = 12;

/** @type {(state: State, isLive?: boolean) => HTMLElement} */
export const stateBadge = (state, isLive = true) =>
  state === "ready" && !isLive ? badge("idle", "Ready") : badge(...STATES[state]);

/** @type {(id: string) => string} */
export const nameOf = (id) => id.slice(id.indexOf("/") + 1);

/** @type {(number: number, noun: string) => string} */
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/**
 * @param {number} seconds
 * @returns {string}
 */
export function duration(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? ["second", 1];
  return count(Math.round(seconds / size), unit);
}

/**
 * @param {string} time
 * @returns {HTMLElement} "in 3 days" or "5 minutes ago", with the exact time as its title.
 */
export function relative(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  const text = unit && size ? new Intl.RelativeTimeFormat("en").format(Math.round(seconds / size), unit) : "just now";
  return el("time", { datetime: time, title: exact(time) }, text);
}

/** @type {(time: string) => string} */
export const exact = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

/**
 * @param {number} bits In a second.
 * @returns {string}
 */
export function rate(bits) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bits, 1)) / 3), 3);
  return `${Number((bits / 1000 ** power).toPrecision(3))} ${["b", "kb", "Mb", "Gb"][power]}/s`;
}

/**
 * @param {string[] | null | undefined} reach What a gateway says that a device may reach.
 * @returns {HTMLElement | string}
 */
export function destinations(reach) {
  if (!reach?.length) return reach ? "Nothing" : "Not known just now";
  const lines = reach
    .slice(0, MOST_DESTINATIONS)
    .map((line) => line.replace("0.0.0.0/0", "any IPv4 address").replace(/ ::\/0/, " any IPv6 address"));
  if (reach.length > lines.length) lines.push(`and ${reach.length - lines.length} more`);
  return el("ul", "plain", ...lines.map((line) => el("li", {}, line)));
}
