// Makes a WireGuard key pair in the browser. Only the public key is ever sent.

const PLACEHOLDER = "<your private key>";

/** @typedef {{privateKey: string, publicKey: string}} KeyPair */

/** @returns {Promise<KeyPair>} */
export async function makeKeys() {
  const pair = await crypto.subtle?.generateKey("X25519", true, ["deriveBits"]).catch(() => null);
  if (!pair || !("privateKey" in pair)) {
    throw new Error("This browser cannot make a WireGuard key. Use a recent Chrome, Edge, Firefox or Safari.");
  }
  const { d = "", x = "" } = await crypto.subtle.exportKey("jwk", pair.privateKey);
  return { privateKey: fromBase64Url(d), publicKey: fromBase64Url(x) };
}

/** @type {(config: string, keys: KeyPair) => string} */
export const withKey = (config, keys) => config.replace(PLACEHOLDER, keys.privateKey);

/** @type {(config: string) => string} */
export const withKeptKey = (config) => config.replace(PLACEHOLDER, "(keep the one you have)");

/** @type {(key: string) => string} */
const fromBase64Url = (key) => `${key.replaceAll("-", "+").replaceAll("_", "/")}=`;
