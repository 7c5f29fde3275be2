// What is known of the open run, kept current.

import { getJson, Refusal, request } from "../common/api.js";
import { parseExactly } from "../common/values.js";
import { Refresher } from "../feed/refresher.js";
import { mayChangeSilently } from "../feed/runs.js";

export class Run {
  /** As the feed last gave it, or null. It stays when the run leaves the store. */
  json = null;
  #opened;
  #refresher;

  /** `id` is its own, or that of any of its exchanges or requests. */
  constructor(id, traffic, onChange) {
    this.#opened = id;
    this.#refresher = new Refresher(traffic, (signal) => this.#load(signal), onChange);
  }

  get problem() {
    return this.#refresher.problem;
  }

  get isGone() {
    return this.problem?.status === 404;
  }

  get isUnsettled() {
    return this.#refresher.isUnsettled || this.#isWatched;
  }

  close() {
    this.#refresher.close();
  }

  /** Called whenever the traffic may have changed. */
  refresh() {
    this.#refresher.refresh(this.#isWatched && this.#refresher.isOld);
  }

  get #isWatched() {
    return this.json !== null && !this.isGone && mayChangeSilently(this.json);
  }

  /** A run that is one conversation gets another id when its start is evicted, so its last exchange leads to it. */
  async #load(signal) {
    const { id, last_id: last } = this.json ?? { id: this.#opened };
    const found = last && (await fetchRun(last, signal).catch((error) => (error.status === 404 ? null : Promise.reject(error))));
    this.json = found ?? (await fetchRun(id, signal));
  }
}

async function fetchRun(id, signal) {
  // A browser takes these two for steps in a path, however they are encoded.
  if (id === "." || id === "..") id = (await getJson("runs", [["run_id", id]], signal))[0]?.last_id;
  if (!id) throw new Refusal(404, "No run has this id.");
  const response = await request(`runs/${encodeURIComponent(id.toWellFormed())}`, [], { signal });
  return parseExactly(await response.text());
}
