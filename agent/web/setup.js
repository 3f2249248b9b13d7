// Shows a new config: its QR code, its file, the steps for a system, and its first connection.

import { call, repeat } from "./api.js";
import { openDialog } from "./dialog.js";
import { button, el, fill, notice, select, waiting } from "./dom.js";
import { nameOf } from "./format.js";
import { qrCode } from "./qr.js";

/** @import {Me} from "./api.js" */
/** @import {Child} from "./dom.js" */

/** A tunnel is named after its file, and Linux allows 15 characters. */
const LONGEST_TUNNEL_NAME = 15;

/** @type {(text: string) => HTMLElement} */
const installLink = (text) =>
  el("a", { href: "https://www.wireguard.com/install/", target: "_blank", rel: "noreferrer" }, text);

/** @type {(store: string) => Child[][]} */
const phoneSteps = (store) => [
  ["Install ", installLink("WireGuard"), ` from ${store}.`],
  [
    "In the app, tap + and scan the code. If this page is on the phone itself, download the config and import that file.",
  ],
  ["Turn the tunnel on."],
];

/** @type {(source: string, file: string) => Child[][]} */
const desktopSteps = (source, file) => [
  ["Install ", installLink("WireGuard"), ` from ${source}.`],
  ["Download the config. In WireGuard, choose “Import tunnel(s) from file” and open ", el("code", {}, file), "."],
  ["Click Activate, and delete the downloaded file."],
];

/** @type {Record<string, {agent: RegExp, device: string, steps: (tunnel: string) => Child[][]}>} */
const SYSTEMS = {
  iOS: { agent: /iPhone|iPad/, device: "iPhone", steps: () => phoneSteps("the App Store") },
  Android: { agent: /Android/, device: "Android phone", steps: () => phoneSteps("Google Play") },
  macOS: { agent: /Macintosh/, device: "Mac", steps: (tunnel) => desktopSteps("the App Store", `${tunnel}.conf`) },
  Windows: { agent: /Windows/, device: "Windows PC", steps: (tunnel) => desktopSteps("its website", `${tunnel}.conf`) },
  Linux: {
    agent: /./,
    device: "Linux computer",
    steps: (tunnel) => [
      ["Install the package ", installLink("wireguard-tools"), "."],
      [
        "Download the config, and in its folder run:",
        el("pre", {}, `sudo install -m 600 ${tunnel}.conf /etc/wireguard`),
        el("pre", {}, `sudo wg-quick up ${tunnel}`),
      ],
      ["Delete the downloaded file."],
    ],
  },
};

/**
 * @param {string} [chosen] By default the system that this browser runs on.
 * @returns {HTMLSelectElement}
 */
export function systemChoice(chosen) {
  const names = Object.keys(SYSTEMS);
  const own = names.find((name) => SYSTEMS[name]?.agent.test(navigator.userAgent));
  return select(
    names.map((name) => [name, name]),
    chosen ?? own ?? "",
  );
}

/** @type {(system: string) => string} */
export const usualName = (system) => SYSTEMS[system]?.device ?? "";

/**
 * @param {{id: string, name: string, network: string}} device
 * @param {string} config With the private key.
 * @param {string} [system]
 */
export function showSetup(device, config, system) {
  const tunnel = nameOf(device.network).slice(0, LONGEST_TUNNEL_NAME);
  // Android would add .txt to the name of a text file, and WireGuard would then refuse it.
  const file = URL.createObjectURL(new Blob([config], { type: "application/octet-stream" }));
  const [choice, steps] = [systemChoice(system), el("ol", "steps")];
  const showSteps = () =>
    fill(steps, ...(SYSTEMS[choice.value]?.steps(tunnel) ?? []).map((step) => el("li", {}, ...step)));
  choice.addEventListener("change", showSteps);
  showSteps();

  const download = el(
    "a",
    { class: "button primary", href: file, download: `${tunnel}.conf`, autofocus: "" },
    "Download the config",
  );
  const code = qrCode(config) ?? notice("idle", "This config is too long for a QR code. Use the file.");
  const state = el("div", { role: "status" }, notice("idle", waiting("Waiting for the device to connect…")));
  const dialog = openDialog(
    `Set up ${device.name}`,
    el(
      "div",
      "setup",
      el("div", "stack", el("label", {}, "Steps for", choice), steps, el("div", "row", download)),
      el("div", {}, code),
    ),
    state,
    el(
      "p",
      "muted small",
      "The key was made in this browser and is stored nowhere else. If you lose the config, replace it.",
    ),
    el(
      "div",
      "row end",
      button("Done", () => dialog.close()),
    ),
  );

  const watching = new AbortController();
  dialog.addEventListener("close", () => {
    watching.abort();
    URL.revokeObjectURL(file);
  });
  repeat(2, watching.signal, async () => {
    /** @type {Me | null} */
    const me = await call("/api/me").catch(() => null);
    state.hidden = me?.isLive === false;
    if (me?.devices.some((one) => one.id === device.id && one.state === "connected")) {
      fill(state, notice("good", `${device.name} has connected.`));
      watching.abort();
    }
  });
}
