// The runs or the conversations that match the filters, kept current. The list reads them as it reads the traffic.

import { pageOf } from "../address.js";
import { getJson, request } from "../common/api.js";
import { parseExactly } from "../common/values.js";
import { pageAfter } from "./newer-page.js";
import { Refresher } from "./refresher.js";

const PAGE_SIZE = 100;

export class Groups {
  /** These are as in `Traffic`. */
  rows = new Map();
  version = 0;
  generation = 0;
  asked = [];
  filters = [];
  rejections = [];
  isLoaded = false;
  hasOlder = false;
  oldest = null;
  isIndexing = false;

  #kind;
  #traffic;
  #onChange;
  #refresher = null;
  #stats = null;

  /** The `kind` has a `route`, `read(fetchPage, traffic)`, which resolves to the rows, and `mayChangeSilently(row)`. */
  constructor(kind, traffic, onChange) {
    [this.#kind, this.#traffic, this.#onChange] = [kind, traffic, onChange];
  }

  get state() {
    return this.#traffic.state;
  }

  get source() {
    return this.#traffic.source;
  }

  get isInFile() {
    return this.#traffic.isInFile;
  }

  get isOnePage() {
    return this.hasOlder || pageOf(this.filters) !== null;
  }

  get problem() {
    return this.#refresher?.problem ?? null;
  }

  get isUnsettled() {
    return this.#refresher !== null && (this.#refresher.isUnsettled || this.#isWatched);
  }

  load(filters) {
    this.close();
    Object.assign(this, { asked: filters, filters, rejections: [], isLoaded: false });
    this.#refresher = new Refresher(this.#traffic, (signal) => this.#load(signal), this.#onChange);
  }

  newerPage() {
    return pageAfter(this.filters, PAGE_SIZE, (filters) => getJson(this.#kind.route, filters));
  }

  close() {
    this.#refresher?.close();
    this.#refresher = null;
  }

  /** An age, or an index that is being built, changes them as time passes. They are then asked for with each new stats too. */
  refresh() {
    const { stats } = this.#traffic;
    const changesWithTime = this.isIndexing || this.filters.some(([name]) => name === "since");
    this.#refresher?.refresh((stats !== this.#stats && changesWithTime) || (this.#refresher.isOld && this.#isWatched));
    this.#stats = stats;
  }

  get #isWatched() {
    return [...this.rows.values()].some(this.#kind.mayChangeSilently);
  }

  async #load(signal) {
    let found;
    const fetchPage = async () => {
      found = await this.#fetch(signal);
      return { listed: found.slice(-PAGE_SIZE), isFiltered: this.filters.length > 0 };
    };
    const read = await this.#kind.read(fetchPage, this.#traffic);
    signal.throwIfAborted();
    const rows = new Map(read.map((row) => [row.id, this.#asRow(row)]));
    this.generation += this.isLoaded ? 0 : 1;
    Object.assign(this, { rows, version: this.version + 1, isLoaded: true, hasOlder: found.length > PAGE_SIZE, oldest: found.slice(-PAGE_SIZE)[0] });
  }

  /** A filter that is refused, such as one that is half typed, is left out so that the others still hold. */
  async #fetch(signal) {
    try {
      const response = await request(this.#kind.route, [...this.filters, ["limit", PAGE_SIZE + 1]], { signal });
      this.isIndexing = response.headers.has("x-recorder-indexing");
      return parseExactly(await response.text());
    } catch (error) {
      if (signal.aborted || !this.filters.some(([name]) => name === error.param)) throw error;
      this.filters = this.filters.filter(([name]) => name !== error.param);
      this.rejections.push(error.message);
      return this.#fetch(signal);
    }
  }

  /** The same row while nothing has changed, so that it is not drawn again. */
  #asRow({ live, ...group }) {
    const [old, json] = [this.rows.get(group.id), JSON.stringify(group)];
    if (old?.json === json && old.live === live) return old;
    return { ...group, json, live, duration_ms: (group.ended_at - group.started_at) * 1000 };
  }
}
