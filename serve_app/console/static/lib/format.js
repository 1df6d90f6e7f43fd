// Formats numbers and names for people to read.

const numbers = (options) => new Intl.NumberFormat(undefined, options).format;
const cents = numbers({ minimumFractionDigits: 2, maximumFractionDigits: 2, signDisplay: "negative" });
const slight = numbers({ maximumSignificantDigits: 2 });

export const number = numbers({ maximumFractionDigits: 1 });
export const compact = numbers({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = numbers({ style: "percent" });

/** Formats money, which has no currency. An amount too small for two decimals is not shown as zero. */
export const money = (nanos) => (nanos && Math.abs(nanos) < 1e7 ? slight : cents)(nanos / 1e9);

/** Formats money exactly, in the form that the API takes. */
export const amount = (nanos) => (nanos == null ? "" : (nanos / 1e9).toFixed(9).replace(/\.?0+$/, ""));

export const gib = (bytes) => number(bytes / 2 ** 30);
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const listed = (names) => new Intl.ListFormat("en").format(names);
export const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

/** Shortens a GPU's UUID to what tells it from the others on its node. */
export const shortId = (id) => id.replace(/^(GPU-[0-9a-f]{8})-.*/, "$1");

export const COLORS = 7;

/** Returns a function that gives each name a color, in the order in which the names first come. */
export function palette() {
  const known = new Map();
  return (name) => {
    if (!known.has(name)) known.set(name, `var(--series-${known.size % COLORS})`);
    return known.get(name);
  };
}
