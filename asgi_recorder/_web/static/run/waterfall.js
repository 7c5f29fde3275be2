// The lines of a run on one time axis. Only those in view exist as elements, and the tree itself keeps the focus.

import { byId, fill, h, icon } from "../common/dom.js";
import * as format from "../common/format.js";
import { inAndOut } from "../common/tokens.js";
import { asNumber } from "../common/values.js";
import { update } from "../detail/patch.js";
import { shortCost } from "../list/row.js";
import { isFailure, isTimed } from "./tree.js";
import { errorText, requestName, tagsOf } from "./words.js";

const SPARE_LINES = 20;
const PX_PER_TICK = 56;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400];
const TICKS_MS = [1, 2, 5, 10, 20, 50, 100, 200, 500, ...TICK_SECONDS.map((seconds) => seconds * 1000)];
const KINDS = { request: "Request", model: "Model call", tool: "Tool" };

export class Waterfall {
  #box = byId("tree");
  #canvas = byId("lines");
  #all = [];
  /** Those that no closed line hides. */
  #lines = [];
  #closed = new Set();
  #totalMs = 1;
  #chosen = null;
  #read = null;
  /** By key: a line's element, and what that was drawn from. */
  #drawn = new Map();
  #serial = 0;
  #onChoose;

  /** `onEnter()` is to move into the reading view. */
  constructor({ onChoose, onEnter }) {
    this.#onChoose = onChoose;
    this.#box.addEventListener("scroll", () => this.#paint());
    new ResizeObserver(() => (this.#drawAxis(), this.#paint())).observe(this.#box);
    this.#box.addEventListener("keydown", (event) => {
      const action = event.key === "Enter" ? onEnter : this.#actionFor(event.key);
      if (!action || event.altKey || event.metaKey || event.ctrlKey) return;
      event.preventDefault();
      event.stopPropagation();
      action();
    });
  }

