// Numbers as text. One that has no value is a dash.

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const numbers = (options) => orDash(new Intl.NumberFormat("en", options).format);

export const MODES = ["instant", "reasoning", "agentic"];

export const count = numbers({ maximumFractionDigits: 1 });
export const figure = numbers({ maximumSignificantDigits: 3 });
export const percent = numbers({ style: "percent", maximumFractionDigits: 1 });
export const dollars = numbers({ style: "currency", currency: "USD", maximumSignificantDigits: 3 });
export const perThousand = orDash((cost) => dollars(1000 * cost));
export const bytes = numbers({ style: "unit", unit: "byte", unitDisplay: "narrow", notation: "compact" });
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** A difference of two shares, in hundredths. */
export const signed = orDash((share) => `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(1)}`);

export function duration(seconds) {
  if (seconds < 90) return `${figure(seconds < 10 ? Math.round(100 * seconds) / 100 : Math.round(seconds))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

export const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const shortId = (id) => (/^(policy-)?[0-9a-f]{32,}$/.test(id) ? id.slice(0, 12) : id);
