// A chart of stacked bars or of lines, with axes, which a pointer and the keyboard can read and open.
//
// What it shows is a description, which `table.js` can write out too:
//   label, kind   its name, and "bars" or "lines"
//   series        each a `name` and a `look`
//   columns       in order, each with `from` and `to` on the horizontal axis, a `name`, its `total`, and `cells`, one for
//                 each series or null. A cell has a `value` (null if unknown), a `text`, and a `target` if it leads anywhere.
//   from, to      the ends of that axis, and `ticks(most)` its labels, each an `at` and a `text`
//   unit          `text(value)` for the vertical axis, `isWhole` if it has no fractions, and `top` if that is fixed
// A target has `open()`, the words for that in `action`, and may have an `href`.

import { fill, h, svg } from "../common/dom.js";
import { patterned, point, swatch } from "./series.js";

const MARGIN = { top: 10, right: 8, bottom: 22 };
const CHAR_PX = 6.4;
const TICK_PX = 62;
const WIDEST_BAR_PX = 56;
const REACH_PX = 12;
const TOTAL = -1;
const COLUMN_KEYS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const SERIES_KEYS = { ArrowUp: 1, ArrowDown: -1 };

export class Chart {
  #plot = svg("svg", { role: "slider", tabindex: 0, "aria-valuemin": 1 });
  #cursor = svg("rect", { class: "cursor" });
  #ring = svg("rect", { class: "ring", rx: 2 });
  #reading = h("div.reading", { hidden: true, "aria-hidden": "true" });
  element = h("div.chart", this.#plot, this.#reading);
  #shown = null;
  /** For each column its `left` and `right`, and the box of each mark by its series. */
  #placed = [];
  /** The `column` and `series` that are being read, or null. */
  #at = null;

  constructor() {
    const plot = this.#plot;
    let isReadOnly = false;
    new ResizeObserver(() => this.#draw()).observe(this.element);
    plot.addEventListener("pointermove", (event) => event.pointerType !== "touch" && this.#read(this.#under(event)));
    plot.addEventListener("pointerleave", (event) => event.pointerType !== "touch" && this.#read(null));
    // A finger cannot point without pressing, so its first press on a column only reads it.
    plot.addEventListener("pointerdown", (event) => (isReadOnly = event.pointerType === "touch" && this.#under(event)?.column !== this.#at?.column));
    plot.addEventListener("click", (event) => {
      this.#read(this.#under(event));
      if (!isReadOnly) this.#open();
    });
    plot.addEventListener("focus", () => plot.matches(":focus-visible") && this.#read(this.#at ?? this.#last));
    plot.addEventListener("blur", () => this.#read(null));
    plot.addEventListener("keydown", (event) => this.#press(event));
  }

  show(description) {
    [this.#shown, this.#at, this.#placed] = [description, null, []];
    this.#plot.setAttribute("aria-label", description.label);
    this.#plot.setAttribute("aria-valuemax", description.columns.length);
    this.#draw();
  }

  get #last() {
    return { column: this.#shown.columns.length - 1, series: TOTAL };
  }

  #cellAt({ column, series }) {
    const { total, cells } = this.#shown.columns[column];
    return series === TOTAL ? total : cells[series];
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!this.#shown || !width) return;
    const { kind, columns, from, to, ticks, unit } = this.#shown;
    const values = columns.flatMap(({ total, cells }) => [total, ...cells].map((cell) => cell?.value ?? 0));
    const levels = levelsUpTo(unit.top ?? values.reduce((a, b) => Math.max(a, b), 0), unit.isWhole);
    const left = 10 + CHAR_PX * Math.max(4, ...levels.map((level) => unit.text(level).length));
    const [right, floor] = [width - MARGIN.right, height - MARGIN.bottom];
    const x = (at) => left + ((at - from) / (to - from)) * (right - left);
    const y = (value) => floor - (value / levels.at(-1)) * (floor - MARGIN.top);

    this.#placed = columns.map((column) => ({ left: x(column.from), right: x(column.to), marks: new Map() }));
    setBox(this.#cursor, { y: MARGIN.top, height: floor - MARGIN.top });
    const levelMarks = levels.map((level) => [
      svg("path", { class: level ? "grid" : "floor", d: `M${left} ${Math.round(y(level)) + 0.5}H${right}` }),
      svg("text", { class: "level", x: left - 6, y: y(level) + 4 }, unit.text(level)),
    ]);
    const tickMarks = ticks(Math.max(2, Math.floor((right - left) / TICK_PX))).map(({ at, text }) => [
      svg("path", { class: "floor", d: `M${Math.round(x(at)) + 0.5} ${floor}v4` }),
      svg("text", { class: "tick", x: Math.min(x(at), width - (CHAR_PX * text.length) / 2), y: height - 5 }, text),
    ]);
    fill(this.#plot, this.#cursor, levelMarks, tickMarks, kind === "bars" ? this.#bars(y) : this.#lines(y), this.#ring);
    this.#read(this.#at);
  }

  #bars(y) {
    const { columns, series } = this.#shown;
    return columns.map(({ cells }, column) => {
      const { left, right, marks } = this.#placed[column];
      const width = Math.max(1, Math.min(WIDEST_BAR_PX, 0.8 * (right - left)));
      let below = 0;
      const parts = cells.map((cell, index) => {
        if (!(cell?.value > 0)) return null;
        const height = Math.max(1, y(0) - y(cell.value));
        const box = { x: (left + right - width) / 2, y: y(below) - height, width, height };
        below += cell.value;
        marks.set(index, box);
        return patterned(series[index].look, { class: "part", ...box });
      });
      return svg("g", { class: "column" }, parts);
    });
  }

  /** A line is broken where a column has no value, or where there is no column. */
  #lines(y) {
    const { columns, series } = this.#shown;
    const drawn = [...series.entries(), ...(series.length === 1 ? [] : [[TOTAL, { look: "all" }]])];
    return drawn.map(([index, { look }]) => {
      const valueAt = (column) => (columns[column] && this.#cellAt({ column, series: index })?.value) ?? null;
      let path = "";
      const points = columns.map(({ from }, column) => {
        if (valueAt(column) === null) return null;
        const { left, right, marks } = this.#placed[column];
        const [across, up] = [(left + right) / 2, y(valueAt(column))];
        path += `${valueAt(column - 1) !== null && from - columns[column - 1].to < 0.5 ? "L" : "M"}${across} ${up}`;
        marks.set(index, { x: across - 6, y: up - 6, width: 12, height: 12 });
        return point(look, across, up, right - left < 9 ? 0.6 : 0.9);
      });
      return svg("g", { "data-series": index }, svg("path", { class: "trace", "data-look": look, d: path }), points);
    });
  }

  /** A pointer that is in a column and on none of its marks means the whole of it. */
  #under({ clientX, clientY }) {
    const corner = this.#plot.getBoundingClientRect();
    const [x, y] = [clientX - corner.left, clientY - corner.top];
    const outside = ({ left, right }) => Math.max(left - x, x - right);
    const column = this.#placed.reduce((best, one, index, all) => (outside(one) < outside(all[best]) ? index : best), 0);
    if (!this.#placed.length || outside(this.#placed[column]) > REACH_PX) return null;
    const distance = ([, box]) => Math.abs(box.y + box.height / 2 - y);
    const hits = [...this.#placed[column].marks].filter((mark) => distance(mark) <= mark[1].height / 2);
    return { column, series: hits.sort((a, b) => distance(a) - distance(b))[0]?.[0] ?? TOTAL };
  }

  #press(event) {
    const { key } = event;
    if (event.altKey || event.metaKey || event.ctrlKey || !(COLUMN_KEYS[key] || SERIES_KEYS[key] || key === "Enter")) return;
    event.preventDefault();
    event.stopPropagation();
    if (key === "Enter") return this.#open();
    const { column, series } = this.#at ?? this.#last;
    const next = Math.max(0, Math.min(this.#last.column, column + (COLUMN_KEYS[key] ?? 0)));
    const present = [TOTAL, ...this.#shown.columns[next].cells.flatMap((cell, index) => (cell ? [index] : []))];
    const place = Math.max(0, present.indexOf(series)) + (SERIES_KEYS[key] ?? 0);
    this.#read({ column: next, series: present.at(place % present.length) });
  }

  #open() {
    if (this.#at) this.#cellAt(this.#at).target?.open();
  }

  #read(at) {
    this.#at = at;
    if (!this.#placed.length) return;
    const { columns, series, kind } = this.#shown;
    const told = at ?? this.#last;
    const nameOf = (index) => (index === TOTAL ? "All" : series[index].name);
    this.#plot.setAttribute("aria-valuenow", told.column + 1);
    this.#plot.setAttribute("aria-valuetext", `${columns[told.column].name}, ${nameOf(told.series)}: ${this.#cellAt(told).text}`);
    this.#plot.classList.toggle("leads", Boolean(at && this.#cellAt(at).target));
    this.#reading.hidden = !at;
    for (const line of this.#plot.querySelectorAll("[data-series]")) {
      line.classList.toggle("faded", told.series !== TOTAL && line.dataset.series !== `${told.series}`);
    }

    const { left = 0, right = 0, marks } = this.#placed[at?.column] ?? {};
    setBox(this.#cursor, { x: left, width: right - left });
    setBox(this.#ring, marks?.get(at.series) ?? { width: 0 });
    if (!at) return;

    const { name, total, cells } = columns[at.column];
    const line = (cell, index) =>
      cell && h("p", { "aria-current": index === at.series }, index !== TOTAL && swatch(series[index].look, kind), h("bdi", nameOf(index)), h("span", cell.text));
    fill(this.#reading, h("b", name), cells.map(line).reverse(), series.length !== 1 && line(total, TOTAL), h("small", this.#cellAt(at).target?.action));
    const room = this.element.clientWidth - this.#reading.offsetWidth;
    const beside = left + right < this.element.clientWidth ? right + 8 : left - 8 - this.#reading.offsetWidth;
    this.#reading.style.left = `${Math.max(0, Math.min(room, beside))}px`;
  }
}

function setBox(rect, box) {
  for (const [name, value] of Object.entries(box)) rect.setAttribute(name, value);
}

/** Round values from 0 to at least `top`. */
function levelsUpTo(top, isWhole) {
  const least = Math.max((top || 1) / 4, isWhole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((size) => size >= least && (!isWhole || Number.isInteger(size)));
  return Array.from({ length: Math.ceil((top || 1) / step - 1e-9) + 1 }, (_, index) => index * step);
}
