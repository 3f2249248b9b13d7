// What people do with their own devices.

import { call } from "./api.js";
import { ask } from "./dialog.js";
import { el, select, toast } from "./dom.js";
import { nameOf } from "./format.js";
import { makeKeys, withKeptKey, withKey } from "./keys.js";
import { showSetup, systemChoice, usualName } from "./setup.js";

/** @import {Allowance, Delivery, Device} from "./api.js" */

/** @type {(value: string) => HTMLInputElement} */
const nameInput = (value) => el("input", { value, name: "name", required: "", maxlength: "40", autocomplete: "off" });

/** @param {Allowance[]} networks Those in which the person has room for a device. */
export function addDevice(networks) {
  const system = systemChoice();
  const name = nameInput(usualName(system.value));
  // A new default shows only while the person has typed no name of their own.
  system.addEventListener("change", () => name.setAttribute("value", usualName(system.value)));
  const network = select(
    networks.map(({ id }) => [id, nameOf(id)]),
    "",
  );
  ask({
    title: "Add a device",
    content: [
      el("label", {}, "System", system),
      el("label", {}, "Name", name),
      networks.length > 1 && el("label", {}, "Network", network),
    ],
    action: "Add",
    progress: "Making a key, and telling the gateways…",
    async run() {
      const [keys, device] = [await makeKeys(), { name: name.value.trim(), network: network.value }];
      /** @type {Delivery} */
      const { id, config } = await call("/api/devices", { ...device, publicKey: keys.publicKey });
      showSetup({ id, ...device }, withKey(config, keys), system.value);
    },
  });
}

/** @param {Device} device */
export function renameDevice(device) {
  const name = nameInput(device.name);
  ask({
    title: `Rename ${device.name}`,
    content: [el("label", {}, "Name", name)],
    action: "Save",
    progress: "Saving…",
    run: () => call(`/api/devices/${device.id}/rename`, { name: name.value }),
  });
  name.select();
}

/** @param {Device} device */
export function replaceDevice(device) {
  ask({
    title: `Replace the config of ${device.name}?`,
    content: [
      el("p", {}, "You get a new config with a new key, and the old one stops working. The device keeps its address."),
    ],
    action: "Make a new config",
    progress: "Making a key…",
    async run() {
      const keys = await makeKeys();
      /** @type {Delivery} */
      const { config } = await call(`/api/devices/${device.id}/replace`, { publicKey: keys.publicKey });
      showSetup(device, withKey(config, keys));
    },
  });
}

/**
 * For someone who would rather edit their config than get a new key.
 * @param {Device} device
 */
export async function editByHand(device) {
  /** @type {Delivery} */
  const { config, checksum } = await call(`/api/devices/${device.id}/config`);
  ask({
    title: `Update ${device.name} by hand`,
    content: [
      el("p", {}, "Edit the tunnel in WireGuard, so that it has these settings."),
      el("pre", {}, withKeptKey(config)),
    ],
    action: "I have updated it",
    progress: "Saving…",
    run: () => call(`/api/devices/${device.id}/delivered`, { checksum }),
  });
}

/** @param {Device} device */
export function removeDevice(device) {
  ask({
    title: `Remove ${device.name}?`,
    content: [el("p", {}, "Its config stops working at once. You can add the device again later.")],
    action: "Remove",
    progress: "Removing…",
    isDangerous: true,
    async run() {
      await call(`/api/devices/${device.id}/remove`, {});
      toast(`${device.name} is removed.`);
    },
  });
}
