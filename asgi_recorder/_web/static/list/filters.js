// The search box and the menus, as the feed's filters: a list of [name, value] pairs.

import { byId, h } from "../common/dom.js";

const TYPING_MS = 250;
const NAME = String.raw`model|api|state|direction|status|since|id|instance|correlation_id|trace_id|q|annotation\.[^\s:]+`;
const TERM = new RegExp(String.raw`(?:^|\s)(${NAME}):("(?:[^"\\]|\\.)*"|\S+)`, "g");
const IS_FILTER = new RegExp(`^(?:${NAME})$`);

export class FilterBar {
  #search = byId("search");
  #menus = [...byId("filters").querySelectorAll("select")];
  #models = "[]";

  constructor(onChange) {
    let timer;
    const changed = () => {
      clearTimeout(timer);
      onChange();
    };
    this.#search.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(changed, TYPING_MS);
    });
    this.#search.addEventListener("change", changed);
    for (const menu of this.#menus) menu.addEventListener("change", changed);
  }

  get filters() {
    const chosen = this.#menus.map((menu) => [menu.name, menu.value]);
    return [...chosen, ...readSearch(this.#search.value)].filter(([, value]) => value);
  }

  set filters(filters) {
    const rest = filters.filter(([name, value]) => value && IS_FILTER.test(name));
    for (const menu of this.#menus) {
      const index = rest.findIndex(([name]) => name === menu.name);
      const value = rest[index]?.[1] ?? "";
      if (value && menu.name === "model") this.#fillModels([...JSON.parse(this.#models), value]);
      menu.value = value;
      if (menu.selectedIndex < 0) menu.value = "";
      else if (value) rest.splice(index, 1);
    }
    this.#search.value = writeSearch(rest);
  }

  offerModels(models) {
    const menu = this.#menus[0];
    this.#fillModels([...models, menu.value]);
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
  const terms = [...text.matchAll(TERM)].map(([, name, value]) => [name, unquote(value)]);
  return [...terms, ["q", text.replace(TERM, "").trim()]];
}

function writeSearch(filters) {
  const phrase = filters.find(([name, value]) => name === "q" && value.search(TERM) < 0);
  const terms = filters.filter((filter) => filter !== phrase).map(([name, value]) => `${name}:${quote(value)}`);
  return [...terms, phrase?.[1] ?? ""].join(" ").trim();
}

const quote = (value) => (/[\s"]/.test(value) ? `"${value.replace(/["\\]/g, "\\$&")}"` : value);
const unquote = (value) => (/^".*"$/.test(value) ? value.slice(1, -1).replace(/\\(.)/g, "$1") : value);
