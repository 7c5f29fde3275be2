// The rows of the list of runs, for `Groups`.

import { now } from "../common/api.js";

// Another worker's request is stored when it ends, which may be well after its last call.
const AWAITED_SECONDS = 300;

export const RUNS = { route: "runs", read, mayChangeSilently };

/** The end of a request sends no event. */
export function mayChangeSilently(run) {
  const isAwaited = (request) => request && request.state === null && now() - run.ended_at < AWAITED_SECONDS;
  return run.state === "in_flight" || (run.requests ?? [run.request]).some(isAwaited);
}

/** A row has the `live` text of its newest call in flight. */
async function read(fetchPage, traffic) {
  const { listed } = await fetchPage();
  const coming = [...traffic.rows.values()].filter((row) => row.live);
  const texts = new Map(coming.map((row) => [row.run_id ?? row.id, row.live]));
  return listed.map((run) => ({ ...run, live: texts.get(run.id) ?? texts.get(run.last_id) }));
}
