// The summaries of the records that match the filters. All come from one event stream, and so from one worker.
// Of a database, that stream begins with one page: the newest `max_records` that match.

import { getJson, getSummaries, MAX_FILTERS, now, sleep } from "../common/api.js";
import { ageOf } from "../common/times.js";
import { pageOf, withoutPage } from "../address.js";
import { readFeed } from "./connection.js";
import { LiveText } from "./live.js";
import { nearPage, pageAfter } from "./newer-page.js";

const RETRY_MS = 200;
const MAX_RETRY_MS = 4000;
const POLL_MS = 2000;
const SLOW_ANSWER_MS = 10_000;
// A page that follows the traffic grows by this many rows, and then loses its oldest.
const SPARE_ROWS = 1000;
const FINAL_STATUSES = [400, 401, 403];

export class Traffic {
  /** Summaries by id. One in flight has a `live` text, and a stored one its `number`. */
  rows = new Map();
  /** Goes up whenever a row comes, goes or is replaced. */
  version = 0;
  /** Goes up when the rows have become those of another `load`. */
  generation = 0;
  /** What was asked for; what of it is in force; and why the rest is not. */
  asked = [];
  filters = [];
  rejections = [];
  /** "connecting", "live", "reconnecting" or "refused"; `problem` is the error behind the last two. */
  state = "connecting";
  problem = null;
  /** The `instance`, `scope` and `keepalive` of the worker that the rows came from. */
  source = null;
  stats = null;
  /** The names of the store's models. */
  models = [];
  isLoaded = false;
  /** Whether records that are older than these rows match too. */
  hasOlder = false;
  isDegraded = false;
  hasOtherWorkers = false;
  /** Records that were evicted before this page read them. */
  missed = 0;
  #start = Promise.withResolvers();
  /** Resolves once the feed has first told all that is in flight, or has failed. */
  started = this.#start.promise;

  #onChange;
  #onLoss;
  #onFound;
  #onPagedOut;
  #running = null;
  #loading = null;
  #lastEventId = null;
  #workers = new Set();
  #isOlderKnown = false;
  #modelsInFile = null;
  #epoch = null;
  #hasNewEpoch = false;
  /** Whether the last connection was left for a renewal, which ends no exchange. */
  #isRenewed = false;
  /** The ids that were in flight when the service went away, until it has said what it holds. */
  #unheard = [];

  /**
   * `onLoss({rows, unread, inFlight, isRestart})` is told of records that have left the store or never reached it,
   * `onFound(id)` of each that reaches it, and `onPagedOut(rows)` of rows that have moved to an older page.
   */
  constructor({ onChange, onLoss, onFound, onPagedOut }) {
    [this.#onChange, this.#onLoss, this.#onFound, this.#onPagedOut] = [onChange, onLoss, onFound, onPagedOut];
  }

  /** Whether more records match than have rows. */
  get isOnePage() {
    return this.hasOlder || pageOf(this.filters) !== null;
  }

  get isInFile() {
    return Boolean(this.source?.database);
  }

  /** The stored row that the next older page ends before. */
  get oldest() {
    return this.#stored[0];
  }

  /** Whether a record may have no row only because it is on an older page. */
  isOnOlderPage({ started_at }) {
    return this.hasOlder && started_at <= this.oldest?.started_at;
  }

  async newerPage() {
    const size = this.source.max_records ?? this.stats?.recorder.max_records;
    return size ? pageAfter(await nearPage(this.filters, size), size, getSummaries) : null;
  }

  /** Starts afresh. The old rows stay until the new ones are all here. A refill is of the same list, so a pause goes on. */
  load(filters, { isRestart = false, isRefill = isRestart } = {}) {
    if (this.state === "refused") this.#update({ state: "connecting", problem: null });
    this.#loading = { rows: new Map(), rejections: [], isRestart, isRefill: isRefill && this.isLoaded };
    this.#lastEventId = null;
    this.#update({ asked: filters, filters, isLoaded: false, missed: 0 });
    this.resume();
  }

  /** Goes on from the last event that was read. */
  resume() {
    this.suspend();
    if (this.state === "refused") return;
    this.#running = new AbortController();
    this.#follow(this.#running.signal);
  }

  suspend() {
    this.#running?.abort();
  }

  remove(ids) {
    if (ids.filter((id) => this.rows.delete(id)).length) this.#update({ version: this.version + 1 });
  }

  /** Takes note of which worker answered a request. True if its records are not these rows. */
  isElsewhere(instance) {
    if (this.source?.scope !== "process" || instance === this.source.instance) return false;
    this.#workers.add(instance).add(this.source.instance);
    this.#update({ hasOtherWorkers: true });
    return true;
  }

  get #stored() {
    const stored = [...this.rows.values()].filter((row) => row.number);
    return stored.sort((a, b) => a.started_at - b.started_at || a.number - b.number);
  }

