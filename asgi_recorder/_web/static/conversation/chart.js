// The context of each exchange, cached against fresh. It is also a slider over the conversation.

import { byId, fill, h, setText, svg } from "../common/dom.js";
import * as format from "../common/format.js";
import { bars, dots, HEIGHT, newPlot, unitAt } from "../common/plot.js";
import { asNumber } from "../common/values.js";
import { isFailure, isMiss, stepFacts } from "./step.js";

const LEAST_WIDTH = 12;
const MOST_WITH_GAPS = 100;
// A miss among hundreds of bars is narrower than a finger, so a pointer that is near one is taken to mean it.
const REACH_PX = { mouse: 6, touch: 16 };
const LEGEND = { cached: "Cached", fresh: "Fresh", unknown: "Cache not reported", miss: "Miss", failure: "Failure" };
const KEYS = { ArrowLeft: -1, ArrowRight: 1, ArrowDown: -1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };

export class ContextChart {
  #steps = [];
  #index = 0;
  #parts = newPlot(LEAST_WIDTH, { role: "slider", tabindex: 0, "aria-label": "Exchange", "aria-valuemin": 1 });
  #here = svg("path", { class: "here" });
  #legend = h("span.legend");
  #reading = h("span.reading");
  #scale = h("span.scale");

  /** `goTo(number)` moves the reader. */
  constructor(goTo) {
    const { plot } = this.#parts;
    plot.append(this.#here);
    plot.addEventListener("pointermove", (event) => this.#point(this.#indexAt(event)));
    plot.addEventListener("pointerleave", () => this.#point(-1));
    plot.addEventListener("click", (event) => this.#indexAt(event) >= 0 && goTo(this.#indexAt(event) + 1));
    plot.addEventListener("keydown", (event) => {
      if (!KEYS[event.key] || event.altKey || event.metaKey) return;
      event.preventDefault();
      event.stopPropagation();
      goTo(this.#index + 1 + KEYS[event.key]);
      plot.focus();
    });
    byId("context").append(h("p", { "aria-hidden": "true" }, this.#legend, this.#reading), h("div.plot", this.#scale, plot));
  }

  set steps(steps) {
    this.#steps = steps;
    const { plot, marks } = this.#parts;
    const inputs = steps.map((step) => asNumber(step.tokens?.input) ?? 0);
    const top = inputs.reduce((a, b) => Math.max(a, b), 0);
    const height = (tokens) => (tokens / (top || 1)) * (HEIGHT - 6);
    const kinds = steps.map((step) => (isMiss(step) ? "miss" : step.tokens?.cached == null ? "unknown" : "fresh"));
    const style = { gap: steps.length > MOST_WITH_GAPS ? 0 : 0.16, least: 0.5 };
    const whole = (kind) => bars(inputs.map((input, index) => kinds[index] === kind && height(input)), { kind, ...style });
    const cached = steps.map((step, index) => height(Math.min(asNumber(step.tokens?.cached) ?? 0, inputs[index])));
    fill(
      marks,
      ["unknown", "fresh", "miss"].map(whole),
      bars(cached, { kind: "cached", ...style }),
      dots(steps.map((step, index) => (isMiss(step) ? height(inputs[index]) + 3 : null)), "miss"),
      dots(steps.map((step) => (isFailure(step) ? -5 : null)), "failure"),
    );
    plot.setAttribute("viewBox", `0 0 ${Math.max(steps.length, LEAST_WIDTH)} ${HEIGHT}`);
    plot.setAttribute("aria-valuemax", steps.length);
    setText(this.#scale, top ? `Input, up to ${format.shortCount(top)} tokens` : "No tokens were reported");
    const drawn = Object.entries(LEGEND).filter(([kind]) => marks.querySelector(`.${kind}`));
    fill(this.#legend, drawn.map(([kind, name]) => h(`span.${kind}`, name)));
  }

  /** The step that the reader is at. */
  set index(index) {
    this.#index = index;
    this.#here.setAttribute("d", `M${index + 0.5} 0V${HEIGHT}`);
    this.#parts.plot.setAttribute("aria-valuenow", index + 1);
    this.#parts.plot.setAttribute("aria-valuetext", this.#describe(index));
  }

  #describe(index) {
    return [`${index + 1} of ${this.#steps.length}`, ...stepFacts(this.#steps[index])].join(" · ");
  }

  #point(index) {
    this.#parts.cursor.setAttribute("x", index < 0 ? -2 : index);
    setText(this.#reading, index < 0 ? "" : this.#describe(index));
    this.#legend.hidden = index >= 0;
  }

  /** -1 beyond the last bar. */
  #indexAt({ clientX, pointerType }) {
    const [steps, { plot }] = [this.#steps, this.#parts];
    const unit = unitAt(plot, clientX);
    const reach = unitAt(plot, clientX + (REACH_PX[pointerType] ?? REACH_PX.mouse)) - unit;
    const distance = (index) => Math.abs(index + 0.5 - unit);
    const near = [...steps.keys()].filter((index) => distance(index) <= reach).sort((a, b) => distance(a) - distance(b));
    const marked = near.find((index) => isMiss(steps[index])) ?? near.find((index) => isFailure(steps[index]));
    return marked ?? (unit < steps.length ? Math.max(0, Math.floor(unit)) : -1);
  }
}
