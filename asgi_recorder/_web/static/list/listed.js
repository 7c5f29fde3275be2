// The rows that the user is shown. They follow the traffic, its runs or its conversations, except during a pause.

import { now } from "../common/api.js";
import * as format from "../common/format.js";

const SORT_MS = 250;

export class Listed {
  rows = [];
  /** What the rows were chosen by, and whether more than they match. A search that has not ended changes neither. */
  filters = [];
  isOnePage = false;
  isPaused = false;
  #traffic;
  #ids = new Set();
  #taken = { generation: -1, version: -1, at: -Infinity };
  #hasChanged = false;
  #loss = noLoss();
  /** Rows that came during the pause, and have moved on to an older page. */
  #pagedOut = 0;

  constructor(traffic) {
    this.#traffic = traffic;
  }

  /** Whether time alone will change what is shown. */
  get isUnsettled() {
    return !this.isPaused && (this.#taken.version !== this.#traffic.version || this.rows.some((row) => row.live));
  }

  /** Whether the rows are those of the filters that were last asked for. */
  get isCurrent() {
    return this.#traffic.isLoaded && this.#taken.generation === this.#traffic.generation;
  }

  /** The number of rows that the pause holds back. */
  get heldBack() {
    return this.isPaused ? this.#pagedOut + this.#countUnlisted(this.#traffic.rows.values()) : 0;
  }

  /** Whether a whole page is new, of a source that does not tell what came between. */
  get holdsBackMore() {
    return !this.#pagedOut && this.#traffic.hasOlder && this.heldBack === this.#traffic.rows.size && this.rows.length > 0;
  }

  /** What was lost in a restart or during the last pause, or "". */
  get loss() {
    const { listed, unlisted, others, inFlight, isRestart, isDismissed } = this.#loss;
    const parts = [listed.size && format.plural(listed.size, "listed record")];
    parts.push(unlisted && `${format.plural(unlisted, "record")} not yet listed`);
    parts.push(others && format.plural(others, "record"), inFlight.size && `${format.plural(inFlight.size, "request")} in flight`);
    const what = new Intl.ListFormat("en").format(parts.filter(Boolean));
    if (!what || isDismissed) return "";
    if (!isRestart) return `Lost during the pause, by eviction or deletion: ${what}.`;
    const isShared = this.#traffic.source.scope === "shared";
    const emptied = this.#traffic.isInFile ? "The database was replaced" : "Redis was emptied";
    return `${isShared && (listed.size || unlisted || others) ? emptied : "The service restarted, or another worker answered"}. Lost: ${what}.`;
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
    else if (this.isCurrent && !this.#pagedOut) this.isOnePage &&= this.#traffic.isOnePage;
    const outcome = isReplaced ? "replaced" : this.#hasChanged ? "changed" : null;
    this.#hasChanged = false;
    return outcome;
  }

  notePagedOut(rows) {
    this.#pagedOut += this.#countUnlisted(rows);
  }

  /** One that seemed lost in flight was at another worker. */
  noteFound(id) {
    this.#loss.inFlight.delete(id);
  }

  togglePause() {
    this.isPaused = !this.isPaused;
    if (this.isPaused) this.#loss = noLoss();
    this.#take();
  }

  /** During a pause a lost row keeps its place, and is marked. `others` counts records that this view has no rows for. */
  noteLoss({ rows = [], unread = 0, others = 0, inFlight = [], isRestart = false }) {
    if (!(this.isPaused || isRestart) || !(rows.length || unread || others || inFlight.length)) return;
    if (isRestart && (this.#loss.isDismissed || !(this.isPaused || this.#loss.isRestart))) this.#loss = noLoss();
    const listed = new Set(rows.map((row) => row.id).filter((id) => this.#ids.has(id)));
    for (const id of listed) this.#loss.listed.add(id);
    for (const id of inFlight) this.#loss.inFlight.add(id);
    this.#loss.unlisted += rows.length - listed.size + unread;
    this.#loss.others += others;
    this.#loss.isRestart ||= isRestart;
    const gone = new Set([...listed, ...inFlight]);
    if (gone.size) this.#show(this.rows.map((row) => (gone.has(row.id) ? { ...row, isGone: true } : row)));
  }

  /** What the user has deleted leaves also during a pause, and is no loss. */
  remove(ids) {
    const removed = new Set(ids);
    for (const id of ids) this.#loss.listed.delete(id);
    this.#show(this.rows.filter((row) => !removed.has(row.id)));
  }

  #countUnlisted(rows) {
    return [...rows].filter((row) => !this.#ids.has(row.id)).length;
  }

  #take() {
    const { rows, generation, version, state, isLoaded, filters, isOnePage } = this.#traffic;
    const isStill = this.isPaused || state !== "live";
    const still = (row) => ({ ...row, live: { tail: row.live.tail }, pausedAt: now() });
    [this.#taken, this.#pagedOut] = [{ generation, version, at: performance.now() }, 0];
    if (isLoaded || state === "refused") Object.assign(this, { filters, isOnePage });
    this.#show([...rows.values()].map((row) => (row.live && isStill ? still(row) : row)));
  }

  #show(rows) {
    [this.rows, this.#ids, this.#hasChanged] = [rows, new Set(rows.map((row) => row.id)), true];
  }
}

const noLoss = () => ({ listed: new Set(), unlisted: 0, others: 0, inFlight: new Set(), isRestart: false, isDismissed: false });
