// One exchange, open beside the list. This is the only place that asks for bodies.

import { explain, getExchange } from "../common/api.js";
import { byId, fill, h } from "../common/dom.js";
import { clock } from "../common/format.js";
import { highlight } from "./highlight.js";
import { endpoint, stateName, statusBadge } from "../list/row.js";
import { detailsTab, promptTab, requestTab, responseTab } from "./tabs.js";
import { showTiming } from "./timing.js";
import { LiveView, replyView, requestView } from "./transcript.js";

// An exchange in flight is asked for again: often where its deltas cannot tell the whole text, else seldom.
const CATCH_UP_MS = 400;
const REFRESH_MS = 2000;
const NEAR_END_PX = 40;

export class Detail {
  id = null;
  #traffic;
  #onFilter;
  #panel = byId("panel");
  #tabs = [...byId("tabs").children];
  #tab = "conversation";
  #record = null;
  #turns = [];
  #problem = null;
  #loading = null;
  #loadedAt = 0;
  #reply = h("div.reply");
  #liveView = null;

  constructor(traffic, onFilter) {
    this.#traffic = traffic;
    this.#onFilter = onFilter;
    for (const tab of this.#tabs) tab.addEventListener("click", () => this.#choose(tab));
  }

  open(id) {
    if (id === this.id) return;
    this.#loading?.abort();
    this.id = id;
    this.#record = this.#problem = this.#loading = this.#liveView = null;
    byId("detail").hidden = id === null;
    document.body.classList.toggle("has-detail", id !== null);
    if (id === null) return this.#panel.replaceChildren();
    this.#drawHead(this.#traffic.rows.get(id));
    this.#load();
  }

  moveTab(steps) {
    const tabs = this.#tabs.filter((tab) => !tab.hidden);
    const tab = tabs.at((tabs.findIndex((other) => other.ariaSelected === "true") + steps) % tabs.length);
    if (tabs.includes(document.activeElement)) tab.focus();
    this.#choose(tab);
  }

  focus() {
    this.#panel.focus();
  }

  get isUnsettled() {
    return this.#problem !== null || this.#record?.state === "in_flight";
  }

  /** Called whenever the traffic may have changed. */
  paint() {
    if (this.id === null) return;
    const row = this.#traffic.rows.get(this.id);
    const isLive = this.#record?.state === "in_flight" && this.#problem?.status !== 404;
    if (!this.#loading && this.#traffic.state === "live" && this.#isStale(row, isLive)) this.#load();
    if (!isLive) return;
    showTiming(byId("timing"), this.#record);
    this.#keepingTheEnd(() => {
      if (this.#wholeText && this.#liveView?.live !== this.#wholeText) this.#drawReply();
      this.#liveView?.paint();
    });
  }

  highlight() {
    const phrases = this.#traffic.filters.filter(([name]) => name === "q").map(([, phrase]) => phrase);
    const match = highlight(this.#panel, phrases)?.getBoundingClientRect();
    const { top, bottom, height } = this.#panel.getBoundingClientRect();
    if (match?.bottom > bottom) this.#panel.scrollTop += match.top - top - height / 3;
  }

  #isStale(row, isLive) {
    const age = performance.now() - this.#loadedAt;
    if (this.#problem?.status === 401) return age > CATCH_UP_MS;
    if (this.#problem) return age > REFRESH_MS && (this.#problem.status !== 404 || row !== undefined);
    if (!isLive) return false;
    if (row && row.state !== "in_flight") return true;
    const isBehind = row?.live.heardAt > this.#loadedAt && (!row.live.isWhole || this.#record.ttft_ms === null);
    return age > (isBehind ? CATCH_UP_MS : REFRESH_MS);
  }

  async #load() {
    const loading = (this.#loading = new AbortController());
    const startedAt = performance.now();
    const before = this.#record;
    this.#panel.ariaBusy = String(!before);
    const outcome = await getExchange(this.id, loading.signal).catch((error) => error);
    if (loading.signal.aborted) return;
    [this.#loading, this.#loadedAt, this.#panel.ariaBusy] = [null, startedAt, "false"];
    const hadProblem = this.#problem !== null;
    this.#problem = outcome instanceof Error ? outcome : null;
    if (!this.#problem) [this.#record, this.#turns] = [outcome.record, outcome.turns];

    const record = this.#record;
    const hasChanged = (name) => JSON.stringify(before[name]) !== JSON.stringify(record[name]);
    this.#drawHead(record ?? this.#traffic.rows.get(this.id));
    if (!before) {
      this.#drawPanel();
      this.#panel.scrollTop =
        record?.state === "in_flight" && this.#shownTab === "conversation" ? this.#panel.scrollHeight : 0;
      this.highlight();
    } else if (this.#shownTab !== "conversation") {
      const fields = { prompt: ["annotations"], request: ["request"] }[this.#shownTab] ?? [
        "state",
        "response",
        "error",
      ];
      if (fields.some(hasChanged)) this.#drawPanel();
    } else if (hasChanged("request")) {
      this.#drawPanel();
    } else if (hadProblem || this.#problem || hasChanged("state") || (hasChanged("response") && !this.#wholeText)) {
      this.#keepingTheEnd(() => this.#drawReply());
    }
  }

  /** The text of the open exchange so far, if the deltas have told all of it. */
  get #wholeText() {
    const live = this.#traffic.rows.get(this.id)?.live;
    return live?.isWhole ? live : null;
  }

  get #shownTab() {
    return this.#tab === "prompt" && this.#record?.annotations?.prompt == null ? "conversation" : this.#tab;
  }

  #choose(tab) {
    this.#tab = tab.id.replace("tab-", "");
    this.#drawPanel();
    this.#panel.scrollTop = 0;
    this.highlight();
  }

  /** A row's summary is enough for this, so it shows before the bodies arrive. */
  #drawHead(record) {
    for (const id of ["shares", "timing", "tabs"]) byId(id).hidden = !record;
    if (!record) return fill(byId("title"), h("h2", "Exchange"));
    const route = `${record.method} ${endpoint(record)} · ${clock(record.started_at)}`;
    const state = record.state === "completed" ? "" : `${stateName(record)} · `;
    fill(byId("title"), statusBadge(record), h("h2", record.model), h("p", state + route));
    showTiming(byId("timing"), record);
    if (this.#record) byId("tab-prompt").hidden = record.annotations?.prompt == null;
  }

  #drawPanel() {
    const [record, name] = [this.#record, this.#shownTab];
    for (const tab of this.#tabs) {
      const isShown = tab.id === `tab-${name}`;
      Object.assign(tab, { ariaSelected: String(isShown), tabIndex: isShown ? 0 : -1 });
    }
    this.#panel.setAttribute("aria-labelledby", `tab-${name}`);
    if (!record) return fill(this.#panel, this.#problem && h("p.missing", this.#explainProblem()));

    const cut = record.truncated && h("p.warning", "Part of this exchange was too large to keep. The cuts are marked.");
    if (name === "conversation") this.#drawReply();
    const content = {
      conversation: () => [h("div.request", requestView(this.#turns)), this.#reply],
      prompt: () => promptTab(record),
      request: () => requestTab(record),
      response: () => responseTab(record),
      details: () => detailsTab(record, this.#onFilter),
    }[name]();
    fill(this.#panel, cut, content);
  }

  #drawReply() {
    const record = this.#record;
    this.#liveView = record.state === "in_flight" && this.#wholeText ? new LiveView(this.#wholeText) : null;
    this.#liveView?.paint();
    fill(this.#reply, this.#liveView?.element ?? replyView(this.#turns, record), this.#ending(record));
  }

  #ending({ state, request, response, error }) {
    if (this.#problem) return h("p.warning", this.#explainProblem());
    if (state === "in_flight") return h("p.pending", "In flight");
    if (state === "disconnected") return h("p.warning", "The client disconnected before the reply was complete.");
    return !request && !response && !error && h("p.missing", "No bodies were recorded for this exchange.");
  }

  #explainProblem() {
    if (this.#problem.status !== 404) return explain(this.#problem);
    const elsewhere = this.#traffic.stats?.recorder.scope === "shared" ? "" : ", or another process recorded it";
    return `This record is not in the store. It was evicted or deleted${elsewhere}.`;
  }

  /** A reader at the end of a growing reply stays there. One who scrolled up is left alone. */
  #keepingTheEnd(change) {
    const panel = this.#panel;
    const height = panel.scrollHeight;
    const wasAtEnd = height - panel.scrollTop - panel.clientHeight < NEAR_END_PX;
    change();
    if (wasAtEnd && panel.scrollHeight > height) panel.scrollTop = panel.scrollHeight;
  }
}
