// The chart of live traffic. The portal keeps no samples, so it shows the time since it was opened.

import { call, repeat } from "./api.js";
import { card, el, fill, svg, waiting } from "./dom.js";
import { rate } from "./format.js";

/** @import {Traffic} from "./api.js" */
/** @typedef {{start: number, at: number, received: number, sent: number}} Sample Rates, in bits a second. */

const SPAN_SECONDS = 120;

/**
 * @param {AbortSignal} signal
 * @param {string} [device] Without it, the traffic of all devices.
 * @returns {HTMLElement}
 */
export function trafficCard(signal, device) {
  const figure = el("figure", "stack tight", waiting("Measuring…"));
  /** @type {Traffic | null} */
  let last = null;
  /** @type {Sample[]} */
  let samples = [];
  repeat(2, signal, async () => {
    /** @type {Traffic | null} */
    const now = await call(`/api/admin/traffic${device ? `?${new URLSearchParams({ device })}` : ""}`).catch(
      () => null,
    );
    if (!now?.gateways.length) {
      fill(figure, el("p", "muted", "No gateway gives live data just now."));
      return;
    }
    // Two replicas may give readings out of order, or too close together for a rate.
    if (last && Date.parse(now.readAt) < Date.parse(last.readAt) + 1000) return;
    const sample = last && String(last.gateways) === String(now.gateways) && between(last, now);
    last = now;
    if (!sample) return;
    samples = [...samples.filter(({ start }) => start >= sample.at - SPAN_SECONDS), sample];
    fill(figure, ...draw(samples, sample));
  });
  return card("Live traffic", figure);
}

/**
 * A counter falls when a peer goes, which is no traffic.
 * @param {Traffic} before
 * @param {Traffic} after
 * @returns {Sample}
 */
function between(before, after) {
  const [start, at] = [Date.parse(before.readAt) / 1000, Date.parse(after.readAt) / 1000];
  /** @type {(way: "received" | "sent") => number} */
  const bits = (way) => (8 * Math.max(after.bytes[way] - before.bytes[way], 0)) / (at - start);
  return { start, at, received: bits("received"), sent: bits("sent") };
}

/**
 * @param {Sample[]} samples
 * @param {Sample} newest
 * @returns {Element[]}
 */
function draw(samples, newest) {
  const peak = Math.max(1000, ...samples.flatMap(({ received, sent }) => [received, sent]));
  const decade = 10 ** Math.floor(Math.log10(peak));
  const top = decade * ([2, 5].find((factor) => factor * decade > peak) ?? 10);
  // A rate holds for the time before its sample, so even the first one draws a line.
  const points = [{ ...newest, ...samples[0], at: samples[0]?.start ?? newest.start }, ...samples];
  /** @type {(way: "received" | "sent") => SVGElement} */
  const line = (way) =>
    svg("polyline", {
      class: way,
      points: points.map((one) => `${one.at - newest.at},${99 - (98 * one[way]) / top}`).join(" "),
    });
  const attributes = {
    class: "chart",
    viewBox: `${-SPAN_SECONDS} 0 ${SPAN_SECONDS} 100`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  const legend = el(
    "div",
    "row",
    el("span", "key sent", `Download ${rate(newest.sent)}`),
    el("span", "key received", `Upload ${rate(newest.received)}`),
  );
  return [
    el("figcaption", "row end small", legend),
    el("span", "muted small", rate(top)),
    svg("svg", attributes, line("sent"), line("received")),
    el("div", "row spread muted small", el("span", {}, "2 minutes ago"), el("span", {}, "now")),
  ];
}
