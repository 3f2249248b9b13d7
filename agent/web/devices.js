// The page with a person's own devices.

import { call } from "./api.js";
import { addDevice, editByHand, removeDevice, renameDevice, replaceDevice } from "./device-dialogs.js";
import { button, el, emptyState, facts, messageOf, notice, toast } from "./dom.js";
import { count, destinations, duration, nameOf, relative, stateBadge } from "./format.js";
import { liveView } from "./view.js";

/** @import {Details, Device, Me} from "./api.js" */
/** @import {Child} from "./dom.js" */

const DETAILS_MILLISECONDS = 15_000;

/**
 * @param {AbortSignal} signal
 * @returns {HTMLElement}
 */
export function devicesPage(signal) {
  /** @type {Map<string, {version: string, details: Details | null}>} */
  const known = new Map();

  /** @type {(device: Device) => Promise<Details | null>} */
  const detailsOf = async (device) => {
    const version = JSON.stringify([
      device.state,
      device.labels,
      device.configChanged,
      Math.floor(Date.now() / DETAILS_MILLISECONDS),
    ]);
    if (known.get(device.id)?.version !== version) {
      known.set(device.id, { version, details: await call(`/api/devices/${device.id}`).catch(() => null) });
    }
    return known.get(device.id)?.details ?? null;
  };
  const load = async () => {
    /** @type {Me} */
    const me = await call("/api/me");
    return { me, details: await Promise.all(me.devices.map(detailsOf)) };
  };
  return liveView(3, signal, load, ({ me, details }) => draw(me, details));
}

/**
 * @param {Me} me
 * @param {(Details | null)[]} details
 * @returns {Child[]}
 */
function draw(me, details) {
  /** @type {(network: string) => number} */
  const used = (network) => me.devices.filter((device) => device.network === network).length;
  const withRoom = me.networks.filter(({ id, devices }) => used(id) < devices);
  const add = button("Add a device", () => addDevice(withRoom), { kind: "primary", disabled: withRoom.length === 0 });
  const allowances = me.networks.map(({ id, devices, ttlSeconds }) =>
    el(
      "p",
      "muted",
      `${used(id)} of ${count(devices, "device")} on ${nameOf(id)}. Each sign-in renews them for ${duration(ttlSeconds)}.`,
    ),
  );
  const [hasAccess, hasDevices] = [me.networks.length > 0, me.devices.length > 0];
  return [
    el(
      "div",
      "row spread",
      el("div", "stack tight", el("h1", {}, "Your devices"), ...allowances),
      hasAccess && hasDevices && add,
    ),
    me.isBlocked &&
      notice("bad", "An administrator has revoked your access. Your devices no longer work, and you cannot add one."),
    !hasAccess &&
      !me.isBlocked &&
      emptyState(
        "You have no access",
        "None of your groups may use a network. Ask an administrator to add you to one, and then sign in again.",
      ),
    hasAccess &&
      !hasDevices &&
      emptyState(
        "No devices yet",
        "Add your laptop or phone, and connect it with the WireGuard app. It takes a minute.",
        add,
      ),
    hasDevices &&
      el("div", "columns", ...me.devices.map((device, index) => deviceCard(me, device, details[index] ?? null))),
  ];
}

/**
 * @param {Me} me
 * @param {Device} device
 * @param {Details | null} details
 * @returns {HTMLElement}
 */
function deviceCard(me, device, details) {
  const { name, state, expiresAt } = device;
  const [isRevoked, hasEnded] = [state === "revoked", state === "revoked" || state === "expired"];
  const mayUse = me.networks.some(({ id }) => id === device.network);
  const seen = device.lastSeen ?? details?.lastSeen;
  /** @type {(text: string, action: (device: Device) => void, kind?: string) => HTMLElement} */
  const act = (text, action, kind = "") => button(text, () => action(device), { kind, label: `${text} ${name}` });
  const byHand = () => editByHand(device).catch((error) => toast(messageOf(error)));
  const update = el(
    "div",
    "stack tight",
    el("p", {}, "Your access or the network has changed, and this device needs a new config for that."),
    el("div", "row", act("Get the new config", replaceDevice, "primary"), act("Edit by hand", byHand)),
  );
  return el(
    "section",
    "card device",
    el("div", "row spread", el("h2", {}, name), stateBadge(state, me.isLive)),
    isRevoked &&
      el("p", "muted", "An administrator has revoked this device. It counts towards your limit until they remove it."),
    state === "expired" &&
      mayUse &&
      notice("warn", el("a", { href: "/auth/login" }, "Sign in again"), " to renew it. Its config stays the same."),
    state === "error" &&
      notice("warn", "No gateway can serve this device. Replace its config, or ask an administrator."),
    device.configChanged && !hasEnded && mayUse && notice("warn", update),
    facts({
      Address: device.addresses.join(", "),
      Network: me.networks.length !== 1 && nameOf(device.network),
      "Last seen": state === "connected" ? "now" : seen ? relative(seen) : me.isLive && "never",
      [state === "expired" ? "Expired" : "Expires"]: !isRevoked && expiresAt && relative(expiresAt),
      "May reach": !hasEnded && me.isLive && destinations(details?.reach),
    }),
    !isRevoked &&
      !me.isBlocked &&
      el(
        "div",
        "row actions",
        act("Rename", renameDevice),
        mayUse && act("Replace", replaceDevice),
        act("Remove", removeDevice, "danger"),
      ),
  );
}
