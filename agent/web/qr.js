// Draws a QR code (ISO/IEC 18004) in byte mode, at the error correction level L. A config has the
// private key, so the portal cannot draw it.

import { svg } from "./dom.js";

// For the versions 1 to 40: the blocks, and the check bytes in each.
const BLOCKS = [
  1, 1, 1, 1, 1, 2, 2, 2, 2, 4, 4, 4, 4, 4, 6, 6, 6, 6, 7, 8, 8, 9, 9, 10, 12, 12, 12, 13, 14, 15, 16, 17, 18, 19, 19,
  20, 21, 22, 24, 25,
];
const CHECK_BYTES = [
  7, 10, 15, 20, 26, 18, 20, 24, 30, 18, 20, 24, 26, 30, 22, 24, 28, 30, 28, 28, 28, 28, 30, 30, 26, 28, 30, 30, 30, 30,
  30, 30, 30, 30, 30, 30, 30, 30, 30, 30,
];
const QUIET_ZONE = 4;

/** @type {((x: number, y: number) => number)[]} A module is inverted where its mask gives 0. */
const MASKS = [
  (x, y) => (x + y) % 2,
  (_, y) => y % 2,
  (x) => x % 3,
  (x, y) => (x + y) % 3,
  (x, y) => (Math.floor(x / 3) + Math.floor(y / 2)) % 2,
  (x, y) => ((x * y) % 2) + ((x * y) % 3),
  (x, y) => (((x * y) % 2) + ((x * y) % 3)) % 2,
  (x, y) => (((x + y) % 2) + ((x * y) % 3)) % 2,
];

/** @type {(length: number) => number[]} */
const range = (length) => [...Array(length).keys()];

/** @type {(value: number, width: number) => string} */
const bitsOf = (value, width) => value.toString(2).padStart(width, "0");

/**
 * @param {string} text
 * @returns {SVGElement | null} Null if the text is too long for a QR code.
 */
export function qrCode(text) {
  const rows = qrRows(text);
  if (!rows) return null;
  const side = String(rows.length + 2 * QUIET_ZONE);
  const squares = rows.flatMap((row, y) =>
    [...row].map((bit, x) => (bit === "1" ? `M${x + QUIET_ZONE} ${y + QUIET_ZONE}h1v1h-1z` : "")),
  );
  const attributes = {
    class: "qr",
    viewBox: `0 0 ${side} ${side}`,
    "shape-rendering": "crispEdges",
    role: "img",
    "aria-label": "The config as a QR code",
  };
  return svg(
    "svg",
    attributes,
    svg("rect", { width: side, height: side, fill: "#fff" }),
    svg("path", { d: squares.join("") }),
  );
}

/**
 * @param {string} text
 * @returns {string[] | null} The rows of the smallest code that holds the text, with 1 for dark.
 */
export function qrRows(text) {
  const bytes = [...new TextEncoder().encode(text)];
  for (const [index, blocks] of BLOCKS.entries()) {
    const [version, checkBytes] = [index + 1, CHECK_BYTES[index] ?? 0];
    const capacity = Math.floor(patterns(version, 0).filter((module) => module < 0).length / 8) - blocks * checkBytes;
    const message = `0100${bitsOf(bytes.length, version < 10 ? 8 : 16)}${bytes.map((byte) => bitsOf(byte, 8)).join("")}0000`;
    if (message.length > 8 * capacity) continue;
    const data = (message.padEnd(8 * capacity, "1110110000010001").match(/.{8}/g) ?? []).map((bits) =>
      Number.parseInt(bits, 2),
    );
    const bits = interleave(data, blocks, checkBytes)
      .map((byte) => bitsOf(byte, 8))
      .join("");
    const candidates = range(MASKS.length).map((mask) => place(version, mask, bits));
    const penalties = candidates.map(penalty);
    return candidates[penalties.indexOf(Math.min(...penalties))] ?? null;
  }
  return null;
}

/**
 * Splits the data into blocks, the longer ones last, and deals out their bytes and then their check bytes.
 * @param {number[]} data
 * @param {number} count
 * @param {number} checkBytes
 * @returns {number[]}
 */
function interleave(data, count, checkBytes) {
  const rest = [...data];
  const blocks = range(count).map((index) => rest.splice(0, Math.floor(rest.length / (count - index))));
  /** @type {(all: number[][]) => number[]} */
  const deal = (all) => range(all.at(-1)?.length ?? 0).flatMap((index) => all.flatMap((block) => block[index] ?? []));
  return [...deal(blocks), ...deal(blocks.map((block) => reedSolomon(block, checkBytes)))];
}

/**
 * @param {number[]} block
 * @param {number} degree
 * @returns {number[]} The remainder of the block over the generator with the roots 2^0 to 2^(degree - 1).
 */
