// The search box and the menus, as the feed's filters: a list of [name, value] pairs.

import { pageOf } from "../address.js";
import { byId, h, setText } from "../common/dom.js";
import { TimeRange } from "./time-range.js";

const TYPING_MS = 250;
const NAME = String.raw`model|api|state|direction|status|since|until|id|instance|correlation_id|trace_id|run_id|cause|conversation|q|annotation\.[^\s:]+`;
const TERM = new RegExp(String.raw`(?:^|\s)(${NAME}):("(?:[^"\\]|\\.)*"|\S+)`, "gi");
const UNFINISHED = new RegExp(String.raw`(?:^|\s)(${NAME}):("(?:[^"\\]|\\.)*)?$`, "i");
const LOWER_CASE_VALUES = ["api", "state", "direction"];
const IS_FILTER = new RegExp(`^(?:${NAME})$`);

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
    const [, name, quoted] = UNFINISHED.exec(this.#search.value) ?? [];
    const unfinished = quoted ? `Close the quotes to filter by ${name}.` : `Add a value to filter by ${name}.`;
    const hints = [...rejections.map((reason) => `${reason} For now it is left out.`), name && unfinished];
    const hint = hints.find(Boolean) ?? "";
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
    const rest = this.#range.take(filters.filter(([name, value]) => value && IS_FILTER.test(name)));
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

  offerModels(models) {
    const menu = this.#menus[0];
    this.#fillModels([...models, menu.value]);
  }

  get #chosen() {
    const menus = this.#menus.map((menu) => [menu.name, menu.value]);
    return [...menus, ...this.#range.filters, ...readSearch(this.#search.value)].filter(([, value]) => value);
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

/** `name:value` terms are filters, and what is left is one phrase to look for. */
function readSearch(text) {
  const terms = [...text.matchAll(TERM)].map(([, name, value]) => readTerm(name, unquote(value)));
  return [...terms, ["q", text.replace(TERM, "").trim()]];
}

/** A name is in any case, but an annotation's key is the service's own. */
function readTerm(typed, value) {
  const name = typed.replace(/^[^.]+/, (word) => word.toLowerCase());
  return [name, LOWER_CASE_VALUES.includes(name) ? value.toLowerCase() : value];
}

function writeSearch(filters) {
  const phrase = filters.find(([name, value]) => name === "q" && value.search(TERM) < 0);
  const terms = filters.filter((filter) => filter !== phrase).map(([name, value]) => `${name}:${quote(value)}`);
  return [...terms, phrase?.[1] ?? ""].join(" ").trim();
}

const quote = (value) => (/[\s"]/.test(value) ? `"${value.replace(/["\\]/g, "\\$&")}"` : value);
const unquote = (value) => (/^".*"$/.test(value) ? value.slice(1, -1).replace(/\\(.)/g, "$1") : value);
