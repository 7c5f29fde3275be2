// The rows that the user is shown. They follow the traffic or its conversations, except during a pause.

import { now } from "../common/api.js";
import * as format from "../common/format.js";

const SORT_MS = 250;

export class Listed {
  rows = [];
  isPaused = false;
  #traffic;
  #ids = new Set();
  #taken = { generation: -1, version: -1, at: -Infinity };
  #hasChanged = false;
  #loss = noLoss();

  constructor(traffic) {
    this.#traffic = traffic;
  }

  /** Whether time alone will change what is shown. */
  get isUnsettled() {
    return !this.isPaused && (this.#taken.version !== this.#traffic.version || this.rows.some((row) => row.live));
  }

  /** The number of rows that the pause holds back. */
  get heldBack() {
    return this.isPaused ? [...this.#traffic.rows.keys()].filter((id) => !this.#ids.has(id)).length : 0;
  }

  /** What was lost in a restart or during the last pause, or "". */
  get loss() {
    const { listed, unlisted, isRestart, isDismissed } = this.#loss;
    const parts = [listed.size && format.plural(listed.size, "listed record")];
    parts.push(unlisted && `${format.plural(unlisted, "record")} not yet listed`);
    const what = parts.filter(Boolean).join(" and ");
    if (!what || isDismissed) return "";
    if (!isRestart) return `Lost during the pause, by eviction or deletion: ${what}.`;
    const isShared = this.#traffic.source.scope === "shared";
    const emptied = this.#traffic.isInFile ? "The database was replaced" : "Redis was emptied";
    return `${isShared ? emptied : "The service restarted, or another worker answered"}. Lost: ${what}.`;
  }

  dismissLoss() {
    this.#loss.isDismissed = true;
  }

  /** Returns "replaced" if the rows are now those of other filters, "changed", or null. */
  update() {
    const { generation, version } = this.#traffic;
    const isReplaced = generation !== this.#taken.generation;
    const isDue = !this.isPaused && version !== this.#taken.version && performance.now() - this.#taken.at > SORT_MS;
    if (isReplaced || isDue) this.#take();
    const outcome = isReplaced ? "replaced" : this.#hasChanged ? "changed" : null;
    this.#hasChanged = false;
    return outcome;
  }

  togglePause() {
    this.isPaused = !this.isPaused;
    if (this.isPaused) this.#loss = noLoss();
    this.#take();
  }

  /** During a pause a lost row keeps its place, and is marked. */
  noteLoss({ rows = [], unread = 0, isRestart = false }) {
    if (!(this.isPaused || isRestart) || !(rows.length || unread)) return;
    if (!this.isPaused || (isRestart && this.#loss.isDismissed)) this.#loss = noLoss();
    const listed = new Set(rows.map((row) => row.id).filter((id) => this.#ids.has(id)));
    for (const id of listed) this.#loss.listed.add(id);
    this.#loss.unlisted += rows.length - listed.size + unread;
    this.#loss.isRestart ||= isRestart;
    if (listed.size) this.#show(this.rows.map((row) => (listed.has(row.id) ? { ...row, isGone: true } : row)));
  }

  /** What the user has deleted leaves also during a pause, and is no loss. */
  remove(ids) {
    const removed = new Set(ids);
    for (const id of ids) this.#loss.listed.delete(id);
    this.#show(this.rows.filter((row) => !removed.has(row.id)));
  }

  #take() {
    const { rows, generation, version, state } = this.#traffic;
    const isStill = this.isPaused || state !== "live";
    const still = (row) => ({ ...row, live: { tail: row.live.tail }, pausedAt: now() });
    this.#taken = { generation, version, at: performance.now() };
    this.#show([...rows.values()].map((row) => (row.live && isStill ? still(row) : row)));
  }

  #show(rows) {
    [this.rows, this.#ids, this.#hasChanged] = [rows, new Set(rows.map((row) => row.id)), true];
  }
}

const noLoss = () => ({ listed: new Set(), unlisted: 0, isRestart: false, isDismissed: false });
