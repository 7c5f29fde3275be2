// One conversation, open beside the list, in the pane that otherwise holds an exchange.

import { explain } from "../common/api.js";
import { button, byId, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { drawHidden, reveal } from "../detail/folding.js";
import { patch, update } from "../detail/patch.js";
import { holdingPlace, isHeld, isInView, layOutAround } from "../detail/place.js";
import { figure, tokenFigures } from "../detail/timing.js";
import { runName } from "../list/conversation-row.js";
import { ContextChart } from "./chart.js";
import { Conversation } from "./conversation.js";
import { isFailure, isMiss, placesOf, stepView } from "./step.js";

const JUMPS = {
  "next-failure": { test: isFailure, one: "failure", many: "failures" },
  "next-miss": { test: isMiss, one: "miss", many: "misses" },
};
const MISSING = "This conversation is not in the store. It was evicted or deleted, or another process recorded it.";

export class Reader {
  /** The exchange that the reader is at. */
  id = null;
  conversation = null;
  #traffic;
  #finder;
  #actions;
  #panel = byId("panel");
  #chart = new ContextChart((number) => this.#pick(number));
  #view = null;
  #steps = [];
  #places = [];
  /** By id: a step's element, and what that was drawn from. */
  #drawn = new Map();
  #version = 0;
  #isArriving = false;
  #jumpedTo = null;

  /** The `actions` are `onChange()`, `onMove()`, `onOpen(id)` and `onFilter(view, name, value)`. */
  constructor(traffic, finder, actions) {
    [this.#traffic, this.#finder] = [traffic, finder];
    this.#actions = { ...actions, goTo: (number) => this.#goTo(number) };
    this.#panel.addEventListener("scroll", () => this.#followScroll());
    for (const [id, { test }] of Object.entries(JUMPS)) {
      byId(id).addEventListener("click", ({ shiftKey }) => this.#jump(test, shiftKey ? -1 : 1));
    }
    byId("newest").addEventListener("click", () => this.#goToEnd());
  }

  open(id) {
    if (id === this.id) return;
    if (this.#drawn.has(id)) return this.#show(id);
    this.conversation?.close();
    this.conversation = id === null ? null : new Conversation(id, this.#traffic, this.#actions.onChange);
    [this.id, this.#view, this.#steps, this.#drawn, this.#version] = [id, null, [], new Map(), 0];
    this.#jumpedTo = null;
    this.#finder.search(null);
    if (id === null) return this.#panel.replaceChildren();
    this.#panel.ariaBusy = "true";
    this.#panel.role = "region";
    this.#panel.setAttribute("aria-labelledby", "title");
    // While it loads, the last conversation stays, so that walking the list does not flash.
    if (!this.#panel.firstChild) this.#drawHead();
  }

  /** The id of its row in the list. */
  get rowId() {
    return this.conversation?.id ?? null;
  }

  get isUnsettled() {
    return this.conversation?.isUnsettled ?? false;
  }

  focus() {
    (this.#drawn.get(this.id)?.element ?? this.#panel).focus({ preventScroll: true });
  }

  move(steps) {
    this.#goTo(this.#index + 1 + steps);
  }

  /** Called whenever the traffic may have changed. */
  paint() {
    const { conversation } = this;
    if (!conversation) return;
    conversation.refresh();
    const wasArriving = this.#isArriving;
    this.#isArriving = conversation.isArriving;
    const isChanged = conversation.version !== this.#version;
    if (isChanged) {
      [this.#version, this.#steps] = [conversation.version, conversation.steps];
      this.#places = placesOf(this.#steps);
    }
    if (this.#isArriving && this.#index < 0) return;
    if (!this.#steps.length) return (isChanged || conversation.problem) && this.#drawNothing();
    if (!isChanged && !this.#steps.at(-1).exchange) return;

    const isFirst = !this.#view;
    const follows = !wasArriving && !isHeld(this.#panel, this.#finder.current);
    if (isFirst) this.#drawFirst();
    else holdingPlace(this.#panel, follows, () => this.#draw(isChanged));
    if (this.#isArriving) return;
    if (isFirst || wasArriving) this.#finder.search(this.#view);
    else this.#finder.searchSoon();
  }

  get #index() {
    return this.#steps.findIndex((step) => step.id === this.id);
  }

  #drawNothing() {
    const { problem } = this.conversation;
    [this.#view, this.#panel.ariaBusy] = [null, "false"];
    this.#drawn.clear();
    this.#drawHead();
    patch(this.#panel, h("p.missing", !problem || problem.status === 404 ? MISSING : explain(problem)));
  }

  #drawFirst() {
    const { id } = this;
    this.#view = h("div.steps");
    this.#panel.replaceChildren(this.#view);
    [this.#panel.ariaBusy, this.#panel.scrollTop] = ["false", 0];
    this.#draw(true);
    if (id !== this.#steps[0].id && this.#drawn.has(id)) this.#show(id);
    if (document.activeElement === this.#panel) this.focus();
  }

  /** A step is drawn again only if it has changed, as one in flight always has. */
  #draw(isChanged) {
    const [steps, drawn] = [this.#steps, this.#drawn];
    const ids = isChanged && new Set(steps.map((step) => step.id));
    for (const [id, { element }] of isChanged ? drawn : []) if (!ids.has(id) && drawn.delete(id)) element.remove();
    let next = this.#view.firstChild;
    steps.forEach((step, index) => {
      const old = drawn.get(step.id);
      const place = isChanged ? JSON.stringify(this.#places[index]) : old.place;
      if (step.exchange || old?.step !== step || old.place !== place) {
        const fresh = stepView(step, this.#places[index], this.#actions);
        drawn.set(step.id, { step, place, element: old ? update(old.element, fresh) : fresh });
      }
      const { element } = drawn.get(step.id);
      if (element === next) next = next.nextSibling;
      else this.#view.insertBefore(element, next);
    });
    if (!isChanged) return;
    this.#drawHead();
    if (this.#isArriving) return;
    layOutAround(this.#view.lastChild);
    this.#chart.steps = steps;
    if (drawn.has(this.id)) this.#chart.index = this.#index;
    else if (!this.#traffic.rows.has(this.id) && this.#traffic.isLoaded) this.#setPlace(steps.at(-1).id);
  }

  #drawHead() {
    const [steps, { title }] = [this.#steps, this.conversation];
    for (const id of ["shares", "timing", "overview"]) byId(id).hidden = !steps.length;
    // The figures of a part would be false.
    byId("detail").classList.toggle("arriving", this.#isArriving);
    if (!steps.length) return patch(byId("title"), h("h2.name", "Conversation"));

    const { onFilter } = this.#actions;
    const [first] = steps;
    const runId = steps.findLast((step) => step.run_id)?.run_id;
    const listRun = () => onFilter("conversations", "run_id", runId);
    const gone = steps.filter((step) => step.isGone).length;
    const facts = [
      gone && (gone === steps.length ? "No longer stored" : `${format.count(gone)} no longer stored, and left out of the totals`),
      `${format.otherDay(first.started_at)} ${format.clock(first.started_at)}`.trim(),
      runId && Object.assign(h("button.link", { title: `List all of run ${runId}` }, runName(runId)), { onclick: listRun }),
      [...new Set(steps.map((step) => step.model))].join(", "),
    ];
    const name = title || first.preview || "No prompt text";
    const line = facts.filter(Boolean).map((fact, index) => [index ? " · " : "", fact]);
    patch(byId("title"), h("h2.name", { title: name, dir: "auto" }, name), h("p", line));

    const ended = steps.reduce((time, step) => Math.max(time, step.started_at + step.duration_ms / 1000), 0);
    const listAll = () => onFilter("requests", "conversation", this.conversation.storedId ?? this.id);
    const count = Object.assign(button(".link", format.count(steps.length), listAll), { title: "List them as requests" });
    const time = format.duration((ended - first.started_at) * 1000);
    const totals = tokenFigures(this.conversation.totals ?? first);
    patch(byId("timing"), h("dl", figure("Exchanges", count), figure("Duration", time), totals));

    for (const [id, { test, one, many }] of Object.entries(JUMPS)) {
      const found = steps.filter(test).length;
      byId(id).hidden = !found;
      setText(byId(id).querySelector("span"), `${format.count(found)} ${found === 1 ? one : many}`);
    }
  }

  /** To the next step that passes the test, and round the end. */
  #jump(test, direction) {
    const found = [...this.#steps.keys()].filter((index) => test(this.#steps[index]));
    if (direction < 0) found.reverse();
    const isAhead = (index) => (index - this.#index) * direction >= (this.#jumpedTo === this.id ? 1 : 0);
    if (!found.length || !this.#view) return;
    this.#goTo((found.find(isAhead) ?? found[0]) + 1);
    if (test === isFailure) this.#showFailure();
  }

  /** A click on the chart shows what is marked there. */
  #pick(number) {
    this.#goTo(number);
    const step = this.#steps[this.#index];
    if (this.#view && isFailure(step) && !isMiss(step)) this.#showFailure();
  }

  #showFailure() {
    const { element } = this.#drawn.get(this.id);
    drawHidden(element);
    const failed = element.querySelector(".call.failed, .error");
    if (!failed) return;
    reveal(failed);
    // The call that failed is at the end of the step above.
    if (failed.matches(".call")) this.#panel.scrollTop -= this.#panel.clientHeight / 3;
    if (!isInView(this.#panel, failed)) failed.scrollIntoView({ block: "nearest" });
  }

  #goTo(number) {
    if (!this.#view) return;
    const { id } = this.#steps[Math.max(1, Math.min(this.#steps.length, number)) - 1];
    this.#jumpedTo = id;
    this.#show(id);
    const { element } = this.#drawn.get(id);
    element.querySelector("details.cache")?.toggleAttribute("open", true);
    element.focus({ preventScroll: true });
  }

  #goToEnd() {
    this.#goTo(this.#steps.length);
    this.#panel.scrollTop = this.#panel.scrollHeight;
  }

  #show(id) {
    const { element } = this.#drawn.get(id);
    this.#setPlace(id);
    layOutAround(element);
    element.scrollIntoView({ block: "start" });
  }

  /** The reader stays at a step until its head has left the view. */
  #followScroll() {
    const head = this.#drawn.get(this.id)?.element.firstChild;
    if (!head || isInView(this.#panel, head)) return;
    const { top } = this.#panel.getBoundingClientRect();
    const first = this.#steps.find(({ id }) => this.#drawn.get(id).element.getBoundingClientRect().bottom > top + 1);
    if (first && first.id !== this.id) this.#setPlace(first.id);
  }

  #setPlace(id) {
    this.id = id;
    if (!this.#isArriving) this.#chart.index = this.#index;
    this.#actions.onMove();
  }
}
