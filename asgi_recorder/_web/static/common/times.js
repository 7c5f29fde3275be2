// The values of `since` and `until`. The list shows local times, so dates are local too. The feed's own are in UTC.

const DAYS_AGO = { today: 0, yesterday: 1 };
const DAY = /^(\d{4})(-?)(\d\d)\2(\d\d)(?:[T ](\d\d)(?::?(\d\d)(?::?(\d\d(?:\.\d+)?))?)?)?$/i;
const AGE = /^(\d+(?:\.\d+)?)([smhdw])$/;
const UNIX = /^(?:0|\d{9,11}|\d{1,11}\.\d+)$/;
const ZONED = /^(\d{4}-\d\d-\d\dT\d\d:\d\d(?::\d\d)?)(\.\d+)?(Z|[+ -]\d\d:?\d\d)$/i;
const SECONDS = { s: 1, m: 60, h: 3600, d: 86_400, w: 604_800 };

/** The seconds of an age such as "15m", or null. */
export function ageOf(value) {
  const [, count, unit] = AGE.exec(value) ?? [];
  return unit ? count * SECONDS[unit] : null;
}

/** With every digit, and with a fraction, without which the feed refuses a short number. */
export const asSeconds = (time) => (Number.isInteger(time) ? time.toFixed(1) : `${time}`);

/** In UTC, to the microsecond as a record's start is. */
export function asMoment(seconds) {
  const micro = Math.round(Math.max(0, seconds) * 1e6);
  const fraction = `.${`${micro % 1e6}`.padStart(6, "0")}`.replace(/\.?0+$/, "");
  return `${new Date(Math.floor(micro / 1e6) * 1000).toISOString().slice(0, 19)}${fraction}Z`;
}

/** The Unix seconds of the filter `since` or `until`, or null if it is no time. */
export function secondsOf(filter, now) {
  const [, value] = withZone(filter);
  const [, time, fraction = 0, zone] = ZONED.exec(value) ?? [];
  if (ageOf(value) !== null) return now - ageOf(value);
  const seconds = UNIX.test(value) ? Number(value) : Date.parse(`${time}${zone?.replace(" ", "+")}`.toUpperCase()) / 1000 + Number(fraction);
  return Number.isNaN(seconds) ? null : seconds;
}

/** A parameter as the feed takes it. A day as `until` is its last moment. What is no local date is left to the feed. */
export function withZone([name, value]) {
  const found = ["since", "until"].includes(name) && localMoment(`${value}`);
  if (!found) return [name, value];
  const { date, isDay } = found;
  if (!isDay || name === "since") return [name, date.toISOString()];
  date.setHours(24, 0, 0, 0);
  return [name, new Date(date - 1).toISOString().replace("Z", "999Z")];
}

function localMoment(value) {
  if (Object.hasOwn(DAYS_AGO, value.toLowerCase())) {
    const today = new Date();
    return { date: new Date(today.getFullYear(), today.getMonth(), today.getDate() - DAYS_AGO[value.toLowerCase()]), isDay: true };
  }
  const [, year, , month, day, hour, minute = 0, second = 0] = DAY.exec(value) ?? [];
  const date = new Date(year, month - 1, day, hour ?? 0, minute, Math.floor(second), (second % 1) * 1000);
  // A date takes the 31st of April for the 1st of May.
  const isReal = date.getMonth() === month - 1 && date.getDate() === Number(day) && minute < 60 && second < 60;
  return isReal ? { date, isDay: hour === undefined } : null;
}
