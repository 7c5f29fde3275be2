// Which of a run's conversations have the searched phrases. The page itself finds them only in the one that it shows.

import { getJson } from "../common/api.js";

export class Found {
  /** The ids of those conversations. */
  ids = new Set();
  #asked = null;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** Asks again only for other phrases, another run or more conversations. */
  async refresh(run, phrases) {
    const asked = JSON.stringify([run.id, run.conversations.length, phrases]);
    if (asked === this.#asked) return;
    [this.#asked, this.ids] = [asked, new Set()];
    if (!phrases.length || run.conversations.length < 2) return;
    const found = await getJson("conversations", [["run_id", run.id], ...phrases.map((phrase) => ["q", phrase])]).catch(() => []);
    if (asked !== this.#asked) return;
    this.ids = new Set(found.map(({ id }) => id));
    this.#onChange();
  }
}
