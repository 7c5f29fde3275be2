// The search box and the menus, as the feed's filters: a list of [name, value] pairs.

import { pageOf } from "../address.js";
import { byId, h, setText } from "../common/dom.js";
import { isFilter, isSet, readSearch, unfinishedHint, writeSearch } from "./search.js";
import { TimeRange } from "./time-range.js";

const TYPING_MS = 250;

export class FilterBar {
  #search = byId("search");
  #menus = [...byId("filters").querySelectorAll("select[name]")];
  #models = "[]";
  #range;
  /** The filter `before`, which goes when the others change. */
  #page = { filters: [], isFor: "" };

  /** `onChange(run)` gets the same `run` for all that is typed until the user presses Enter or leaves the box. */
  constructor(onChange) {
    let timer;
    let run = Math.random();
    const changed = () => {
      clearTimeout(timer);
      onChange(run);
    };
    this.#search.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(changed, TYPING_MS);
    });
    this.#search.addEventListener("change", () => {
      changed();
      run = Math.random();
    });
    for (const menu of this.#menus) menu.addEventListener("change", () => onChange());
    this.#range = new TimeRange(() => onChange());
  }

  /** `rejections` are the feed's reasons for refusing filters. */
  showHint(rejections) {
    const hint = rejections.length ? `${rejections[0]} For now it is left out.` : unfinishedHint(this.#search.value);
    byId("bad-filter").hidden = !hint;
    setText(byId("bad-filter"), hint);
    this.#search.setAttribute("aria-invalid", rejections.length > 0);
  }

  get filters() {
    const chosen = this.#chosen;
    if (JSON.stringify(chosen) !== this.#page.isFor) this.#page.filters = [];
    return [...chosen, ...this.#page.filters];
  }

  set filters(filters) {
    const rest = this.#range.take(filters.filter((filter) => isSet(filter) && isFilter(filter[0])));
    for (const menu of this.#menus) {
      const index = rest.findIndex(([name]) => name === menu.name);
      const value = rest[index]?.[1] ?? "";
      if (value && menu.name === "model") this.#fillModels([...JSON.parse(this.#models), value]);
      menu.value = value;
      if (menu.selectedIndex < 0) menu.value = "";
      else if (value) rest.splice(index, 1);
    }
    this.#search.value = writeSearch(rest);
    const page = pageOf(filters);
    this.#page = { filters: page ? [["before", page]] : [], isFor: JSON.stringify(this.#chosen) };
  }

  /** They stay in the box, where the user may still be typing. */
  replacePhrase(filters) {
    const typed = readSearch(this.#search.value);
    this.#search.value = writeSearch(typed.toSpliced(typed.findLastIndex(([name]) => name === "q"), 1, ...filters));
  }

  offerModels(models) {
    const menu = this.#menus[0];
    this.#fillModels([...models, menu.value]);
  }

  get #chosen() {
    const menus = this.#menus.map((menu) => [menu.name, menu.value]);
    return [...menus, ...this.#range.filters, ...readSearch(this.#search.value)].filter(isSet);
  }

  #fillModels(models) {
    const menu = this.#menus[0];
    const names = [...new Set(models)].filter(Boolean).sort();
    if (JSON.stringify(names) === this.#models) return;
    this.#models = JSON.stringify(names);
    const chosen = menu.value;
    menu.replaceChildren(menu.options[0], ...names.map((name) => h("option", { value: name }, name)));
    menu.value = chosen;
  }
}
