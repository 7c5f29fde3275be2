// What is known of the open exchange, kept current. This is the only place that asks for bodies.

import { checkedId, explain, getJson, request } from "../common/api.js";
import { fetchContext } from "../context/dialog.js";

// An exchange in flight is asked for again: often where its deltas cannot tell the whole text, else seldom.
const CATCH_UP_MS = 400;
const REFRESH_MS = 2000;

export class Exchange {
  record = null;
  /** The record as it was sent. Parsing rounds large numbers and moves keys. */
  json = "";
  turns = [];
  #id;
  #traffic;
  #onChange;
  #closing = new AbortController();
  #problem = null;
  #isLoading = false;
  #loadedAt = 0;
  /** The reply as its deltas last told it, until a record comes that is no older. */
  #heard = null;
  #lastSign = null;
  #context = { isFor: null, answer: null };

  constructor(id, traffic, onChange) {
    [this.#id, this.#traffic, this.#onChange] = [id, traffic, onChange];
    this.#load();
  }

  close() {
    this.#closing.abort();
  }

  /** The newest that is known of its state. A row's summary is enough for that, and comes before the bodies. */
  get summary() {
    const row = this.#row;
    return !this.record || (this.record.state === "in_flight" && row && !row.live) ? row : this.record;
  }

  /** "loading", "failed" (to load), "gone", "unheard" (in flight when last heard of), "in_flight" or "ended". */
  get status() {
    const isMissing = this.#problem?.status === 404;
    if (!this.record) return this.#problem ? "failed" : "loading";
    if (isMissing && !this.#row) return "gone";
    if (this.record.state !== "in_flight") return "ended";
    // While its row is live, a 404 came from another worker.
    if (this.#problem && !this.#row?.live) return "failed";
    return ["live", "connecting"].includes(this.#traffic.state) ? "in_flight" : "unheard";
  }

  get isUnsettled() {
    return this.#problem !== null || this.record?.state === "in_flight";
  }

  /** Why it "failed" or is "gone". */
  get problem() {
    if (this.#problem.status !== 404) return explain(this.#problem);
    const elsewhere = this.#traffic.stats?.recorder.scope === "shared" ? "" : ", or another process recorded it";
    return `This record is not in the store. It was evicted or deleted${elsewhere}.`;
  }

  /** The reply's turns from its deltas, or null if `turns` has them. The same list while nothing has come. */
  get liveTurns() {
    const live = this.#row?.live;
    if (this.record?.state === "in_flight" && live?.isWhole) this.#heard = { turns: live.turns, at: live.heardAt };
    return this.#heard?.turns ?? null;
  }

  /** What fills its prompt, the error in place of that, or null. It is asked for when it is first read, and again at the end. */
  get context() {
    const isFor = `${this.record.state} ${this.record.request.length}`;
    if (this.#context.isFor !== isFor) this.#loadContext(isFor);
    return this.#context.answer;
  }

  /** Called whenever the traffic may have changed. */
  refresh() {
    if (this.#isLoading || this.#traffic.state !== "live") return;
    if (this.#isStale) this.#load();
    else if (!this.isUnsettled) this.#checkStored();
  }

  get #row() {
    return this.#traffic.rows.get(this.#id);
  }

  get #isStale() {
    const [row, age] = [this.#row, performance.now() - this.#loadedAt];
    if (this.#problem?.status === 401) return age > CATCH_UP_MS;
    if (this.#problem) return age > REFRESH_MS && (this.#problem.status !== 404 || row !== undefined);
    if (this.record.state !== "in_flight") return false;
    if (row && row.state !== "in_flight") return true;
    if (row?.number) return false; // A file caught it in flight.
    const isBehind = !row || (row.live.heardAt > this.#loadedAt && (!row.live.isWhole || this.record.ttft_ms === null));
    return age > (isBehind ? CATCH_UP_MS : REFRESH_MS);
  }

  async #load() {
    const startedAt = performance.now();
    this.#isLoading = true;
    const outcome = await fetchExchange(this.#id, this.#closing.signal).catch((error) => error);
    if (this.#closing.signal.aborted) return;
    [this.#isLoading, this.#loadedAt] = [false, startedAt];
    this.#problem = outcome instanceof Error ? outcome : null;
    if (!this.#problem) {
      Object.assign(this, outcome);
      if (this.record.state !== "in_flight" || startedAt > this.#heard?.at) this.#heard = null;
    }
    this.#onChange();
  }

  async #loadContext(isFor) {
    const asked = (this.#context = { ...this.#context, isFor });
    asked.answer = await fetchContext(this.#id, this.#closing.signal);
    if (!this.#closing.signal.aborted) this.#onChange();
  }

  /** A record that has no row was deleted or evicted, or only filtered out. It is asked after with each new stats. */
  async #checkStored() {
    const { stats, isDegraded, hasOtherWorkers } = this.#traffic;
    const last = this.#lastSign;
    this.#lastSign = this.#row ?? stats;
    const isInconclusive = isDegraded || (hasOtherWorkers && stats?.recorder.scope !== "shared");
    if (this.#row || this.#lastSign === last || isInconclusive) return;
    const { signal } = this.#closing;
    const outcome = await request(this.#id, [["summary", "true"]], { signal }).catch((error) => error);
    if (outcome.status !== 404 || signal.aborted) return;
    this.#problem = outcome;
    this.#onChange();
  }
}

/** The record, then its turns, which are therefore no older than it is. */
async function fetchExchange(id, signal) {
  const json = await (await request(checkedId(id), [], { signal })).text();
  const turns = await getJson(`${id}/turns`, [["settings", "true"]], signal);
  return { record: JSON.parse(json), json, turns };
}
