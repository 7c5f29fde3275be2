// The list of runs, requests or conversations. Only the rows in view exist as elements, so its cost does not grow with the store.

import { byId, fill, h } from "../common/dom.js";
import { allTokens, cachedShare } from "../common/tokens.js";
import { asNumber } from "../common/values.js";

const ROW_HEIGHT = 48;
const SPARE_ROWS = 6;
const DERIVED = { tokens: allTokens, cached: cachedShare };

export class List {
  #box = byId("list");
  #canvas = byId("rows");
  #headings = [...byId("columns").querySelectorAll("[data-sort]")];
  #rows = [];
  #shown = new Map();
  #kind;
  #sort;
  #longestMs = 1;
  #selected = null;
  #serial = 0;
  #onSelect;

  constructor(onSelect) {
    this.#onSelect = onSelect;
    this.#box.style.setProperty("--row-height", `${ROW_HEIGHT}px`);
    this.#box.addEventListener("scroll", () => this.paint());
    new ResizeObserver(() => this.paint()).observe(this.#box);
    for (const heading of this.#headings) heading.addEventListener("click", () => this.#sortBy(heading.dataset.sort));
  }

  /** `{cells(row, above, below), paint(element, row, longestMs), arrange(sortedRows)}`. It empties the list. */
  set kind(kind) {
    [this.#kind, this.#sort, this.#rows] = [kind, { key: "started_at", sign: -1 }, []];
    this.#box.scrollTop = 0;
    this.#markSort();
    this.paint();
  }

  get selected() {
    return this.#selected;
  }

  /** Rows that come or go above move nothing that is in view, unless the list is at its top. */
  set rows(rows) {
    const top = this.#box.scrollTop;
    const first = Math.floor(top / ROW_HEIGHT);
    const inView = top > 0 ? this.#rows.slice(first, first + this.pageSize + 1) : [];
    this.#rows = this.#kind.arrange(rows.toSorted((a, b) => this.#compare(a, b)));
    this.#canvas.style.height = `${rows.length * ROW_HEIGHT}px`;
    const offset = inView.findIndex((row) => this.#indexOf(row.id) >= 0);
    const moved = offset < 0 ? 0 : this.#indexOf(inView[offset].id) - first - offset;
    if (moved) this.#box.scrollTop = top + moved * ROW_HEIGHT;

    // A column of dashes says nothing, and most services have no prices.
    const hasCosts = rows.some((row) => asNumber(row.cost) !== null);
    byId("traffic").classList.toggle("has-costs", hasCosts);

    // One very slow request should not flatten every other bar.
    const durations = Float64Array.from(rows, (row) => row.duration_ms ?? 0).sort();
    this.#longestMs = durations[Math.floor(durations.length * 0.98)] ?? 1;
  }

  scrollToTop() {
    this.#box.scrollTop = 0;
  }

  select(id) {
    this.#selected = id;
    const top = this.#indexOf(id) * ROW_HEIGHT;
    const box = this.#box;
    if (top >= 0) box.scrollTop = Math.min(top, Math.max(box.scrollTop, top + ROW_HEIGHT - box.clientHeight));
    this.paint();
  }

  /** Selects the row so many steps on, or the first one if none is selected. */
  move(steps) {
    const index = this.#indexOf(this.#selected);
    const target = index < 0 && Number.isFinite(steps) ? 0 : index + steps;
    const row = this.#rows[Math.max(0, Math.min(this.#rows.length - 1, target))];
    if (!row) return;
    if (document.activeElement === document.body) this.focus();
    this.#onSelect(row.id, "walking");
  }

  get isCovered() {
    return getComputedStyle(this.#box).visibility === "hidden";
  }

  get pageSize() {
    return Math.max(1, Math.floor(this.#box.clientHeight / ROW_HEIGHT) - 1);
  }

  focus() {
    this.#box.focus();
  }

  paint() {
    const first = Math.max(0, Math.floor(this.#box.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const rows = this.#rows.slice(first, first + this.pageSize + 2 * SPARE_ROWS + 2);
    const ids = new Set(rows.map((row) => row.id));
    for (const [id, { element }] of this.#shown) {
      if (!ids.has(id) && this.#shown.delete(id)) element.remove();
    }
    rows.forEach((row, offset) => {
      const element = this.#elementOf(row, this.#rows[first + offset - 1], this.#rows[first + offset + 1]);
      if (this.#canvas.children[offset] !== element)
        this.#canvas.insertBefore(element, this.#canvas.children[offset] ?? null);
      element.style.top = `${(first + offset) * ROW_HEIGHT}px`;
      element.setAttribute("aria-selected", row.id === this.#selected);
      element.setAttribute("aria-posinset", first + offset + 1);
      element.setAttribute("aria-setsize", this.#rows.length);
      this.#kind.paint(element, row, this.#longestMs);
    });
    const active = this.#shown.get(this.#selected)?.element;
    if (active) this.#box.setAttribute("aria-activedescendant", active.id);
    else this.#box.removeAttribute("aria-activedescendant");
  }

  #elementOf(row, above, below) {
    if (!this.#shown.has(row.id)) {
      const element = h("div.row.cells", { role: "option", id: `row-${this.#serial++}` });
      element.addEventListener("click", () => this.#onSelect(row.id));
      this.#shown.set(row.id, { element, row: null });
    }
    const shown = this.#shown.get(row.id);
    const runs = [above, below].map((other) => other?.run_id === row.run_id && Boolean(row.run_id)).join();
    if (shown.row !== row || shown.runs !== runs) {
      fill(shown.element, this.#kind.cells(row, above, below)).dataset.state = row.state;
    }
    Object.assign(shown, { row, runs });
    return shown.element;
  }

  #indexOf(id) {
    return id ? this.#rows.findIndex((row) => row.id === id) : -1;
  }

  /** Unknown values go last either way. */
  #compare(a, b) {
    const [x, y] = [a, b].map((row) => asNumber(DERIVED[this.#sort.key]?.(row) ?? row[this.#sort.key]));
    const newerFirst = b.started_at - a.started_at || (b.number ?? 0) - (a.number ?? 0);
    return (x === null) - (y === null) || this.#sort.sign * (x - y) || newerFirst;
  }

  #sortBy(key) {
    this.#sort = { key, sign: key === this.#sort.key ? -this.#sort.sign : -1 };
    this.#markSort();
    this.#box.scrollTop = 0;
    this.rows = this.#rows;
    this.paint();
  }

  #markSort() {
    for (const heading of this.#headings) {
      const order = this.#sort.sign < 0 ? "descending" : "ascending";
      heading.dataset.order = heading.dataset.sort === this.#sort.key ? order : "";
      heading.setAttribute("aria-label", `Sort by ${heading.textContent} ${heading.dataset.order}`.trim());
    }
  }
}
