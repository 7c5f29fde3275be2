// A pasted id is in no body, so a search for it as text finds nothing. The feed is then asked what else it may be.

import { getJson } from "../common/api.js";
import { otherReadings } from "./search.js";

/** A record's own id wins even where some text has it too. */
const RECORD_ID = /^\w+-\d+$/;

/** Resolves to filters that find something in place of the last phrase, or to null. `route` is the list's. */
export async function betterReading(route, filters, hasRows) {
  const phrase = filters.findLast(([name]) => name === "q");
  if (!phrase || (hasRows && !RECORD_ID.test(phrase[1]))) return null;
  for (const reading of otherReadings(phrase[1]).slice(0, hasRows ? 1 : undefined)) {
    const others = [...filters.filter((filter) => filter !== phrase), ...reading];
    if ((await getJson(route, [...others, ["limit", 1], ["summary", "true"]]).catch(() => [])).length) return reading;
  }
  return null;
}
