// One run, open beside the list: its waterfall, the chosen line, and the reader of that line's conversation.
//
// Choosing a line moves the reader. Reading on only marks a line, since a new choice would change the height of what
// stands above the text.

import { explain } from "../common/api.js";
import { button, byId, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { showRunContext } from "../context/dialog.js";
import { patch } from "../detail/patch.js";
import { holdingPlace } from "../detail/place.js";
import { chosenView } from "./chosen.js";
import { showFindings } from "./findings.js";
import { Found } from "./found.js";
import { showRunHead } from "./head.js";
import { Run } from "./run.js";
import { exchangeOf, isFailure, keyOf, linesOf } from "./tree.js";
import { Waterfall } from "./waterfall.js";

const MISSING = "No run in the store has this id. It was evicted or deleted, or another process recorded it.";
const GONE = "This run has left the store. It is shown as it last was.";
const NO_TEXT = "This run has no conversation to read. Choose a call, and open its exchange.";
const SMALL_SCREEN = "(max-width: 620px), (max-height: 700px)";
const ROLES = { main: "Conversation", subagent: "Sub-agent", side: "Side call", compaction: "Compaction" };
const OTHERS = { main: "another", subagent: "a sub-agent", side: "a side call", compaction: "a compaction" };

export class RunPane {
  /** What the address has: the run's id, or that of the request or exchange that the user has gone to. */
  id = null;
  #traffic;
  #reader;
  #finder;
  #found = new Found(() => this.#finder.searchAgain());
  #actions;
  #panel = byId("panel");
  #waterfall = new Waterfall({ onChoose: (line) => this.#choose(line), onEnter: () => this.#reader.focus() });
  #run = null;
  #drawn = { json: null, problem: null };
  /** By key, in reading order. */
  #lines = new Map();
  /** The line's `key`, the `id` that stands for it in the address, and the `exchange` that it shows. */
  #chosen = null;
  #isTitleWhole = false;
  /** The key of the step that a link named. */
  #linkedStep = null;

  /** The `actions` are `onChange()`, `onMove()`, `onOpen(id)`, `onContext(id)` and `onFilter(view, name, value)`. */
  constructor(traffic, reader, finder, actions) {
    [this.#traffic, this.#reader, this.#finder] = [traffic, reader, finder];
    this.#actions = { ...actions, has: (key) => this.#lines.has(key), choose: (key) => this.#follow(key) };
    byId("next-failed-step").addEventListener("click", ({ shiftKey }) => this.#jump(shiftKey ? -1 : 1));
    byId("run-context").addEventListener("click", () => this.json && showRunContext(this.json, (step) => this.#goToStep(step)));
    byId("findings").open = !matchMedia(SMALL_SCREEN).matches;
  }

  open(id, step = null) {
    if (id === this.id) return;
    [this.id, this.#linkedStep] = [id, step];
    if (id !== null && this.#lineOf(id)) return this.#choose(this.#lineOf(id), id);
    this.#run?.close();
    this.#run = id === null ? null : new Run(id, this.#traffic, this.#actions.onChange);
    [this.#drawn, this.#lines, this.#chosen, this.#isTitleWhole] = [{ json: null, problem: null }, new Map(), null, false];
    this.#panel.role = "region";
    this.#panel.setAttribute("aria-labelledby", "title");
    byId("detail").classList.toggle("loading", id !== null);
    // While it loads, the last run stays, so that walking the list does not flash.
    if (id === null || !byId("lines").firstChild) this.#drawNothing();
  }

  /** As the feed last gave it, or null. */
  get json() {
    return this.#drawn.json;
  }

  /** The id of its row in the list. */
  get rowId() {
    return this.json?.id ?? this.id;
  }

  /** For the other views, which know no runs or requests. */
  get exchangeId() {
    return this.#lines.has(keyOf("model", this.id)) ? this.id : this.json && this.#reader.id;
  }

  get isUnsettled() {
    return Boolean(this.#run?.isUnsettled) || this.#reader.isUnsettled;
  }

  focus() {
    this.#waterfall.focus();
  }

  move(steps) {
    this.#waterfall.move(steps);
  }

  /** Called whenever the traffic may have changed. */
  paint() {
    const run = this.#run;
    if (!run) return;
    run.refresh();
    const { json, problem } = run;
    if (json !== this.json || problem !== this.#drawn.problem) {
      const isFirst = !this.json;
      this.#drawn = { json, problem };
      byId("detail").classList.remove("loading");
      if (!json) this.#drawNothing(problem && (run.isGone ? MISSING : explain(problem)));
      else if (isFirst) this.#drawFirst();
      else holdingPlace(this.#panel, false, () => this.#draw());
    }
    if (json) this.#found.refresh(json, this.#finder.phrases);
    this.#reader.paint();
  }

  /** The reader has come to another exchange. Its conversation may also have some of other runs. */
  noteMove() {
    const key = keyOf("model", this.#reader.id);
    this.#waterfall.read = key;
    if (this.#lines.has(key)) this.#setId(this.#reader.id === this.#chosen?.exchange ? this.#chosen.id : this.#reader.id);
  }

  /** The line above the reader, which says whose conversation that is. */
  showCaption(steps) {
    if (!this.json) return;
    const ids = new Set(steps.map((step) => step.id));
    const ours = this.json.conversations.find(({ exchanges }) => exchanges.some((id) => ids.has(id)));
    byId("overview").hidden = !ours;
    if (!ours) return;
    const others = steps.filter((step) => this.isOfAnotherRun(step)).length;
    const count = others ? `${format.count(steps.length - others)} of its ${format.count(steps.length)} exchanges in this run` : format.plural(steps.length, "exchange");
    patch(byId("caption"), h("b", ROLES[ours.role]), h("span", count), h("bdi", ours.title));
  }

  /** For the finder. Its link leads to the next conversation of the run that has a match. */
  get elsewhere() {
    const links = () => {
      const all = this.json?.conversations ?? [];
      const shown = all.findIndex(({ id }) => id === this.#reader.rowId);
      const next = [...all.slice(shown + 1), ...all.slice(0, Math.max(shown, 0))].find(({ id }) => this.#found.ids.has(id));
      return next && button(".link", `Found in ${OTHERS[next.role]}`, () => this.#follow(keyOf("model", next.exchanges[0])));
    };
    return { noun: "conversation", links };
  }

  has(id) {
    return Boolean(this.#lineOf(id));
  }

  isOfAnotherRun({ id, run_id }) {
    return Boolean(this.json && run_id) && run_id !== this.json.id && !this.#lines.has(keyOf("model", id));
  }

  #lineOf(id) {
    return this.#lines.get(keyOf("request", id)) ?? this.#lines.get(keyOf("model", id)) ?? this.#lineOfTool(id) ?? (id === this.json?.id && this.#firstLine);
  }

  #lineOfTool(id) {
    return [...this.#lines.values()].find(({ kind, item }) => kind === "tool" && item.id === id);
  }

  #lineOfStep(key) {
    return [...this.#lines.values()].find(({ item }) => item.key === key);
  }

  #goToStep(key) {
    this.#follow(this.#lineOfStep(key)?.key);
  }

  /** A run that failed in a request opens at the reason. */
  get #firstLine() {
    const lines = [...this.#lines.values()];
    const failed = lines.find((line) => line.kind === "request" && isFailure(line));
    return failed ?? lines.find((line) => line.kind === "request" || line.item.role === "main") ?? lines[0];
  }

  #drawNothing(message) {
    this.#reader.open(null);
    this.#waterfall.clear();
    for (const id of ["shares", "timing", "findings", "overview", "chosen", "divider", "steps-head"]) byId(id).hidden = true;
    patch(byId("title"), h("h2.name", "Run"));
    this.#panel.ariaBusy = String(this.id !== null && !message);
    patch(this.#panel, message && h("p.missing", message));
  }

  #drawFirst() {
    this.#reader.open(null);
    this.#waterfall.clear();
    for (const id of ["shares", "timing", "divider", "steps-head"]) byId(id).hidden = false;
    byId("overview").hidden = true;
    // A run that is growing has its room from the start, so that the text below it stays where it is.
    byId("waterfall").classList.toggle("growing", this.json.state === "in_flight");
    this.#draw();
    const line = this.#lineOfStep(this.#linkedStep) || this.#lineOf(this.id) || this.#firstLine;
    if (line) this.#choose(line, this.id);
  }

  #draw() {
    const lines = linesOf(this.json);
    this.#lines = new Map(lines.map((line) => [line.key, line]));
    this.#drawHead();
    showFindings(this.json, (step) => this.#goToStep(step));
    this.#drawChosen();
    this.#waterfall.show(lines, this.json.time.total_ms);
    const failures = lines.filter(isFailure).length;
    byId("next-failed-step").hidden = !failures;
    setText(byId("next-failed-step").querySelector("span"), format.plural(failures, "failure"));
    setText(byId("steps-count"), format.plural(this.json.steps.length, "step"));
    byId("waterfall").classList.toggle("has-costs", lines.some(({ item }) => item.cost != null));
    if (this.#reader.id === null && this.#chosen) this.#read(null);
  }

  #drawHead() {
    const { problem, isGone } = this.#run;
    const onToggle = () => {
      this.#isTitleWhole = !this.#isTitleWhole;
      if (this.json) this.#drawHead();
    };
    showRunHead(this.json, { warning: isGone ? GONE : problem && explain(problem), isWhole: this.#isTitleWhole, onToggle });
  }

  #drawChosen() {
    const line = this.#lines.get(this.#chosen?.key);
    byId("chosen").hidden = !line;
    patch(byId("chosen"), line && chosenView(line, this.#actions));
  }

  #choose(line, id = line.kind === "request" || line.kind === "model" ? line.item.id : exchangeOf(line)) {
    if (!this.json) return;
    this.#chosen = { key: line.key, id: id ?? this.id, exchange: exchangeOf(line) };
    this.#drawChosen();
    byId("chosen").scrollTop = 0;
    this.#waterfall.choose(line);
    this.#read(line);
    this.#setId(this.#chosen.id);
  }

  /** A line with no text of its own leaves the reader where it is, or at the run's first text. */
  #read(line) {
    const own = line && exchangeOf(line);
    const id = own ?? (this.#reader.id === null && exchangeOf({ children: [...this.#lines.values()] }));
    if (id) {
      this.#reader.showPart(id, own && line.kind === "tool" && this.#partOf(line.item));
      this.#waterfall.read = keyOf("model", id);
    } else if (this.#reader.id === null) {
      this.#panel.ariaBusy = "false";
      patch(this.#panel, h("p.missing", NO_TEXT));
    }
  }

  /** One reply may call the same tool several times. */
  #partOf(tool) {
    const nameOf = (step) => step.called_as ?? step.name;
    const same = this.json.steps.filter((step) => step.kind === "tool" && step.called_by === tool.called_by && nameOf(step) === nameOf(tool));
    same.sort((a, b) => a.key.localeCompare(b.key, "en", { numeric: true }));
    return { name: nameOf(tool), index: same.indexOf(tool), isResult: Boolean(tool.result_in) && !tool.by_provider };
  }

  /** For a link that goes when another line is chosen, and would take the focus with it. */
  #follow(key) {
    if (this.#lines.has(key)) this.#choose(this.#lines.get(key));
    this.focus();
  }

  /** To the next line that failed, and round the end. */
  #jump(direction) {
    const lines = [...this.#lines.values()];
    if (direction < 0) lines.reverse();
    const after = lines.findIndex((line) => line.key === this.#chosen?.key) + 1;
    const line = lines.slice(after).find(isFailure) ?? lines.find(isFailure);
    if (line) this.#choose(line);
  }

  #setId(id) {
    if (id === this.id) return;
    this.id = id;
    this.#actions.onMove();
  }
}
