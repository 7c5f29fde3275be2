// One answer to the overview's question. It asks for one thing at a time, and for nothing twice.
//
// Both ends of the period are fixed before anything is added up. So the answers agree with each other, and with the
// lists that they lead to, however much traffic comes meanwhile.

import { getSummaries, now, request } from "../common/api.js";
import { added, isAnnotation, narrowed, NO_KEY, restOf, rowsOf, seriesOf, valueOf } from "./groups.js";
import { asFilters, browserZone, DAY, readEnds } from "./period.js";

const DAYS_IN_HOURS = { usual: 3, most: 32 };
const LISTED = 10;

export class Report {
  askedAt = now();
  /** The filters in force but for the times, which are `since` (or null) and `until`; and why the rest are not. */
  filters = [];
  since = null;
  until = null;
  rejections = [];
  zone = browserZone();
  /** Why there are no figures, or null. */
  problem = null;
  /** What the charts and the table show, or null until it is all here. */
  figures = null;
  /** By name: `{answer}` or `{problem}` of each of the slow parts that has ended. */
  lists = {};
  /** The workers that answered, where each has its own records. */
  workers = new Set();
  isIndexing = false;

  #closing = new AbortController();
  #onChange;

  /** `by` is a key of the stats or `NO_KEY`, and `step` is "hour", "day" or null. */
  constructor(filters, { by, step }, onChange) {
    this.#onChange = onChange;
    this.#load(filters, by, step).catch((problem) => this.#update({ problem }));
  }

  get isLoading() {
    return !this.problem && !this.figures;
  }

  get isWhole() {
    return this.figures !== null && (!this.figures.total.count || "findings" in this.lists);
  }

  /** The filters that give all of its records. */
  get matching() {
    return [...this.filters, ...asFilters(this)];
  }

  close() {
    this.#closing.abort();
  }

  #update(facts) {
    if (this.#closing.signal.aborted) return;
    Object.assign(this, facts);
    this.#onChange();
  }

  async #load(asked, by, step) {
    const { since, until, others, rejections } = readEnds(asked);
    Object.assign(this, { since, until, filters: others, rejections });
    const newest = await this.#newest();
    // A file may come from a machine whose clock was ahead.
    this.until ??= Math.max(now(), Math.ceil((newest?.started_at ?? 0) * 1000) / 1000);

    const { whole, ...time } = await this.#overTime(step);
    const split = await this.#split(by, time);
    const { total, recorder, models, labels, annotation_keys: annotations } = whole;
    const isStartLost = recorder.evicted > 0 && !(await this.#hasOlder());
    this.#update({ figures: { total, recorder, models, labels, annotations, by, isStartLost, ...time, ...split } });
    if (!total.count) return;

    const lists = { largest: ["runs", ["sort", total.cost === null ? "tokens" : "cost"]], slowest: ["runs", ["sort", "duration_ms"]], findings: ["findings"] };
    for (const [name, [route, ...more]] of Object.entries(lists)) {
      const outcome = await this.#get(route, [...this.matching, ...more, ["limit", LISTED]]).then((answer) => ({ answer }), (problem) => ({ problem }));
      this.#update({ lists: { ...this.lists, [name]: outcome } });
    }
  }

  /** A filter that is refused, such as one that is half typed, is left out so that the others still hold. */
  async #newest() {
    try {
      return (await getSummaries([...this.matching, ["limit", 1]], this.#closing.signal))[0];
    } catch (error) {
      if (!this.filters.some(([name]) => name === error.param)) throw error;
      this.filters = this.filters.filter(([name]) => name !== error.param);
      this.rejections.push(error.message);
      return this.#newest();
    }
  }

  async #hasOlder() {
    if (this.since === null) return false;
    return (await getSummaries([...this.filters, ...asFilters({ since: null, until: this.since }), ["limit", 1]], this.#closing.signal)).length > 0;
  }

  /** With no start, the days that have records tell how long the period is. */
  async #overTime(chosen) {
    const ask = (step) => this.#stats([step], [["keys", "true"]]);
    const inOrder = ({ groups }) => groups.filter((group) => group.since !== null).sort((a, b) => a.since - b.since);
    const byDay = this.since === null ? await ask("day") : null;
    const days = byDay && inOrder(byDay);
    const length = Math.round(days ? ((days.at(-1)?.until ?? 0) - (days[0]?.since ?? 0)) / DAY : (this.until - this.since) / DAY);
    const mayBeHours = length <= DAYS_IN_HOURS.most;
    const step = mayBeHours && (chosen ? chosen === "hour" : length <= DAYS_IN_HOURS.usual) ? "hour" : "day";
    const whole = (step === "day" && byDay) || (await ask(step));
    return { whole, step, mayBeHours, periods: inOrder(whole) };
  }

  /**
   * `rows` for the table, `series` for the charts, and `parts`, which has for each period a total or null for each series.
   * Only the series are asked for over time, so thousands of tenants stay within the server's limit on groups.
   */
  async #split(by, { step, periods }) {
    const unsplit = { rows: [], series: [{ name: "All", look: 0, filters: [] }], parts: periods.map((period) => [period]), splitProblem: null };
    if (by === NO_KEY) return unsplit;
    let rows;
    try {
      rows = rowsOf((await this.#stats([by])).groups, by);
    } catch (error) {
      if (error.param !== "by") throw error;
      return { ...unsplit, splitProblem: error.message };
    }
    const series = seriesOf(rows);
    const [own, other] = [series.filter(({ isOther }) => !isOther), series.find(({ isOther }) => isOther)];
    const questions = other ? [...Map.groupBy(own, ({ value }) => value === null).values()].map((some) => some.flatMap(({ filters }) => filters)) : [[]];
    const groups = [];
    for (const filters of questions) groups.push(...(await this.#stats([step, by], filters)).groups);
    const bySince = Map.groupBy(groups, (group) => group.since);
    const parts = periods.map((period) => {
      const known = own.map(({ value }) => added((bySince.get(period.since) ?? []).filter((group) => valueOf(group, by) === value)));
      return other ? [...known, restOf(period, known, other.total)] : known;
    });
    return { rows, series, parts, splitProblem: null };
  }

  /** A server with no database of zones knows only UTC. */
  async #stats(keys, more = []) {
    try {
      const stats = await this.#get("stats", [...narrowed(this.matching, more), ...keys.map((key) => ["by", key]), ["tz", this.zone]]);
      if (stats.recorder.scope === "process") this.workers.add(stats.recorder.instance);
      return stats;
    } catch (error) {
      if (error.param !== "tz" || this.zone === "UTC") throw error;
      this.zone = "UTC";
      return this.#stats(keys, more);
    }
  }

  /** A number that is an annotation's value stays as it was written, since a filter tells 1.0 from 1. */
  async #get(route, parameters) {
    const response = await request(route, parameters, { signal: this.#closing.signal });
    this.isIndexing ||= response.headers.has("x-recorder-indexing");
    return JSON.parse(await response.text(), (name, value, { source } = {}) => (typeof value === "number" && isAnnotation(name) ? (source ?? `${value}`) : value));
  }
}