function reedSolomon(block, degree) {
  /** @type {(a: number, b: number) => number} The product in GF(256). */
  const times = (a, b) => (b === 0 ? 0 : (b & 1 ? a : 0) ^ times((a << 1) ^ (a & 0x80 ? 0x11d : 0), b >> 1));
  let generator = [1];
  for (let root = 1; generator.length <= degree; root = times(root, 2)) {
    generator = [...generator, 0].map((term, index, all) => term ^ times(all[index - 1] ?? 0, root));
  }
  let remainder = range(degree).fill(0);
  for (const byte of block) {
    const factor = byte ^ (remainder[0] ?? 0);
    remainder = generator.slice(1).map((term, index) => (remainder[index + 1] ?? 0) ^ times(term, factor));
  }
  return remainder;
}

/**
 * @param {number} value
 * @param {number} generator
 * @returns {number} The value, followed by its BCH check bits.
 */
function withBch(value, generator) {
  const shifted = value << (31 - Math.clz32(generator));
  let rest = shifted;
  while (Math.clz32(rest) <= Math.clz32(generator)) rest ^= generator << (Math.clz32(generator) - Math.clz32(rest));
  return shifted | rest;
}

/**
 * @param {number} version
 * @param {number} mask
 * @returns {Int8Array} The modules row by row, with -1 for those that are left for data.
 */
function patterns(version, mask) {
  const size = 17 + 4 * version;
  const [modules, last] = [new Int8Array(size * size).fill(-1), size - 1];
  /** @type {(x: number, y: number, bit: number) => void} */
  const set = (x, y, bit) => {
    if (Math.min(x, y) >= 0 && Math.max(x, y) <= last) modules[y * size + x] = bit & 1;
  };
  /** @type {(x: number, y: number, rings: number[]) => void} */
  const square = (x, y, rings) => {
    const offsets = range(2 * rings.length - 1).map((index) => index + 1 - rings.length);
    for (const dx of offsets)
      for (const dy of offsets) set(x + dx, y + dy, rings[Math.max(Math.abs(dx), Math.abs(dy))] ?? 0);
  };
  for (const index of range(size)) {
    set(index, 6, index + 1);
    set(6, index, index + 1);
  }
  for (const [x = 0, y = 0] of [
    [3, 3],
    [last - 3, 3],
    [3, last - 3],
  ])
    square(x, y, [1, 1, 0, 1, 0]);

  const gaps = version === 1 ? 0 : Math.floor(version / 7) + 1;
  // The standard spaces the alignment patterns of version 32 by an exception to its own rule.
  const step = version === 32 ? 26 : 2 * Math.ceil((last - 12) / (2 * gaps));
  const centres = [6, ...range(gaps).map((index) => last - 6 - index * step)];
  /** @type {(x: number, y: number) => boolean} */
  const isOnAFinder = (x, y) => Math.min(x, y) === 6 && [6, last - 6].includes(Math.max(x, y));
  for (const x of centres) for (const y of centres) if (!isOnAFinder(x, y)) square(x, y, [1, 0, 1]);

  const format = withBch(0b01000 | mask, 0x537) ^ 0x5412;
  for (const [bit, place] of [0, 1, 2, 3, 4, 5, 7, 8].entries()) {
    set(8, place, format >> bit);
    set(place, 8, format >> (14 - bit));
    set(last - bit, 8, format >> bit);
    set(8, last - bit, bit === 7 ? 1 : format >> (14 - bit));
  }
  for (const bit of range(version < 7 ? 0 : 18)) {
    const [near, far] = [Math.floor(bit / 3), size - 11 + (bit % 3)];
    set(near, far, withBch(version, 0x1f25) >> bit);
    set(far, near, withBch(version, 0x1f25) >> bit);
  }
  return modules;
}

/**
 * Lays the bits in pairs of columns, from the bottom right, up and down in turns.
 * @param {number} version
 * @param {number} mask
 * @param {string} bits
 * @returns {string[]}
 */
function place(version, mask, bits) {
  const [modules, size] = [patterns(version, mask), 17 + 4 * version];
  const columns = range(size)
    .filter((x) => x !== 6)
    .reverse();
  let next = 0;
  for (const pair of range(columns.length / 2)) {
    for (const y of pair % 2 ? range(size) : range(size).reverse()) {
      for (const x of columns.slice(2 * pair, 2 * pair + 2)) {
        if (modules[y * size + x] === -1)
          modules[y * size + x] = Number(bits[next++] ?? 0) ^ Number(MASKS[mask]?.(x, y) === 0);
      }
    }
  }
  return range(size).map((y) => modules.slice(y * size, (y + 1) * size).join(""));
}

/**
 * Scores what misleads a scanner: long runs of one colour, and shapes like a finder pattern.
 * @param {string[]} rows
 * @returns {number}
 */
function penalty(rows) {
  const lines = [...rows, ...rows.map((_, x) => rows.map((row) => row[x]).join(""))].join(" ");
  const runs = (lines.match(/0{5,}|1{5,}/g) ?? []).reduce((sum, run) => sum + run.length - 2, 0);
  return runs + 40 * (lines.match(/00001011101|10111010000/g) ?? []).length;
}