  #update(facts) {
    Object.assign(this, facts);
    this.#onChange();
  }

  #put(row) {
    this.rows.set(row.id, row);
    const pageSize = this.source.max_records;
    if (this.isInFile && this.rows.size > pageSize + SPARE_ROWS) {
      const surplus = this.#stored.slice(0, -pageSize);
      for (const { id } of surplus) this.rows.delete(id);
      this.hasOlder ||= surplus.length > 0;
      this.#onPagedOut(surplus);
    }
    this.#update({ version: this.version + 1 });
  }

  async #follow(signal) {
    let [failures, polling] = [0, null];
    const onEvent = (event) => {
      this.#lastEventId = event.id ?? this.#lastEventId;
      this.#take(event);
      failures = 0;
      if (event.name === "connected") polling ??= this.#poll(signal);
    };
    // A keep-alive that is late by half is missed. A server that is only slow gets longer on the next try.
    const patienceMs = () => {
      const keepaliveMs = this.source ? this.source.keepalive * 1000 : SLOW_ANSWER_MS;
      return Math.max(keepaliveMs * 1.5, keepaliveMs + 500, failures ? SLOW_ANSWER_MS : 0);
    };
    while (!signal.aborted) {
      try {
        const isLeft = await readFeed({ filters: this.filters, lastEventId: this.#lastEventId, signal, patienceMs, onEvent });
        this.#isRenewed = isLeft === true;
      } catch (problem) {
        if (signal.aborted) return;
        if (this.#dropFilter(problem)) continue;
        this.#start.resolve();
        if (problem.param === "before") return this.load(this.asked); // The record that this page ends at has gone.
        if (FINAL_STATUSES.includes(problem.status)) {
          this.suspend();
          return this.#update({ state: "refused", problem, rows: new Map(), generation: this.generation + 1 });
        }
        failures += 1;
        this.#update({ state: "reconnecting", problem, version: this.version + 1 });
      }
      await sleep(Math.min(RETRY_MS * 2 ** failures, MAX_RETRY_MS), signal);
    }
  }

  /** A filter that the feed refuses, such as one that is half typed, is left out so that the others still hold. */
  #dropFilter({ param, message }) {
    if (this.isLoaded || !this.filters.some(([name]) => name === param)) return false;
    this.filters = this.filters.filter(([name]) => name !== param);
    this.#loading.rejections.push(message);
    return true;
  }

  async #poll(signal) {
    while (!signal.aborted) {
      if (this.state === "live") {
        this.#removeAged();
        // A failure here is the stream's too, and the stream reports it.
        const patience = AbortSignal.any([signal, AbortSignal.timeout(SLOW_ANSWER_MS)]);
        // Stats of a whole database take too long to be asked for again and again.
        const newest = this.isInFile ? [["limit", this.source.max_records]] : [];
        const stats = await getJson("stats", newest, patience).catch(() => null);
        if (stats?.recorder && !this.isElsewhere(stats.recorder.instance)) this.#takeStats(stats);
        if (!this.#isOlderKnown) await this.#lookForOlder(signal);
        if (this.isInFile) this.#modelsInFile ??= this.#loadModels();
      }
      await sleep(POLL_MS, signal);
    }
  }

  #takeStats(stats) {
    const known = this.isInFile ? this.models : [];
    this.#update({ stats, models: [...new Set([...known, ...stats.models.map(({ model }) => model)])] });
  }

  async #loadModels() {
    const stats = await getJson("stats", []).catch(() => null);
    if (stats?.recorder) this.#takeStats(stats);
    else this.#modelsInFile = null;
  }

  /** A full page may be the last one, so the feed is asked. The button that pages does not wait for its answer. */
  async #lookForOlder(signal) {
    const asked = [...withoutPage(this.filters), ["before", this.oldest?.id], ["limit", 1], ["summary", "true"]];
    const older = this.hasOlder && this.oldest ? await getJson("", asked, signal).catch(() => null) : [];
    if (signal.aborted || !older) return;
    this.#isOlderKnown = true;
    this.#update({ hasOlder: older.length > 0, version: this.version + 1 });
  }

  /** The feed works out an age once, when it is asked. */
  #removeAged() {
    const age = ageOf(this.filters.findLast(([name]) => name === "since")?.[1] ?? "");
    if (age === null) return;
    const aged = [...this.rows.values()].filter((row) => row.started_at < now() - age);
    if (aged.length) this.hasOlder = false; // Those are older still.
    this.remove(aged.map((row) => row.id));
  }

  #take({ name, data, id }) {
    const row = data[0]?.records?.[0];
    const ours = this.rows.get(row?.id);
    const number = Number(id?.split("-").at(-1));
    if (name === "existing_request") {
      this.#loading.rows.set(row.id, { ...row, number });
    } else if (name === "connected") {
      this.#connect(data, id.split("-")[0]);
    } else if (name === "new_request") {
      this.#put({ ...row, number });
      this.#onFound(row.id);
    } else if (name === "request_started" && (!ours || ours.live)) {
      this.#put({ ...row, live: new LiveText(row.ttft_ms == null) });
    } else if (name === "updated" && (!ours || ours.live)) {
      this.#put(row.state === "in_flight" ? { ...row, live: ours?.live ?? new LiveText(false) } : row);
    } else if (name === "delta") {
      this.rows.get(data.id)?.live?.add(data);
      this.#onChange();
    } else if (name === "held") {
      this.#keepOnly(data);
      this.#start.resolve();
    } else if (name === "dropped" && this.source?.confined && !this.#hasNewEpoch && id.startsWith(this.#epoch)) {
      this.load(this.asked, { isRefill: true }); // A confined caller is never told how many were evicted.
    } else if (name === "dropped" && data.count === null) {
      this.load(this.asked, { isRestart: true }); // The numbers have started again, so none of our rows can be trusted.
    } else if (name === "dropped") {
      this.#onLoss({ unread: data.count });
      this.#update({ missed: this.missed + data.count });
    } else if (name === "degraded") {
      this.#update({ isDegraded: data.degraded });
    }
  }

  #connect({ degraded, ...source }, epoch) {
    // In a container, a service has the same name after a restart.
    const wasAway = this.state === "reconnecting" || (source.instance !== this.source?.instance && !this.#isRenewed);
    const isEmptied = this.#loading.isRestart || (this.state === "reconnecting" && epoch !== this.#epoch);
    const unstored = [...this.rows.values()].filter((row) => !row.number).map((row) => row.id);
    if (wasAway || (isEmptied && !this.isLoaded)) this.#unheard = [...new Set([...this.#unheard, ...unstored])];
    this.#hasNewEpoch = this.#epoch !== null && epoch !== this.#epoch;
    this.#epoch = epoch;
    if (source.instance !== this.source?.instance) {
      // A worker that was never seen beside the last one may have replaced them all.
      this.hasOtherWorkers &&= this.#workers.has(source.instance);
      if (source.scope === "process") this.stats = null;
    }
    if (!this.isLoaded) {
      const { rows, rejections, isRefill } = this.#loading;
      const lost = [...this.rows.values()].filter((row) => row.number && !rows.has(row.id));
      if (isEmptied) this.#onLoss({ rows: lost, isRestart: true });
      this.hasOlder = Boolean(source.database) && rows.size >= source.max_records;
      this.#isOlderKnown = !this.hasOlder;
      Object.assign(this, { rows, rejections, isLoaded: true, generation: this.generation + (isRefill ? 0 : 1) });
    }
    this.#update({ source, state: "live", problem: null, isDegraded: degraded === true, version: this.version + 1 });
  }

  #keepOnly({ numbers, ids }) {
    const held = new Set(ids);
    const isInRange = (number) => numbers.some(([first, last]) => first <= number && number <= last);
    const isHeld = ({ id, number }) => (number ? numbers === null || isInRange(number) : held.has(id));
    const gone = [...this.rows.values()].filter((row) => !isHeld(row));
    // One with no number may only have ended outside the filters.
    this.#onLoss({ rows: gone.filter((row) => row.number) });
    this.remove(gone.map((row) => row.id));
    this.#countUnheard(this.#unheard.splice(0).filter((id) => !this.rows.has(id)));
    if (gone.length && this.hasOlder && !this.oldest) this.load(this.asked, { isRefill: true });
  }

  /** One that has no row may have been stored all the same, outside the filters. */
  async #countUnheard(ids) {
    while (ids.length) {
      const some = ids.splice(0, MAX_FILTERS);
      const found = await getSummaries(some.map((id) => ["id", id])).catch(() => []);
      const inFlight = some.filter((id) => !this.rows.has(id) && !found.some((row) => row.id === id));
      this.#onLoss({ inFlight, isRestart: true });
      this.#onChange();
    }
  }
}
