// Moves the list through a long history, a page at a time.

import { pageOf, withoutPage } from "../address.js";
import { byId, setText } from "../common/dom.js";
import * as format from "../common/format.js";

export class Pager {
  /** For each page that was reached by "Older", the one that led to it. The feed only pages backwards. */
  #newer = new Map();
  #source = null;

  /** `onMove(filters)` is to show another page. */
  constructor(onMove) {
    const move = (page) => onMove([...withoutPage(this.#source.asked), ...(page ? [["before", page]] : [])]);
    byId("newest-page").addEventListener("click", () => move(null));
    byId("newer-page").addEventListener("click", () => this.#canGoNewer && move(this.#newer.get(this.#page)));
    byId("older-page").addEventListener("click", () => {
      if (!this.#canGoOlder) return;
      this.#newer.set(this.#source.oldest.id, this.#page);
      move(this.#source.oldest.id);
    });
  }

  /** `source` is the traffic or its conversations, and `rows` are those that are listed. */
  paint(source, rows) {
    this.#source = source;
    if (source.isLoaded) byId("pager").hidden = !this.#page && !source.hasOlder;
    if (byId("pager").hidden) return;
    // Not `disabled`, which would take the focus from a button that has just been pressed.
    byId("newest-page").ariaDisabled = !this.#page;
    byId("newer-page").ariaDisabled = !this.#canGoNewer;
    byId("older-page").ariaDisabled = !this.#canGoOlder;
    const times = Float64Array.from(rows, (row) => row.started_at).sort();
    setText(byId("page-span"), times.length ? format.span(times[0], times.at(-1)) : "");
  }

  get #page() {
    return pageOf(this.#source.filters);
  }

  get #canGoNewer() {
    return this.#newer.has(this.#page);
  }

  get #canGoOlder() {
    return this.#source.isLoaded && this.#source.hasOlder && Boolean(this.#source.oldest);
  }
}
