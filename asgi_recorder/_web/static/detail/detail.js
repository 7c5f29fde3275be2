// One exchange, open beside the list.

import { now } from "../common/api.js";
import { causeOf } from "../common/cause.js";
import { button, byId, h } from "../common/dom.js";
import { Exchange } from "./exchange.js";
import { dayAndClock } from "../common/format.js";
import { patch, update } from "./patch.js";
import { holdingPlace, isHeld } from "./place.js";
import { endpoint, stateName, statusBadge } from "../list/row.js";
import { reply, TABS } from "./tabs.js";
import { showTiming } from "./timing.js";

/** What takes the place of "In flight" when that is no longer known. */
const DOUBTS = { gone: "No longer stored", unheard: "State unknown", failed: "State unknown" };

export class Detail {
  id = null;
  #traffic;
  #onFilter;
  #onRun;
  #panel = byId("panel");
  #tabs = [...byId("tabs").children];
  #tab = "conversation";
  #finder;
  #exchange = null;
  /** By tab: its element, what that was drawn from, and where the reader left it. */
  #views = new Map();
  #drawn = { status: null, liveTurns: null };
  #seenInFlightAt = null;

  /** `onFilter(name, value)` narrows the list, and `onRun(id)` shows an exchange or a request in its run. */
  constructor(traffic, finder, { onFilter, onRun }) {
    [this.#traffic, this.#finder, this.#onFilter, this.#onRun] = [traffic, finder, onFilter, onRun];
    for (const tab of this.#tabs) tab.addEventListener("click", () => this.#choose(tab));
  }

  open(id) {
    if (id === this.id) return;
    this.id = id;
    this.#exchange?.close();
    this.#exchange = id === null ? null : new Exchange(id, this.#traffic, () => this.#draw());
    this.#views.clear();
    this.#seenInFlightAt = null;
    this.#finder.search(null);
    this.#panel.role = "tabpanel";
    if (id === null) this.#panel.replaceChildren();
    else this.#draw();
  }

  /** The id of its row in the list. */
  get rowId() {
    return this.id;
  }

  /** To another tab. */
  move(steps) {
    const tabs = this.#tabs.filter((tab) => !tab.hidden);
    const tab = tabs.at((tabs.findIndex((other) => other.ariaSelected === "true") + steps) % tabs.length);
    if (tabs.includes(document.activeElement)) tab.focus();
    this.#choose(tab);
  }

  focus() {
    this.#panel.focus();
  }

  get isUnsettled() {
    return this.#exchange?.isUnsettled ?? false;
  }

  /** Called whenever the traffic may have changed. */
  paint() {
    const exchange = this.#exchange;
    if (!exchange) return;
    exchange.refresh();
    if (exchange.status !== this.#drawn.status) this.#draw();
    else if (exchange.status === "in_flight") this.#holdingPlace(true, () => this.#drawProgress());
  }

  get #shownTab() {
    return this.#tab === "prompt" && this.#exchange.record?.annotations?.prompt == null ? "conversation" : this.#tab;
  }

  #choose(tab) {
    this.#tab = tab.id.replace("tab-", "");
    this.#draw();
  }

  #draw() {
    const [exchange, name, panel] = [this.#exchange, this.#shownTab, this.#panel];
    const { record, status, liveTurns } = exchange;
    const wasInFlight = this.#drawn.status === "in_flight";
    this.#drawn = { status, liveTurns };
    panel.ariaBusy = String(status === "loading");
    if (!record) {
      this.#drawHead();
      // While it loads, the last exchange stays, so that walking the list does not flash.
      if (status === "failed") patch(panel, h("p.missing", exchange.problem));
      return;
    }

    if (!this.#views.has(name)) this.#views.set(name, { element: h("div"), inputs: [], scrollTop: null });
    const view = this.#views.get(name);
    const change = () => {
      this.#drawHead();
      this.#fill(view, TABS[name]);
    };
    if (view.element.isConnected) {
      this.#holdingPlace(wasInFlight, change);
    } else {
      for (const other of this.#views.values()) if (other.element.isConnected) other.scrollTop = panel.scrollTop;
      panel.replaceChildren(view.element);
      change();
      panel.scrollTop = view.scrollTop ?? (status === "in_flight" && name === "conversation" ? panel.scrollHeight : 0);
    }
    this.#finder.search(view.element, { noun: "tab", links: (pattern) => this.#tabsThatMatch(pattern) });
  }

  #fill(view, tab) {
    const exchange = this.#exchange;
    const { truncated } = exchange.record;
    const inputs = [exchange.status, truncated, ...tab.inputs(exchange)];
    if (inputs.every((input, index) => input === view.inputs[index])) return;
    view.inputs = inputs;
    patch(
      view.element,
      truncated && h("p.warning.cut", "Part of this exchange was too large to keep. The cuts are marked."),
      tab.draw(exchange, this.#onFilter),
      ["gone", "failed"].includes(exchange.status) && h("p.warning", exchange.problem),
    );
  }

  /** Only what moves between two records of an exchange in flight: its clock and its newest text. */
  #drawProgress() {
    this.#drawHead();
    const { liveTurns } = this.#exchange;
    if (liveTurns === this.#drawn.liveTurns || this.#shownTab !== "conversation") return;
    this.#drawn.liveTurns = liveTurns;
    update(this.#panel.querySelector(".reply"), reply(this.#exchange));
    this.#finder.searchSoon();
  }

  #holdingPlace(isGrowing, change) {
    const follows = isGrowing && this.#shownTab === "conversation" && !isHeld(this.#panel, this.#finder.current);
    holdingPlace(this.#panel, follows, change);
  }

  #drawHead() {
    const { summary, record, status } = this.#exchange;
    for (const id of ["shares", "timing", "tabs"]) byId(id).hidden = !summary;
    if (!summary) return patch(byId("title"), h("h2", "Exchange"));
    const isInFlight = summary.state === "in_flight";
    const doubt = (isInFlight || status === "gone") && DOUBTS[status];
    if (isInFlight && !(doubt && this.#seenInFlightAt)) this.#seenInFlightAt = now();
    const isUnknown = isInFlight && doubt;

    const state = summary.state !== "completed" && !isUnknown && stateName(summary);
    const facts = [doubt, state, `${summary.method} ${endpoint(summary)}`, dayAndClock(summary.started_at)];
    const badge = isUnknown ? h("span.badge", "?") : statusBadge(summary);
    const cause = causeOf(summary);
    const toCalls = cause && button(".link", `All calls of ${cause.name}`, () => this.#onFilter("cause", cause.id));
    const toRequest = cause && button(".link.to-request", "Its request", () => this.#onRun(cause.id));
    const lines = [h("p", facts.filter(Boolean).join(" · ")), cause && h("p.cause", toRequest, toCalls)];
    patch(byId("title"), badge, h("h2", h("bdi", summary.tool ?? summary.model)), lines);
    showTiming(byId("timing"), isUnknown ? { ...summary, pausedAt: this.#seenInFlightAt } : summary);

    if (record) byId("tab-prompt").hidden = record.annotations?.prompt == null;
    const shown = `tab-${this.#shownTab}`;
    for (const tab of this.#tabs) {
      Object.assign(tab, { ariaSelected: String(tab.id === shown), tabIndex: tab.id === shown ? 0 : -1 });
    }
    this.#panel.setAttribute("aria-labelledby", shown);
  }

  /** The list's search reads whole bodies, of which a tab may show a part. */
  #tabsThatMatch(pattern) {
    const { record, json } = this.#exchange;
    return this.#tabs
      .filter((tab) => tab.ariaSelected !== "true")
      .filter((tab) =>
        TABS[tab.id.replace("tab-", "")].texts?.(record, json).some((text) => text?.search(pattern) >= 0),
      )
      .map((tab) => button(".link", `Found in ${tab.textContent}`, () => (tab.focus(), this.#choose(tab))));
  }
}
