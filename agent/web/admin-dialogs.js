// What administrators do to devices and people.

import { call } from "./api.js";
import { ask, openDialog } from "./dialog.js";
import { button, el, notice, toast } from "./dom.js";
import { count } from "./format.js";

/** @import {Device, Revocation} from "./api.js" */

/** @param {Device} device */
export function revokeDevice(device) {
  ask({
    title: `Revoke ${device.name}?`,
    content: [el("p", {}, "Its connections end at once. It is never renewed, and its owner cannot remove it.")],
    action: "Revoke",
    progress: "Waiting for the gateways…",
    isDangerous: true,
    run: async () => report(await call(`/api/admin/devices/${device.id}/revoke`, {})),
  });
}

/** @param {string} [owner] Without it, the dialog asks whom. */
export function revokePerson(owner) {
  const email = el("input", { type: "email", name: "owner", required: "", autocomplete: "off" });
  ask({
    title: `Revoke ${owner ?? "a person"}?`,
    content: [
      el("p", {}, "All their devices stop working, and they cannot add one until an administrator lifts the block."),
      !owner && el("label", {}, "Email address", email),
    ],
    action: "Revoke and block",
    progress: "Waiting for the gateways…",
    isDangerous: true,
    run: async () => report(await call("/api/admin/people/revoke", { owner: owner ?? email.value })),
  });
}

/** @param {string} owner */
export function liftBlock(owner) {
  ask({
    title: `Lift the block of ${owner}?`,
    content: [
      el(
        "p",
        {},
        "They can add devices again. Those that were revoked stay so, and count towards the limit until you remove them.",
      ),
    ],
    action: "Lift the block",
    progress: "Lifting…",
    run: () => call("/api/admin/people/unblock", { owner }),
  });
}

/** @param {Device} device */
export function removeRevoked(device) {
  ask({
    title: `Remove ${device.name}?`,
    content: [
      el(
        "p",
        {},
        "Its address becomes free, and its owner has room for another device. Its history stays on the gateways.",
      ),
    ],
    action: "Remove",
    progress: "Removing…",
    isDangerous: true,
    async run() {
      await call(`/api/admin/devices/${device.id}/remove`, {});
      location.hash = "#/admin/devices";
      toast(`${device.name} is removed.`);
    },
  });
}

/**
 * Access that may remain gets a dialog, which cannot be overlooked.
 * @param {Revocation} revocation
 */
function report({ revoked, left, unconfirmed }) {
  if (left.length === 0 && !unconfirmed) {
    toast(`${count(revoked.length, "device")} revoked. The gateways have applied it.`);
    return;
  }
  const dialog = openDialog(
    "Some access may remain",
    unconfirmed && notice("bad", `The revocation is stored, but not known to be in force: ${unconfirmed}`),
    left.length > 0 &&
      notice(
        "bad",
        `The portal does not manage these peers, so they still work. Change their manifests: ${left.join(", ")}`,
      ),
    el(
      "div",
      "row end",
      button("Close", () => dialog.close()),
    ),
  );
}
