// The overview's time: its ends as fixed moments, the browser's zone, and the names of its hours and days.

import { now } from "../common/api.js";
import * as format from "../common/format.js";
import { asMoment, secondsOf } from "../common/times.js";

export const DAY = 86_400;
const HOUR = 3600;
const ENDS = ["since", "until"];
const QUARTER = 900;
const DAYS_WITHOUT_YEAR = 300;
// Browsers still give these old names, which some systems keep in a package of their own.
const RENAMED = {
  "Africa/Asmera": "Africa/Asmara",
  "America/Buenos_Aires": "America/Argentina/Buenos_Aires",
  "America/Cordoba": "America/Argentina/Cordoba",
  "America/Godthab": "America/Nuuk",
  "America/Indianapolis": "America/Indiana/Indianapolis",
  "America/Louisville": "America/Kentucky/Louisville",
  "Asia/Calcutta": "Asia/Kolkata",
  "Asia/Katmandu": "Asia/Kathmandu",
  "Asia/Rangoon": "Asia/Yangon",
  "Asia/Saigon": "Asia/Ho_Chi_Minh",
  "Atlantic/Faeroe": "Atlantic/Faroe",
  "Europe/Kiev": "Europe/Kyiv",
};
const WEEKDAY = new Intl.DateTimeFormat("en", { weekday: "short", timeZone: "UTC" });
const OFFSET = new Intl.DateTimeFormat("en", { timeZoneName: "short" });

export function browserZone() {
  const { timeZone } = new Intl.DateTimeFormat().resolvedOptions();
  return RENAMED[timeZone] ?? timeZone ?? "UTC";
}

/** `{since, until}` in seconds, each null if it is not given, the `others` of the filters, and `rejections`. */
export function readEnds(filters) {
  const ends = { since: null, until: null, others: filters.filter(([name]) => !ENDS.includes(name)), rejections: [] };
  for (const filter of filters.filter(([name]) => ENDS.includes(name))) {
    const seconds = secondsOf(filter, now());
    if (seconds === null) ends.rejections.push(`${filter[0]} must be an age such as 15m, a date such as 2026-12-30, today, yesterday or a time.`);
    else ends[filter[0]] = Math.max(0, seconds);
  }
  return ends;
}

export const asFilters = (ends) => ENDS.filter((name) => ends[name] !== null).map((name) => [name, asMoment(ends[name])]);

/** Of a group of the stats. An hour that a change of the clocks repeats has its zone's name. */
export function periodName({ key, since, until }) {
  if (key.day) return `${WEEKDAY.format(new Date(key.day))}, ${format.day(new Date(`${key.day}T12:00`) / 1000)}`;
  const isRepeated = [since - HOUR, since + HOUR].some((other) => format.minute(other) === format.minute(since));
  const zone = isRepeated ? ` ${OFFSET.formatToParts(since * 1000).at(-1).value}` : "";
  const end = isRepeated ? "" : `–${format.minute(Math.ceil(until))}`;
  return `${format.day(since)}, ${format.minute(since)}${end}${zone}`;
}

/** At most so many labels for a time axis. A day's stands under its middle if the bars are days. */
export function timeTicks(from, to, step, most) {
  const hours = step === "hour" && [1, 2, 3, 6, 12].find((size) => (to - from) / (size * HOUR) < most);
  const ticks = [];
  if (hours) {
    for (let at = Math.ceil(from / QUARTER) * QUARTER; at <= Math.ceil(to); at += QUARTER) {
      const date = new Date(at * 1000);
      if (!date.getMinutes() && date.getHours() % hours === 0) ticks.push({ at, text: date.getHours() ? format.minute(at) : format.dayWithoutYear(at) });
    }
    return ticks;
  }
  const [name, room] = to - from < DAYS_WITHOUT_YEAR * DAY ? [format.dayWithoutYear, most] : [format.dayWithYear, most / 1.5];
  const days = Math.ceil(Math.round((to - from) / DAY) / room) || 1;
  const date = new Date(from * 1000);
  date.setHours(step === "day" ? 12 : 0, 0, 0, 0);
  if (date / 1000 < from) date.setDate(date.getDate() + 1);
  for (; date / 1000 <= to; date.setDate(date.getDate() + days)) ticks.push({ at: date / 1000, text: name(date / 1000) });
  return ticks;
}
