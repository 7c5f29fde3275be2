// The exchanges that are in no conversation yet, because they are in flight or wait for Redis.

import { getJson } from "../common/api.js";

// A browser allows a host six connections, and a busy service has other work.
const ASKED_AT_ONCE = 3;
const MOST_ASKED_A_TIME = 24;

/** By id: a promise of the exchange's changes, or of null. */
const asked = new Map();

/** Their rows, each with its changes, whose `previous_id` tells which conversation it will join. */
export async function unstored(traffic) {
  await traffic.started;
  const rows = new Map([...traffic.rows].filter(([, row]) => !row.number && !row.tool));
  for (const id of asked.keys()) if (!rows.has(id)) asked.delete(id);
  const wanted = [...rows.keys()].filter((id) => !asked.has(id)).slice(0, MOST_ASKED_A_TIME);
  while (wanted.length) await Promise.all(wanted.splice(0, ASKED_AT_ONCE).map(ask));
  const found = await Promise.all([...asked].map(async ([id, changes]) => ({ ...(await changes), ...rows.get(id) })));
  return found.filter((row) => "previous_id" in row);
}

function ask(id) {
  if (!asked.has(id)) asked.set(id, getJson(`${id}/changes`, [], AbortSignal.timeout(10_000)).catch(() => null));
  return asked.get(id);
}