  /** For another run. */
  clear() {
    [this.#all, this.#lines, this.#closed, this.#chosen, this.#read] = [[], [], new Set(), null, null];
    this.#layOut();
  }

  /** Lines that come above move nothing that is in view. One who has scrolled to the end stays there. */
  show(lines, totalMs) {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    const first = Math.floor(scrollTop / this.#lineHeight);
    const anchor = scrollTop > 0 && this.#lines[first];
    [this.#all, this.#totalMs] = [lines, totalMs || 1];
    this.#layOut();
    const moved = anchor && this.#indexOf(anchor.key) >= 0 ? this.#indexOf(anchor.key) - first : 0;
    if (anchor && scrollHeight - scrollTop - clientHeight < 2) this.#box.scrollTop = this.#box.scrollHeight;
    else if (moved) this.#box.scrollTop = scrollTop + moved * this.#lineHeight;
    this.#drawAxis();
    this.#paint();
  }

  /** Marks a line as chosen, and brings it into view. */
  choose(line) {
    this.#chosen = line.key;
    for (let above = line.parent; above; above = above.parent) this.#closed.delete(above.key);
    this.#layOut();
    const [box, height] = [this.#box, this.#lineHeight];
    const top = this.#indexOf(line.key) * height;
    const margin = box.clientHeight > 3 * height ? height / 2 : 0;
    box.scrollTop = Math.min(top - margin, Math.max(box.scrollTop, top + height + margin - box.clientHeight));
    this.#paint();
  }

  /** The key of the line that the reading view is at. */
  set read(key) {
    this.#read = key;
    this.#paint();
  }

  move(steps) {
    const line = this.#lines[Math.max(0, Math.min(this.#lines.length - 1, this.#indexOf(this.#chosen) + steps))];
    if (line) this.#onChoose(line);
  }

  focus() {
    this.#box.focus();
  }

  get #lineHeight() {
    return parseFloat(getComputedStyle(this.#box).getPropertyValue("--line-height"));
  }

  #indexOf(key) {
    return this.#lines.findIndex((line) => line.key === key);
  }

  #actionFor(key) {
    const page = Math.max(1, Math.floor(this.#box.clientHeight / this.#lineHeight) - 1);
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[key];
    if (steps) return () => this.move(steps);
    const line = this.#lines[this.#indexOf(this.#chosen)];
    if (!line) return null;
    const isOpen = line.children.length > 0 && !this.#closed.has(line.key);
    if (key === "ArrowLeft") return () => (isOpen ? this.#toggle(line) : line.depth > 0 && this.#onChoose(line.parent));
    return key === "ArrowRight" && line.children.length > 0 && (() => (isOpen ? this.move(1) : this.#toggle(line)));
  }

  #toggle(line) {
    if (!this.#closed.delete(line.key)) this.#closed.add(line.key);
    this.#layOut();
    if (this.#indexOf(this.#chosen) < 0) this.#onChoose(line);
    this.#paint();
  }

  #layOut() {
    const isShown = ({ parent }) => !parent || (!this.#closed.has(parent.key) && isShown(parent));
    this.#lines = this.#all.filter(isShown);
    this.#canvas.style.setProperty("--count", this.#lines.length);
    if (!this.#lines.length) this.#paint();
  }

  #drawAxis() {
    const axis = byId("axis");
    const least = (this.#totalMs * PX_PER_TICK) / (axis.clientWidth || PX_PER_TICK);
    const step = TICKS_MS.find((ms) => ms >= least) ?? Math.ceil(least / TICKS_MS.at(-1)) * TICKS_MS.at(-1);
    // A label needs room after its tick.
    const count = this.#all.length ? Math.max(1, Math.ceil((this.#totalMs - 0.8 * least) / step)) : 0;
    fill(axis, Array.from({ length: count }, (_, index) => h("span", tickText(index * step))));
    byId("waterfall").style.setProperty("--tick", this.#share(step));
  }

  #share(ms) {
    return `${Math.max(0, Math.min(100, (100 * ms) / this.#totalMs))}%`;
  }

  #paint() {
    const [box, height] = [this.#box, this.#lineHeight];
    const from = Math.floor(box.scrollTop / height) - SPARE_LINES;
    const to = from + box.clientHeight / height + 2 * SPARE_LINES;
    const wanted = [...this.#lines.entries()].filter(([index, { key }]) => (index >= from && index <= to) || key === this.#chosen);
    const keys = new Set(wanted.map(([, line]) => line.key));
    for (const [key, { element }] of this.#drawn) if (!keys.has(key) && this.#drawn.delete(key)) element.remove();
    let next = this.#canvas.firstChild;
    for (const [index, line] of wanted) {
      const element = this.#elementOf(line);
      element.style.setProperty("--index", index);
      element.ariaSelected = line.key === this.#chosen;
      element.ariaCurrent = line.key === this.#read ? "location" : null;
      element.ariaExpanded = line.children.length ? !this.#closed.has(line.key) : null;
      if (element === next) next = next.nextSibling;
      else this.#canvas.insertBefore(element, next);
    }
    const active = this.#drawn.get(this.#chosen)?.element;
    if (active) box.setAttribute("aria-activedescendant", active.id);
    else box.removeAttribute("aria-activedescendant");
  }

  /** An element is changed in place, since a click that began on a replaced one would be lost. */
  #elementOf(line) {
    const old = this.#drawn.get(line.key);
    if (old?.line === line) return old.element;
    const fresh = this.#lineView(line, old?.element.id ?? `line-${this.#serial++}`);
    const element = old ? update(old.element, fresh) : fresh;
    this.#drawn.set(line.key, { line, element });
    return element;
  }

  #lineView(line, id) {
    const { kind, item, depth, children, parent } = line;
    const [name, detail] = namesOf(line);
    const state = isFailure(line) && item.state !== "disconnected" ? "failed" : item.state;
    const place = { "aria-level": depth + 1, "aria-setsize": parent.children.length, "aria-posinset": parent.children.indexOf(line) + 1 };
    const element = h(
      "div.line",
      { id, role: "treeitem", "data-kind": kind, "data-state": state, ...place },
      h(
        "span.label",
        h("span.twisty", children.length > 0 && icon("chevron")),
        icon(kind),
        KINDS[kind] && h("span.unseen", `${KINDS[kind]} `),
        h("bdi.name", name),
        tagsOf(line),
        h("bdi.detail", detail),
      ),
      h("span.track", line.length !== null && this.#bar(line)),
      h("span.took", format.duration(isTimed(line) ? line.length : null)),
      h("span.paid", shortCost(item)),
    );
    element.style.setProperty("--depth", depth);
    element.onclick = ({ target }) => (children.length && target.closest(".twisty") ? this.#toggle(line) : this.#onChoose(line));
    return element;
  }

  #bar({ item, start, length }) {
    const bar = h("span.span");
    bar.style.setProperty("--start", this.#share(start));
    bar.style.setProperty("--length", this.#share(length));
    if (asNumber(item.ttft_ms) && length) bar.style.setProperty("--waited", `${(100 * item.ttft_ms) / length}%`);
    return bar;
  }
}

/** A line's name, and what follows it where there is room. */
function namesOf({ kind, item, asksAnew }) {
  if (kind === "request") return [requestName(item), item.error && errorText(item.error)];
  if (kind === "agent") return ["Sub-agent", item.title];
  if (kind === "tool") return [item.name || "A tool", item.arguments];
  return [item.name, item.error || (asksAnew && item.title) || (item.tokens?.input != null && `${inAndOut(item)} tokens`)];
}

function tickText(ms) {
  if (ms < 1000) return ms ? `${ms} ms` : "0";
  const [size, unit] = ms >= 3_600_000 && ms % 1_800_000 === 0 ? [3_600_000, "h"] : ms >= 60_000 && ms % 30_000 === 0 ? [60_000, "min"] : [1000, "s"];
  return `${ms / size} ${unit}`;
}
