// The administrators' page with traffic, networks, gateways and blocked people.

import { liftBlock, revokePerson } from "./admin-dialogs.js";
import { call } from "./api.js";
import { trafficCard } from "./chart.js";
import { badge, button, card, el, table } from "./dom.js";
import { liveView } from "./view.js";

/** @import {Gateway, Network, Overview} from "./api.js" */
/** @import {Child} from "./dom.js" */

/**
 * @param {AbortSignal} signal
 * @returns {HTMLElement}
 */
export function overviewPage(signal) {
  return el(
    "div",
    "stack",
    el("h1", {}, "Overview"),
    trafficCard(signal),
    liveView(5, signal, () => call("/api/admin/overview"), draw),
  );
}

/**
 * @param {Overview} overview
 * @returns {Child[]}
 */
function draw({ isLive, networks, gateways, blocks }) {
  const blocked = blocks.map(({ owner, by }) => [
    owner,
    by,
    button("Lift the block", () => liftBlock(owner), { label: `Lift the block of ${owner}` }),
  ]);
  return [
    card(
      "Networks",
      listOr(
        "There is no Wireguard in the cluster yet.",
        ["Network", "Status", "Addresses", "Gateway", "Devices"],
        networks.map((one) => networkRow(one, isLive)),
      ),
    ),
    card(
      "Gateways",
      listOr(
        "No node is a gateway yet.",
        ["Node", "Status", "Addresses", "Active for", "Release"],
        gateways.map(gatewayRow),
      ),
    ),
    card(
      "Blocked people",
      listOr("Nobody is blocked.", ["Person", "Blocked by", "Action"], blocked),
      el(
        "div",
        "row",
        button("Revoke a person", () => revokePerson(), { kind: "danger" }),
      ),
    ),
  ];
}

/** @type {(none: string, headings: string[], rows: Child[][]) => HTMLElement} */
const listOr = (none, headings, rows) => (rows.length > 0 ? table(headings, rows) : el("p", "muted", none));

/** @type {(status: HTMLElement, detail: string | null) => HTMLElement} */
const explained = (status, detail) => el("div", {}, status, detail && el("p", "muted small", detail));

/**
 * @param {Network} network
 * @param {boolean} isLive
 * @returns {Child[]}
 */
function networkRow({ id, status, message, gateway, pools, devices, connected }, isLive) {
  const trouble = status === "error" ? badge("bad", "Error") : badge("warn", "Pending");
  return [
    el("a", { href: `#/admin/devices?${new URLSearchParams({ network: id })}` }, id),
    status === "ready" ? badge("good", "Ready") : explained(trouble, message),
    pools.join(", "),
    gateway,
    `${devices.toLocaleString("en")}${isLive ? `, ${connected.toLocaleString("en")} connected` : ""}`,
  ];
}

/**
 * @param {Gateway} gateway
 * @returns {Child[]}
 */
function gatewayRow({ node, isAlive, addresses, activeFor, release, error }) {
  const status = isAlive ? explained(badge("good", "Up"), error && `No live data: ${error}`) : badge("bad", "Silent");
  return [node, status, addresses.join(", "), activeFor.join(", ") || "standby", release];
}
