// Requests to the portal, and the shapes of its answers.

/**
 * @typedef {"connected" | "ready" | "waiting" | "error" | "expired" | "revoked"} State
 *
 * @typedef {object} Device
 * @property {string} id
 * @property {string} network
 * @property {string} name
 * @property {string} owner
 * @property {"portal" | "command" | "manifest"} origin
 * @property {string[]} addresses
 * @property {Record<string, string>} labels
 * @property {string | null} createdAt
 * @property {string | null} expiresAt
 * @property {boolean} configChanged
 * @property {State} state
 * @property {string | null} lastSeen
 * @property {string | null} endpoint
 *
 * @typedef {{id: string, devices: number, ttlSeconds: number}} Allowance
 * @typedef {{email: string, isAdmin: boolean, isBlocked: boolean, isLive: boolean, networks: Allowance[], devices: Device[]}} Me
 * @typedef {{reach: string[] | null, lastSeen: string | null}} Details
 * @typedef {{id: string, config: string, checksum: string}} Delivery
 *
 * @typedef {{id: string, status: string, message: string, gateway: string, pools: string[], devices: number, connected: number}} Network
 * @typedef {{node: string, isAlive: boolean, addresses: string[], activeFor: string[], release: string | null, error: string | null}} Gateway
 * @typedef {{isLive: boolean, networks: Network[], gateways: Gateway[], blocks: {owner: string, by: string}[]}} Overview
 * @typedef {{readAt: string, gateways: string[], bytes: {received: number, sent: number}}} Traffic
 * @typedef {{devices: Device[], total: number, page: number, pages: number}} Page
 * @typedef {{level: "ok" | "warning" | "broken", subject: string, check: string, cause: string, fix: string | null}} Finding
 * @typedef {{time: string, event: string, endpoint: string | null, reason?: string, actor?: string}} HistoryRecord
 * @typedef {{revoked: string[], left: string[], unconfirmed: string | null}} Revocation
 *
 * @typedef {object} Inspection
 * @property {Device} device
 * @property {string} message
 * @property {boolean} canChange
 * @property {string[] | null} reach
 * @property {string | null} doctorError
 * @property {Finding[]} findings
 * @property {HistoryRecord[]} history
 * @property {string[]} unanswered
 */

const TIMEOUT_MILLISECONDS = 40_000;

/** It gets the event `changed` after each change, and `signed-out` when the session has ended. */
export const events = new EventTarget();

/**
 * With a body, the request is a change.
 * @template Answer
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<Answer>}
 */
export async function call(path, body) {
  const change = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(path, { ...change, signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) }).catch(
    () => null,
  );
  if (!response) throw new Error("The portal cannot be reached. Check your connection.");
  const answer = await response.json().catch(() => ({}));
  if (response.status === 401) events.dispatchEvent(new Event("signed-out"));
  if (!response.ok) throw new Error(answer.error ?? `The portal has answered with the status ${response.status}.`);
  if (body) events.dispatchEvent(new Event("changed"));
  return answer;
}

/**
 * Runs `work` now, after each change, and at an interval while the page is visible.
 * @param {number} seconds
 * @param {AbortSignal} signal Ends it.
 * @param {() => Promise<void>} work
 */
export function repeat(seconds, signal, work) {
  let timer = 0;
  const run = async () => {
    clearTimeout(timer);
    if (signal.aborted || document.hidden) return;
    await work();
    clearTimeout(timer);
    timer = setTimeout(run, seconds * 1000);
  };
  // A replica's cache shows a change a moment after the API server has it.
  events.addEventListener("changed", () => setTimeout(run, 200), { signal });
  document.addEventListener("visibilitychange", run, { signal });
  run();
}
