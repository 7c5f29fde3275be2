// Finds the searched phrases in the open tab or conversation, as a browser does: marks, a count, and next and previous.
// The marks are ranges, so the text's own nodes stay as they are.

import { button, byId, h, setText } from "../common/dom.js";
import { count } from "../common/format.js";
import { reveal } from "./folding.js";
import { Matches, MAX_MATCHES } from "./matches.js";
import { patch } from "./patch.js";
import { patternFor } from "./pattern.js";
import { bringIntoView } from "./place.js";

// On each side of the current match. The browser updates every range whenever the text changes.
const MARKS = 500;
const SEARCH_AGAIN_MS = 400;

export class Finder {
  pattern = null;
  phrases = [];
  #panel;
  #elsewhere = null;
  #timer = null;
  #view = null;
  #matches = null;
  #number = -1;
  /** For each tab's element: the pattern that was last looked for in it, and the range of its current match. */
  #places = new WeakMap();

  #phrase = h("bdi.phrase");
  #count = h("span", { role: "status" });
  #hints = h("span.hints");
  #steps = [this.#stepButton(-1, "Previous", "↑", "Shift+n"), this.#stepButton(1, "Next", "↓", "n")];
  #bar = h(
    "div.find",
    { role: "group", "aria-label": "Matches", hidden: true },
    this.#phrase,
    this.#count,
    this.#hints,
    this.#steps,
  );

  constructor(panel) {
    this.#panel = panel;
    // Under the text, which therefore stays where it is when the bar comes and goes.
    panel.after(this.#bar);
    byId("search").addEventListener("keydown", (event) => this.#onSearchKey(event));
    document.addEventListener("keydown", (event) => this.#onKey(event));
  }

  get current() {
    return this.#number < 0 ? null : this.#places.get(this.#view).range;
  }

  setPhrases(phrases) {
    if (JSON.stringify(phrases) === JSON.stringify(this.phrases)) return;
    [this.phrases, this.pattern] = [phrases, patternFor(phrases)];
    this.searchAgain();
  }

  /**
   * `view` is the element to look in, or null. Only the first search for a phrase in it moves the reader.
   * Where it is one of several, `elsewhere` has their `noun`, and `links(pattern)` to the others with a match.
   */
  search(view, elsewhere = null) {
    [this.#view, this.#elsewhere] = [view, elsewhere];
    this.#matches = view && this.pattern && new Matches(view, this.pattern);
    const place = this.#places.get(view);
    const isNew = this.#matches && place?.pattern !== this.pattern;
    if (isNew) this.#places.set(view, { pattern: this.pattern, range: null });
    this.#number = isNew ? -1 : (this.#matches?.numberOf(place.range) ?? -1);
    this.#bar.hidden = !this.#matches;
    if (isNew && this.#matches.count) this.#goTo(0);
    else this.#draw();
  }

  searchAgain() {
    this.search(this.#view, this.#elsewhere);
  }

  /** For a text that keeps growing. */
  searchSoon() {
    this.#timer ??= setTimeout(() => {
      this.#timer = null;
      this.searchAgain();
    }, SEARCH_AGAIN_MS);
  }

  #step(steps) {
    this.searchAgain();
    const { count } = this.#matches;
    if (count) this.#goTo(this.#number < 0 && steps < 0 ? count - 1 : (this.#number + steps + count) % count);
  }

  #goTo(number) {
    this.#number = number;
    this.#matches.nodes(number).forEach(reveal);
    this.#places.get(this.#view).range = this.#matches.range(number);
    this.#draw();
    bringIntoView(this.#panel, this.current);
  }

  #draw() {
    const total = this.#matches?.count ?? 0;
    const [from, to] = [Math.max(0, this.#number - MARKS), Math.min(total, this.#number + MARKS)];
    const ranges = Array.from({ length: to - from }, (_, index) => this.#matches.range(from + index));
    CSS.highlights?.set("found", new Highlight(...ranges));
    CSS.highlights?.set(
      "current",
      Object.assign(new Highlight(...(this.current ? [this.current] : [])), { priority: 1 }),
    );
    if (!this.#matches) return;

    const all = count(total) + (total === MAX_MATCHES ? "+" : "");
    const none = this.#elsewhere ? `No matches in this ${this.#elsewhere.noun}` : "No matches";
    const unplaced = total ? `${all} match${total === 1 ? "" : "es"}` : none;
    setText(this.#phrase, this.phrases.join(", "));
    setText(this.#count, this.current ? `${count(this.#number + 1)} of ${all}` : unplaced);
    patch(this.#hints, !total && this.#elsewhere?.links(this.pattern));
    for (const step of this.#steps) step.disabled = !total;
  }

  #stepButton(steps, word, arrow, key) {
    const element = button(".arrow", arrow, () => this.#step(steps));
    return Object.assign(element, { ariaLabel: `${word} match`, title: `${word} match (${key})` });
  }

  /** With no match to go to, Enter is left to move into the list. */
  #onSearchKey(event) {
    if (event.key !== "Enter" || event.isComposing || !this.#view) return;
    const before = this.pattern;
    // What was typed a moment ago is not yet a filter.
    event.target.dispatchEvent(new Event("change"));
    if (!this.#matches?.count) return;
    event.preventDefault();
    event.stopPropagation();
    if (this.pattern === before) this.#step(event.shiftKey ? -1 : 1);
  }

  #onKey(event) {
    const isTyping = event.target.closest("input, select, textarea, dialog");
    const isChord = event.ctrlKey || event.metaKey || event.altKey;
    if (event.key?.toLowerCase() === "n" && this.#matches && !isTyping && !isChord) this.#step(event.shiftKey ? -1 : 1);
  }
}
