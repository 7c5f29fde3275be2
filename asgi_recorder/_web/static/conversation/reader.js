// One conversation, top to bottom: by itself beside the list, or under the waterfall of a run.

import { explain } from "../common/api.js";
import { byId, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { drawHidden, reveal } from "../detail/folding.js";
import { patch, update } from "../detail/patch.js";
import { holdingPlace, isHeld, isInView, layOutAround } from "../detail/place.js";
import { ContextChart } from "./chart.js";
import { Conversation } from "./conversation.js";
import { isFailure, isMiss, placesOf, stepView, toolIn } from "./step.js";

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
  /** The tool's call or result to show, once its exchange is drawn. */
  #part = null;

  /**
   * The `actions` are `onChange()`, `onMove()`, `onOpen(id)`, `showHead(conversation, steps)`,
   * `isOfAnotherRun(step)`, `onRun(id)`, and `elsewhere()`, which is for the finder.
   */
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
    [this.#jumpedTo, this.#part] = [null, null];
    this.#finder.search(null);
    if (id === null) return this.#panel.replaceChildren();
    this.#panel.ariaBusy = "true";
    this.#panel.role = "region";
    this.#panel.setAttribute("aria-labelledby", "title");
    // While it loads, the last conversation stays, so that walking the list does not flash.
    if (!this.#panel.firstChild) this.#drawHead();
  }

  /** As `open`, also where the reader is at that exchange already. `part` is a tool's `{name, index, isResult}`, if any. */
  showPart(id, part) {
    this.open(id);
    this.#part = part;
    if (this.#drawn.has(id)) this.#show(id);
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
      this.#places = placesOf(this.#steps, this.#actions.isOfAnotherRun);
    }
    if (this.#isArriving && this.#index < 0) return;
    if (!this.#steps.length) return (isChanged || conversation.problem) && this.#drawNothing();
    if (!isChanged && !this.#steps.at(-1).exchange) return;

    const isFirst = !this.#view;
    const follows = !wasArriving && !isHeld(this.#panel, this.#finder.current);
    if (isFirst) this.#drawFirst();
    else holdingPlace(this.#panel, follows, () => this.#draw(isChanged));
    if (this.#isArriving) return;
    if (isFirst || wasArriving) this.#finder.search(this.#view, this.#actions.elsewhere());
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
    if ((id !== this.#steps[0].id || this.#part) && this.#drawn.has(id)) this.#show(id);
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
    const steps = this.#steps;
    // The figures of a part would be false.
    byId("detail").classList.toggle("arriving", this.#isArriving);
    this.#actions.showHead(this.conversation, steps);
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
    this.#showInStep((step) => step.querySelector(".call.failed, .error"));
  }

  #showInStep(find) {
    const { element } = this.#drawn.get(this.id);
    drawHidden(element);
    const found = find(element);
    if (!found) return;
    reveal(found);
    // The call of a result is at the end of the step above.
    if (found.matches(".request .call")) this.#panel.scrollTop -= this.#panel.clientHeight / 3;
    if (!isInView(this.#panel, found)) found.scrollIntoView({ block: "nearest" });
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
    const part = this.#part;
    this.#part = null;
    if (part) this.#showInStep((step) => toolIn(step, part));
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
