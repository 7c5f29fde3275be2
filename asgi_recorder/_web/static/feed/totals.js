// The totals of all records that match, from the feed's stats.

import { withoutPage } from "../address.js";
import { getJson } from "../common/api.js";
import { asTotal } from "../common/tokens.js";

const LEAST_PAUSE_MS = 500;
// They may take a scan of the whole database, and the service has other work.
const PAUSE_PER_MS_TAKEN = 20;

export class Totals {
  #traffic;
  #onChange;
  #known = { key: null, total: null };
  #asked = { key: null, version: null, notBefore: 0, running: null };

  constructor(traffic, onChange) {
    [this.#traffic, this.#onChange] = [traffic, onChange];
  }

  get isUnsettled() {
    const { state, isLoaded } = this.#traffic;
    return state === "live" && isLoaded && this.#version !== this.#asked.version;
  }

  /** Records also come and go on other pages. */
  get #version() {
    const { version, stats } = this.#traffic;
    return `${version} ${stats?.recorder.records} ${stats?.recorder.evicted}`;
  }

  /** As `asTotal` gives them, or null while they are not known. */
  of(filters) {
    return keyOf(filters) === this.#known.key ? this.#known.total : null;
  }

  /** Called whenever the traffic may have changed. */
  async refresh() {
    const [{ filters }, version] = [this.#traffic, this.#version];
    const [key, startedAt] = [keyOf(filters), performance.now()];
    if (!this.isUnsettled || (key === this.#asked.key && startedAt < this.#asked.notBefore)) return;
    this.#asked.running?.abort();
    const asked = (this.#asked = { key, version, notBefore: Infinity, running: new AbortController() });
    const stats = await getJson("stats", withoutPage(filters), asked.running.signal).catch(() => null);
    asked.notBefore = performance.now() + Math.max(LEAST_PAUSE_MS, PAUSE_PER_MS_TAKEN * (performance.now() - startedAt));
    if (asked !== this.#asked) return;
    // Another worker's are of other records, so it is asked again.
    const isOurs = stats?.total && !this.#traffic.isElsewhere(stats.recorder.instance);
    if (!isOurs) asked.version = null;
    this.#known = { key, total: isOurs ? asTotal(stats.total) : null };
    this.#onChange();
  }
}

const keyOf = (filters) => JSON.stringify(withoutPage(filters));
