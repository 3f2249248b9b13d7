// Finds out who is signed in, and shows the page that the address names.

import { call, events } from "./api.js";
import { deviceListPage } from "./device-list.js";
import { devicePage } from "./device-page.js";
import { devicesPage } from "./devices.js";
import { button, el, emptyState, fill, messageOf, notice, toast, waiting } from "./dom.js";
import { overviewPage } from "./overview.js";

/** @import {Me} from "./api.js" */

const SIGN_IN_FAILURES = new Map([
  ["provider", "The sign-in service could not be reached, or its answer was not valid. Try again later."],
  ["denied", "The sign-in service has not let you in."],
  ["expired", "The sign-in took too long, or began in another browser. Try again."],
  ["unverified", "Your account has no verified email address. Ask an administrator."],
  ["too-many-groups", "Your account is in too many groups for a sign-in. Ask an administrator."],
  ["cluster", "Your devices could not be renewed. Try again in a moment."],
]);

const ADMIN_PAGES = Object.entries({ "/": "Your devices", "/admin": "Overview", "/admin/devices": "All devices" });

/** @type {(id: string) => HTMLElement} */
const part = (id) => document.getElementById(id) ?? document.body;

/** @type {Me | null} */
let me = null;
let isSignedOut = false;
let shown = new AbortController();

function route() {
  if (!me) return;
  shown.abort();
  shown = new AbortController();
  const [path = "/", query] = (me.isAdmin && location.hash.startsWith("#/admin") ? location.hash.slice(1) : "/").split(
    "?",
  );
  const current = ADMIN_PAGES.findLast(([start]) => path.startsWith(start));
  const links = ADMIN_PAGES.map((page) =>
    el("a", { href: `#${page[0]}`, ...(page === current && { "aria-current": "page" }) }, page[1]),
  );
  fill(part("navigation"), ...(me.isAdmin ? links : []));
  document.title = `${current?.[1]} · VPN`;
  fill(part("page"), pageAt(path, new URLSearchParams(query), shown.signal));
}

/**
 * @param {string} path
 * @param {URLSearchParams} query
 * @param {AbortSignal} signal
 * @returns {HTMLElement}
 */
function pageAt(path, query, signal) {
  const device = path.match(/^\/admin\/devices\/([a-z0-9][a-z0-9-]*\/[a-z0-9][a-z0-9.-]*)$/)?.[1];
  if (device) return devicePage(signal, device);
  if (path === "/admin/devices") return deviceListPage(signal, query);
  return path === "/admin" ? overviewPage(signal) : devicesPage(signal);
}

/**
 * An open dialog stays, since it may show the only copy of a key.
 * @param {string} [problem]
 */
function showSignIn(problem) {
  if (isSignedOut) return;
  [me, isSignedOut] = [null, true];
  shown.abort();
  document.title = "Sign in · VPN";
  fill(part("navigation"));
  fill(part("account"));
  const link = el("a", { class: "button primary", href: "/auth/login" }, "Sign in");
  const text = el("p", "muted", "Sign in with your work account to add a device, or to renew the ones you have.");
  fill(
    part("page"),
    el(
      "section",
      "card stack empty",
      el("h1", {}, "Connect to the VPN"),
      text,
      problem && notice("bad", problem),
      link,
    ),
  );
}

async function start() {
  const failure = SIGN_IN_FAILURES.get(new URLSearchParams(location.search).get("error") ?? "");
  history.replaceState(null, "", `/${location.hash}`);
  if (failure) return showSignIn(failure);
  fill(part("page"), waiting("Loading…"));
  try {
    /** @type {Me} */
    const answer = await call("/api/me");
    const signOut = () =>
      call("/auth/logout", {}).then(
        () => location.assign("/"),
        (error) => toast(messageOf(error)),
      );
    fill(part("account"), el("span", "muted small", answer.email), button("Sign out", signOut));
    me = answer;
    route();
  } catch (error) {
    if (!isSignedOut)
      fill(part("page"), emptyState("The portal is not available", messageOf(error), button("Try again", start)));
  }
}

events.addEventListener("signed-out", () => showSignIn(me ? "Your session has ended." : undefined));
addEventListener("hashchange", () => {
  route();
  part("page").focus({ preventScroll: true });
  scrollTo(0, 0);
});
start();
