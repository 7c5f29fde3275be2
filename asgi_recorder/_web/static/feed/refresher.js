// Asks again for what the service works out from its store, whenever that has changed.

const LEAST_PAUSE_MS = 250;
// The service has other work, so a slow answer is asked for less often.
const PAUSE_PER_MS_TAKEN = 4;
const MOST_PAUSE_MS = 10_000;
const RETRY_MS = 2000;
const OLD_MS = 500;
const PATIENCE_MS = 60_000;

export class Refresher {
  /** Why the last load failed, or null. */
  problem = null;
  #traffic;
  #load;
  #onChange;
  #closing = new AbortController();
  #version = null;
  #notBefore = 0;

  /** `load(signal)` is called at once. */
  constructor(traffic, load, onChange) {
    [this.#traffic, this.#load, this.#onChange] = [traffic, load, onChange];
    this.#run();
  }

  get isUnsettled() {
    return this.#traffic.state === "live" && this.#version !== this.#traffic.version;
  }

  /** Whether it is time to ask again for what changes with no event. */
  get isOld() {
    return performance.now() > this.#notBefore + OLD_MS;
  }

  /** Called whenever the traffic may have changed. */
  refresh(isDue = false) {
    if (isDue) this.#version = null;
    if (this.isUnsettled && performance.now() >= this.#notBefore) this.#run();
  }

  close() {
    this.#closing.abort();
  }

  async #run() {
    const startedAt = performance.now();
    [this.#version, this.#notBefore] = [this.#traffic.version, Infinity];
    const signal = AbortSignal.any([this.#closing.signal, AbortSignal.timeout(PATIENCE_MS)]);
    const problem = await this.#load(signal).catch((error) => error);
    if (this.#closing.signal.aborted) return;
    this.problem = problem ?? null;
    if (problem && problem.status !== 404) this.#version = null;
    const pause = Math.min(PAUSE_PER_MS_TAKEN * (performance.now() - startedAt), MOST_PAUSE_MS);
    this.#notBefore = performance.now() + Math.max(pause, problem ? RETRY_MS : LEAST_PAUSE_MS);
    this.#onChange();
  }
}
