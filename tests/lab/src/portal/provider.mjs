// Configures the npm package oidc-provider for the lab. It lets anyone in as any sample account.
//
// Arguments: the issuer's URL, the portal's, and the client's secret. The accounts are read from
// accounts.json at each use, so that a test can change them.

import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import Provider from "oidc-provider";

/** @import {IncomingMessage, ServerResponse} from "node:http" */

const [issuer = "", portal = "", secret = ""] = process.argv.slice(2);

/** @type {() => Record<string, {email: string, email_verified: boolean, groups: string[]}>} */
const accounts = () => JSON.parse(readFileSync("accounts.json", "utf8"));

const provider = new Provider(issuer, {
  clients: [{ client_id: "wgnode", client_secret: secret, redirect_uris: [`${portal}/auth/callback`] }],
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts()[sub] }) }),
});

/**
 * @param {IncomingMessage} request
 * @param {ServerResponse} response
 * @param {string | null} accountId
 */
async function interact(request, response, accountId) {
  if (!accountId) {
    const links = Object.entries(accounts()).map(
      ([id, { email, groups }]) => `<li><a href="?account=${id}">${email}</a> ${groups.join(", ")}`,
    );
    response.setHeader("Content-Type", "text/html; charset=utf-8");
    response.end(`<!doctype html><title>Sample provider</title><h1>Sign in as</h1><ul>${links.join("")}</ul>`);
    return;
  }
  const grant = new provider.Grant({ accountId, clientId: "wgnode" });
  grant.addOIDCScope("openid email profile");
  await provider.interactionFinished(request, response, {
    login: { accountId },
    consent: { grantId: await grant.save() },
  });
}

const handle = provider.callback();
const server = createServer((request, response) => {
  const url = new URL(request.url ?? "", issuer);
  // Without its session cookie the provider asks each time, so that one browser can be several people.
  request.headers.cookie = request.headers.cookie?.replace(/(^|; )_session[^;]*/g, "");
  if (url.pathname.startsWith("/interaction/")) {
    interact(request, response, url.searchParams.get("account")).catch((error) => response.end(String(error)));
  } else {
    handle(request, response);
  }
});
server.listen(Number(new URL(issuer).port), "127.0.0.1", () => console.log("listening"));
