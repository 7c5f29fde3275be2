// The menu of times, as the filters `since` and `until`: an age, a day, or two moments from a dialog.

import { ask, byId, setText } from "../common/dom.js";
import * as format from "../common/format.js";

const ENDS = ["since", "until"];
const MOMENT = /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?Z$/;

export class TimeRange {
  filters = [];
  #menu = byId("range");
  #chosen = byId("range-chosen");
  #starts = [...this.#menu.options].map((option) => option.value).filter((value) => /^\d|^today$/.test(value));

  constructor(onChange) {
    this.#menu.addEventListener("change", async () => {
      const { value } = this.#menu;
      if (value !== "chosen") this.take(value === "choose" ? await this.#ask() : [["since", value], ["until", value === "yesterday" ? value : ""]]);
      onChange();
    });
    byId("range-dialog").addEventListener("input", checkOrder);
    byId("range-form").addEventListener("submit", (event) => {
      event.preventDefault();
      byId("range-dialog").close("apply");
    });
    this.take([]);
  }

  /** Takes the filters that the menu can show, and returns the others. */
  take(filters) {
    const ends = filters.filter(([name, value]) => ENDS.includes(name) && value);
    const { since, until } = Object.fromEntries(ends);
    const isOffered = ends.length === 1 ? this.#starts.includes(since) : ends.length === 2 && since === "yesterday" && until === since;
    const isChosen = ends.length > 0 && ends.every(([, value]) => MOMENT.test(value) && Date.parse(value));
    this.filters = isOffered || isChosen ? ends : [];
    if (isChosen) {
      setText(this.#chosen, format.span(Date.parse(since) / 1000, Date.parse(until) / 1000));
      this.#menu.append(this.#chosen);
    } else {
      this.#chosen.remove();
    }
    this.#menu.value = isChosen ? "chosen" : isOffered ? since : "";
    this.#menu.title = isChosen ? this.#chosen.textContent : "";
    return filters.filter((filter) => !this.filters.includes(filter));
  }

  /** The dialog is in the browser's time zone, and the filters are in UTC. */
  async #ask() {
    const known = Object.fromEntries(this.filters);
    for (const name of ENDS) byId(`range-${name}`).value = MOMENT.test(known[name]) ? asLocal(known[name]) : "";
    checkOrder();
    if ((await ask(byId("range-dialog"))) !== "apply") return this.filters;
    const given = ENDS.map((name) => [name, byId(`range-${name}`).value]).filter(([, value]) => value);
    return given.map(([name, value]) => [name, new Date(value).toISOString().replace(".000", "")]);
  }
}

function checkOrder() {
  const [since, until] = ENDS.map((name) => byId(`range-${name}`));
  until.setCustomValidity(since.value && until.value && until.value <= since.value ? "The end must be after the start." : "");
}

function asLocal(moment) {
  const date = new Date(moment);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}
