// What is known of the open conversation, kept current. Steps are only ever added, so nothing moves under a reader.

import { checkedId, getJson, linesOf, request } from "../common/api.js";
import { Exchange } from "../detail/exchange.js";
import { Refresher } from "../feed/refresher.js";
import { unstored } from "../feed/unstored.js";

export class Conversation {
  /** The list's id for it, which changes when its first exchange is evicted. */
  id;
  title = null;
  /** Of its stored exchanges, as the feed last gave them. */
  totals = null;
  /** Goes up whenever the steps change. */
  version = 0;
  /** Until its first load has ended. The steps so far can be read meanwhile. */
  isArriving = true;
  #opened;
  #stored = new Map();
  #unstored = new Map();
  #seen = new Set();
  #trafficVersion = null;
  #traffic;
  #onChange;
  #refresher;

  /** `id` is that of any of its exchanges. */
  constructor(id, traffic, onChange) {
    [this.id, this.#opened, this.#traffic, this.#onChange] = [id, id, traffic, onChange];
    this.#refresher = new Refresher(traffic, (signal) => this.#load(signal).finally(() => this.#arrive()), onChange);
  }

  /** Its exchanges, each with its changes. A stored one has its new `turns`, and one in flight an `exchange`. */
  get steps() {
    return [...this.#stored.values(), ...this.#unstored.values()];
  }

  /** An exchange by which the service still knows it, if any. */
  get storedId() {
    const stored = [...this.#stored.values()].filter((step) => !step.isGone);
    return (stored.find((step) => step.id === this.totals.last_id) ?? stored.at(-1))?.id;
  }

  get problem() {
    return this.#refresher.problem;
  }

  get isUnsettled() {
    return this.#refresher.isUnsettled || this.#unstored.size > 0;
  }

  close() {
    this.#refresher.close();
    for (const step of this.#unstored.values()) step.exchange.close();
  }

  /** Called whenever the traffic may have changed. */
  refresh() {
    if (this.#trafficVersion !== this.#traffic.version) this.#markGone();
    this.#refresher.refresh();
    for (const step of this.#unstored.values()) step.exchange.refresh();
  }

  #arrive() {
    if (this.isArriving) this.version += 1;
    this.isArriving = false;
  }

  /** The traffic has no filters in this view, so a record that leaves it has left the store, or its newest page. */
  #markGone() {
    const { rows, version } = this.#traffic;
    this.#trafficVersion = version;
    for (const [id, step] of this.#stored) {
      if (rows.has(id)) this.#seen.add(id);
      else if (this.#seen.has(id) && !step.isGone && this.#traffic.isOnOlderPage(step)) this.#seen.delete(id);
      const isGone = this.#seen.has(id) && !rows.has(id);
      if (isGone === Boolean(step.isGone)) continue;
      this.#stored.set(id, { ...step, isGone });
      this.version += 1;
    }
  }

  async #load(signal) {
    // In this order, one that ends meanwhile is in at least one of the two.
    const coming = await unstored(this.#traffic);
    if (!this.#stored.size) await this.#loadFirst(signal);
    else if (this.storedId) await this.#loadMore(this.storedId, signal);
    signal.throwIfAborted();

    const isOurs = ({ id, previous_id }) => !this.#stored.has(id) && (id === this.#opened || this.#stored.has(previous_id));
    const ours = new Map(coming.filter(isOurs).map((row) => [row.id, row]));
    for (const [id, step] of this.#unstored) {
      if (ours.has(id)) continue;
      step.exchange.close();
      this.#unstored.delete(id);
      this.version += 1;
    }
    for (const [id, row] of ours) {
      if (this.#unstored.has(id)) continue;
      this.#unstored.set(id, { ...row, exchange: new Exchange(id, this.#traffic, this.#onChange) });
      this.version += 1;
    }
  }

  /** An exchange that is not stored yet leads to the conversation of the one that it continues. */
  async #loadFirst(signal) {
    const id = checkedId(this.#opened);
    const row = this.#traffic.rows.get(id);
    try {
      if (!row || row.number) return await this.#read(id, [], signal);
    } catch (error) {
      if (error.status !== 404) throw error;
    }
    const { previous_id: previous } = await getJson(`${id}/changes`, [], signal);
    if (previous) await this.#read(previous, [], signal);
  }

  async #loadMore(id, signal) {
    const { count } = await this.#read(id, [["after", id]], signal);
    // A branch that began earlier and ended later does not come after the newest exchange.
    const known = [...this.#stored.values()].filter((step) => !step.isGone).length;
    if (count > known) await this.#read(id, [], signal);
  }

  /** The reply has the totals on its first line, and then an exchange on each. Resolves to the totals. */
  async #read(id, parameters, signal) {
    const response = await request(`conversations/${id}`, [["turns", "true"], ...parameters], { signal });
    let totals = null;
    for await (const lines of linesOf(response)) {
      if (!lines.length) continue;
      totals ??= JSON.parse(`${lines.shift()}]}`);
      const exchanges = lines.map((line) => JSON.parse(line.replace(/,$/, "")));
      this.#take(totals, exchanges);
    }
    return totals;
  }

  #take(totals, exchanges) {
    if (JSON.stringify(totals) !== JSON.stringify(this.totals)) this.version += 1;
    [this.id, this.totals] = [totals.id, totals];
    this.title ??= totals.title;
    for (const step of exchanges.filter((step) => !this.#stored.has(step.id))) {
      this.#stored.set(step.id, step);
      this.version += 1;
    }
    this.#markGone();
    if (this.isArriving) this.#onChange();
  }
}
