// The exchanges that are in no conversation yet, because they are in flight or wait for Redis.

import { getJson } from "../common/api.js";

const ASKED_AT_ONCE = 4;

/** By id: a promise of the exchange's changes, or of null. */
const asked = new Map();

/** Their rows, each with its changes, whose `previous_id` tells which conversation it will join. */
export async function unstored(traffic) {
  const rows = new Map([...traffic.rows].filter(([, row]) => !row.number));
  for (const id of asked.keys()) if (!rows.has(id)) asked.delete(id);
  for (const id of [...rows.keys()].filter((id) => !asked.has(id)).slice(0, ASKED_AT_ONCE)) {
    const signal = AbortSignal.timeout(10_000);
    asked.set(
      id,
      getJson(`${id}/changes`, [], signal).catch(() => null),
    );
  }
  const found = await Promise.all([...asked].map(async ([id, changes]) => ({ ...(await changes), ...rows.get(id) })));
  return found.filter((row) => "previous_id" in row);
}
