// The stream tells of records that come, never of those that go: by eviction, DELETE or `redact`. This finds them,
// from the stats where it can, since the page should cost the service little.

import { getStats, getSummaries, sleep } from "../common/api.js";
import { LiveText } from "./live.js";

const CHECK_MS = 2000;
// A full store evicts with every request, and listing it again each time would be most of the page's traffic.
const RELIST_MS = 30_000;
// Time for the record of an exchange that has just ended to arrive on the stream.
const GRACE_MS = 500;
const PROCESS = /:\d+$/;

export class Reconciler {
  #traffic;
  #signal;
  #isStarted = false;
  #mayBeStale = false;
  #listedAt = performance.now();

  constructor(traffic, signal) {
    this.#traffic = traffic;
    this.#signal = signal;
  }

  async start() {
    if (this.#isStarted) return;
    this.#isStarted = true;
    while (!this.#signal.aborted) {
      // A failure here is the stream's too, and the stream reports it.
      if (this.#traffic.state === "live") await this.#check().catch(() => {});
      await sleep(CHECK_MS, this.#signal);
    }
  }

  async #check() {
    const traffic = this.#traffic;
    const finished = [...traffic.rows.values()].filter((row) => row.state !== "in_flight");
    const before = traffic.stats?.recorder;
    const stats = await getStats(this.#signal);
    const { instance, scope, degraded } = stats.recorder;
    // Each request may reach another worker than the stream did, and a worker can only speak for its own rows.
    const isOwn = (row) => row.instance === instance;
    const hasOtherWorkers =
      traffic.hasOtherWorkers || finished.some((row) => !isOwn(row) && PROCESS.test(row.instance));
    traffic.update({ stats, hasOtherWorkers, isDegraded: degraded });
    traffic.remove(finished.splice(0, Math.max(0, finished.length - stats.recorder.max_records)));

    await this.#checkInFlight(isOwn, stats.recorder.in_flight);
    // Without Redis a worker knows less than the store holds, and its silence proves nothing.
    if (!degraded) await this.#checkFinished(scope === "shared" ? finished : finished.filter(isOwn), before, stats);
  }

  async #checkInFlight(isOwn, count) {
    const traffic = this.#traffic;
    const known = traffic.inFlight();
    const states = traffic.filters.filter(([name]) => name === "state").map(([, value]) => value);
    if (!(known.length || count) || (states.length && !states.includes("in_flight"))) return;

    const filters = [...traffic.filters.filter(([name]) => name !== "state"), ["state", "in_flight"]];
    const found = await getSummaries(filters, this.#signal);
    for (const row of found) {
      const ours = traffic.rows.get(row.id);
      if (row.state === "in_flight" && (!ours || ours.live))
        traffic.put({ ...row, live: ours?.live ?? new LiveText(false) });
    }
    const ids = new Set(found.map((row) => row.id));
    traffic.expire(
      known.filter((row) => isOwn(row) && !ids.has(row.id)),
      GRACE_MS,
    );
  }

  /** `rows` were here before the stats were asked for, so any that the stats do not count have gone. */
  async #checkFinished(rows, before, { recorder, total: counts }) {
    const traffic = this.#traffic;

    const hasEvicted = before !== undefined && recorder.evicted !== before.evicted;
    const hasShrunk = rows.length > counts.count - counts.in_flight || recorder.records < before?.records;
    const ages = traffic.filters.some(([name]) => name === "since");
    this.#mayBeStale ||= hasShrunk || ages || (hasEvicted && traffic.filters.length > 0);
    const isDue = (hasShrunk && !hasEvicted) || performance.now() - this.#listedAt > RELIST_MS;
    if (!this.#mayBeStale || !isDue || !rows.length) return;

    const ids = new Set((await getSummaries(traffic.filters, this.#signal)).map((row) => row.id));
    traffic.remove(rows.filter((row) => !ids.has(row.id)));
    this.#mayBeStale = false;
    this.#listedAt = performance.now();
  }
}
