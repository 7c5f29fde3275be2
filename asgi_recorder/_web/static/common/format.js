// Numbers and times, as people read them. An unknown value is a dash, never a zero.

const NONE = "–";
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DOLLARS = { style: "currency", currency: "USD" };
const CENTS = new Intl.NumberFormat("en", DOLLARS);
const [SMALL, TINY] = [3, 2].map((digits) => new Intl.NumberFormat("en", { ...DOLLARS, maximumSignificantDigits: digits }));
const LEAST_COST = 1e-7;
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const MINUTE = new Intl.DateTimeFormat("en", { timeStyle: "short", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const DAY_AND_YEAR = new Intl.DateTimeFormat("en", { dateStyle: "medium" });
const MOMENT = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" });
const SPAN = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

export const count = (value) => (Number.isFinite(value) ? WHOLE.format(value) : NONE);
export const shortCount = (value) => (value >= 10_000 ? SHORT.format(value) : count(value));
export const compact = (value) => SHORT.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const speed = (value) => (Number.isFinite(value) && value < 99.95 ? value.toFixed(1) : shortCount(value));

/** Only what was free is $0. */
export function money(dollars) {
  if (!Number.isFinite(dollars)) return NONE;
  if (dollars > 0 && dollars < LEAST_COST) return `<${TINY.format(LEAST_COST)}`;
  return (dollars >= 0.0995 ? CENTS : dollars >= 0.01 ? SMALL : TINY).format(dollars);
}

/** Only none is 0%, and only all is 100%. */
export function percent(share) {
  if (!Number.isFinite(share)) return NONE;
  if (share > 0 && share < 0.01) return "<1%";
  return `${Math.min(Math.round(share * 100), share < 1 ? 99 : Infinity)}%`;
}

export function duration(ms) {
  if (!Number.isFinite(ms)) return NONE;
  if (ms < 999.5) return `${ms.toFixed(ms < 9.95 ? 1 : 0)} ms`;
  if (ms < 59_950) return `${(ms / 1000).toFixed(ms < 9995 ? 2 : 1)} s`;
  const seconds = Math.round(ms / 1000);
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
  return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

export function bytes(size) {
  if (size < 1024) return `${size} B`;
  const power = Math.min(Math.floor(Math.log2(size) / 10), 3);
  const [value, unit] = [size / 1024 ** power, ["KiB", "MiB", "GiB"][power - 1]];
  return `${Number(value.toFixed(value < 100 ? 1 : 0))} ${unit}`;
}

export const clock = (seconds) => dated(CLOCK, seconds);
export const minute = (seconds) => dated(MINUTE, seconds);
export const dayAndClock = (seconds) => `${otherDay(seconds)} ${clock(seconds)}`.trim();
export const moment = (seconds) => dated(MOMENT, seconds);

/** Either end may be unknown. */
export function span(start, end) {
  const [from, to] = [dated(SPAN, start), dated(SPAN, end)];
  if (from === NONE || to === NONE) return from === NONE ? `Until ${to}` : `Since ${from}`;
  return SPAN.formatRange(start * 1000, end * 1000);
}

export const dayWithoutYear = (seconds) => dated(DAY, seconds);
export const dayWithYear = (seconds) => dated(DAY_AND_YEAR, seconds);

/** With its year, if that is not this one. */
export const day = (seconds) => dated(new Date(seconds * 1000).getFullYear() === new Date().getFullYear() ? DAY : DAY_AND_YEAR, seconds);

/** The day of a time, or "" if that is today. */
export function otherDay(seconds) {
  return new Date(seconds * 1000).toDateString() === new Date().toDateString() ? "" : day(seconds);
}

function dated(format, seconds) {
  const date = new Date(seconds * 1000);
  return Number.isNaN(date.getTime()) ? NONE : format.format(date);
}
