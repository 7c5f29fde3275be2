// Moves the list through a long history, a page at a time.

import { pageOf, withoutPage } from "../address.js";
import { explain } from "../common/api.js";
import { toast } from "../common/clipboard.js";
import { byId, setText } from "../common/dom.js";
import * as format from "../common/format.js";

export class Pager {
  #source = null;

  /** `onMove(filters)` is to show another page. */
  constructor(onMove) {
    const move = (page) => onMove([...withoutPage(this.#source.asked), ...(page ? [["before", page]] : [])]);
    byId("newest-page").addEventListener("click", () => move(null));
    byId("older-page").addEventListener("click", () => this.#canGoOlder && move(this.#source.oldest.id));
    byId("newer-page").addEventListener("click", async () => {
      const [source, { asked }] = [this.#source, this.#source];
      try {
        const page = this.#page && (await source.newerPage());
        if (source === this.#source && asked === source.asked) move(page);
      } catch (error) {
        toast(explain(error));
      }
    });
  }

  /** `source` is the traffic, its runs or its conversations, and `rows` are those that are listed. */
  paint(source, rows) {
    this.#source = source;
    if (source.isLoaded) byId("pager").hidden = !this.#page && !source.hasOlder;
    if (byId("pager").hidden) return;
    // Not `disabled`, which would take the focus from a button that has just been pressed.
    byId("newest-page").ariaDisabled = !this.#page;
    byId("newer-page").ariaDisabled = !this.#page;
    byId("older-page").ariaDisabled = !this.#canGoOlder;
    const times = Float64Array.from(rows, (row) => row.started_at).sort();
    setText(byId("page-span"), times.length ? format.span(times[0], times.at(-1)) : "");
  }

  get #page() {
    return pageOf(this.#source.filters);
  }

  get #canGoOlder() {
    return this.#source.isLoaded && this.#source.hasOlder && Boolean(this.#source.oldest);
  }
}
