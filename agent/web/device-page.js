// The administrators' page of one device: its traffic, what doctor says of it, and its history.

import { removeRevoked, revokeDevice, revokePerson } from "./admin-dialogs.js";
import { call } from "./api.js";
import { trafficCard } from "./chart.js";
import { badge, button, card, el, facts, notice, table } from "./dom.js";
import { destinations, exact, relative, stateBadge } from "./format.js";
import { liveView } from "./view.js";

/** @import {Finding, HistoryRecord, Inspection} from "./api.js" */
/** @import {Child} from "./dom.js" */

const ORIGINS = { portal: "its owner, in the portal", command: "wgnode peer add", manifest: "a manifest" };

/**
 * @param {AbortSignal} signal
 * @param {string} id
 * @returns {HTMLElement}
 */
export function devicePage(signal, id) {
  const traffic = trafficCard(signal, id);
  const load = () => call(`/api/admin/devices/${id}`);
  return liveView(10, signal, load, (inspection) => draw(inspection, traffic));
}

/**
 * @param {Inspection} inspection
 * @param {HTMLElement} traffic
 * @returns {Child[]}
 */
function draw({ device, message, canChange, reach, doctorError, findings, history, unanswered }, traffic) {
  const { name, owner, state, expiresAt, lastSeen, createdAt } = device;
  const [isRevoked, kind] = [state === "revoked", "danger"];
  const actions = el(
    "div",
    "row",
    canChange &&
      (isRevoked
        ? button("Remove", () => removeRevoked(device), { kind })
        : button("Revoke the device", () => revokeDevice(device), { kind })),
    owner && button("Revoke its owner", () => revokePerson(owner), { kind }),
  );
  const details = facts({
    Owner: owner && el("a", { href: `#/admin/devices?${new URLSearchParams({ text: owner })}` }, owner),
    Peer: device.id,
    Network: device.network,
    Address: device.addresses.join(", "),
    Labels: Object.entries(device.labels)
      .map((pair) => pair.join("="))
      .join(", "),
    Added: el("span", {}, createdAt && relative(createdAt), ` by ${ORIGINS[device.origin]}`),
    "Last seen": lastSeen && el("span", {}, relative(lastSeen), device.endpoint && ` from ${device.endpoint}`),
    Expires: !isRevoked && (expiresAt ? relative(expiresAt) : "never"),
    "May reach": destinations(reach),
  });
  return [
    el("div", "row spread", el("div", "row", el("h1", {}, name), stateBadge(state)), actions),
    !canChange && notice("idle", "The portal does not manage this device. To change it, edit its manifest."),
    (state === "error" || state === "waiting") && message && notice("warn", message),
    el("div", "columns", card("Details", details), traffic),
    card(
      "Doctor",
      doctorError ? el("p", "muted", `No gateway has examined it: ${doctorError}`) : findingsTable(findings),
    ),
    card(
      "History",
      unanswered.length > 0 && notice("warn", `The records of ${unanswered.join(", ")} are missing.`),
      history.length > 0
        ? table(["Time", "Event", "Details", "By"], history.toReversed().map(historyRow))
        : el("p", "muted", "There are no records."),
    ),
  ];
}

/**
 * Of the gateway's own checks, only those that fail bear on the device.
 * @param {Finding[]} findings
 * @returns {HTMLElement}
 */
function findingsTable(findings) {
  const shown = findings.filter(({ level, subject }) => level !== "ok" || subject.startsWith("WireguardPeer"));
  const rows = shown.map(({ level, check, cause, fix }) => [
    check,
    level === "ok" ? badge("good", "OK") : level === "warning" ? badge("warn", "Warning") : badge("bad", "Broken"),
    el("div", {}, cause, fix && el("p", "muted small", `Fix: ${fix}`)),
  ]);
  return table(["Check", "Result", "Finding"], rows);
}

/** @type {(record: HistoryRecord) => Child[]} */
const historyRow = ({ time, event, reason, endpoint, actor }) => [
  el("time", { datetime: time }, exact(time)),
  event.replace("-", " "),
  reason ?? (endpoint && `from ${endpoint}`),
  actor,
];
