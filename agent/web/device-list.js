// The administrators' list of all devices. The search is kept in the address, so Back returns to it.

import { call } from "./api.js";
import { button, el, emptyState, fill, select, table, waiting } from "./dom.js";
import { count, relative, STATES, stateBadge } from "./format.js";
import { liveView } from "./view.js";

/** @import {Overview, Page} from "./api.js" */
/** @import {Child} from "./dom.js" */

const TYPING_MILLISECONDS = 200;

/**
 * @param {AbortSignal} signal
 * @param {URLSearchParams} search
 * @returns {HTMLElement}
 */
export function deviceListPage(signal, search) {
  const text = el("input", {
    type: "search",
    name: "text",
    placeholder: "Name, owner, address or label",
    value: search.get("text") ?? "",
  });
  const network = select([["", "All"]], "");
  const state = select(
    [
      ["", "All"],
      ...Object.entries(STATES).map(/** @returns {[string, string]} */ ([name, [, words]]) => [name, words]),
    ],
    search.get("state") ?? "",
  );
  call("/api/admin/overview").then(
    /** @param {Overview} overview */
    ({ networks }) =>
      network.append(...networks.map(({ id }) => new Option(id, id, false, id === search.get("network")))),
    () => {},
  );

  // The results stay in place while the next ones load, so that the page does not jump.
  const [holder, results] = [el("div", {}), el("div", "stack", waiting("Loading…"))];
  let current = new AbortController();
  const show = () => {
    current.abort();
    current = new AbortController();
    history.replaceState(null, "", `#/admin/devices?${search}`);
    const load = () => call(`/api/admin/devices?${search}`);
    const view = liveView(5, AbortSignal.any([signal, current.signal]), load, (page) => draw(page, set), results);
    fill(holder, view);
  };
  /** @type {(name: string, value: string) => void} */
  const set = (name, value) => {
    if (signal.aborted) return;
    const focused = document.activeElement;
    search.delete("page");
    if (value) search.set(name, value);
    else search.delete(name);
    show();
    if (focused instanceof HTMLElement) focused.focus({ preventScroll: true });
  };
  let typing = 0;
  text.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => set("text", text.value), TYPING_MILLISECONDS);
  });
  network.addEventListener("change", () => set("network", network.value));
  state.addEventListener("change", () => set("state", state.value));
  show();

  const filters = el(
    "search",
    "filters",
    el("label", {}, "Search", text),
    el("label", {}, "Network", network),
    el("label", {}, "State", state),
  );
  return el("div", "stack", el("h1", {}, "All devices"), filters, holder);
}

/**
 * @param {Page} found
 * @param {(name: string, value: string) => void} set
 * @returns {Child[]}
 */
function draw({ devices, total, page, pages }, set) {
  if (total === 0) return [emptyState("No devices found", "Try fewer words, or another network or state.")];
  const rows = devices.map((device) => [
    el("a", { href: `#/admin/devices/${device.id}` }, device.name),
    device.owner,
    device.network,
    device.addresses.join(", "),
    stateBadge(device.state),
    device.lastSeen && relative(device.lastSeen),
  ]);
  const paging = el(
    "div",
    "row",
    button("Previous", () => set("page", String(page - 1)), { disabled: page === 0 }),
    button("Next", () => set("page", String(page + 1)), { disabled: page === pages - 1 }),
  );
  const summary = el(
    "p",
    { class: "muted", role: "status" },
    `${count(total, "device")}${pages > 1 ? `, page ${page + 1} of ${pages}` : ""}`,
  );
  return [
    el("div", "card", table(["Device", "Owner", "Network", "Address", "State", "Last seen"], rows)),
    el("div", "row spread", summary, pages > 1 && paging),
  ];
}
