// The overview: the figures of a period, over time and by one key. It asks when it is opened or changed, and never by itself.

import { addressOf, overviewChoices } from "../address.js";
import { explain } from "../common/api.js";
import { byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { unreadText } from "../common/tokens.js";
import { droppedCount, showStore, WORKERS } from "../list/status.js";
import { showBreakdown } from "./breakdown.js";
import { Cards } from "./cards.js";
import { FIELDS, isAnnotation, keyName, NO_KEY } from "./groups.js";
import { LATENCIES } from "./measures.js";
import { browserZone, periodName } from "./period.js";
import { showRanking } from "./rankings.js";
import { Report } from "./report.js";
import { targetsOf } from "./targets.js";

const RANKINGS = ["largest", "slowest", "findings"];

export class Overview {
  /** The filters, as in `Traffic`. */
  asked = [];
  /** It is its own pane, in which nothing is ever open. */
  id = null;
  /** All that it has seen, so that the menu still has the others once one is chosen. */
  models = [];
  #go;
  #onChange;
  #cards = new Cards();
  #report = null;
  #question = null;
  #drawn = {};

  /** `go(address)` follows an address. */
  constructor(go, onChange) {
    [this.#go, this.#onChange] = [go, onChange];
    fill(byId("choose-latency"), Object.entries(LATENCIES).map(([value, { name }]) => h("option", { value }, name)));
    for (const menu of byId("overview-page").querySelectorAll("select")) {
      menu.addEventListener("change", () => go(addressOf("overview", this.asked, null, { ...overviewChoices(), [menu.name]: menu.value })));
    }
  }

  get problem() {
    return this.#report.problem;
  }

  get rejections() {
    return this.#report.rejections;
  }

  /** The last answer stays if it is of the same question, so Back costs the service nothing. */
  load(filters, isForced) {
    const { by, step } = choices();
    const question = JSON.stringify([filters, by, step]);
    this.asked = filters;
    if (isForced || question !== this.#question) {
      this.#report?.close();
      [this.#report, this.#question] = [new Report(filters, { by, step }, this.#onChange), question];
    }
    this.#onChange();
  }

  /** The next `load` then asks again. */
  forget() {
    this.#report?.close();
    this.#question = null;
  }

  /** What has not come yet is no longer wanted. */
  close() {
    if (!this.#report.isWhole) this.forget();
  }

  focus() {
    byId("overview-page").focus();
  }

  paint() {
    const [report, chosen] = [this.#report, choices()];
    const { figures, problem, lists, isLoading } = report;
    showState(report);
    // While it loads, the last answer stays, so that a change of a menu does not flash.
    if (isLoading) return;
    byId("overview-body").hidden = !figures?.total.count;
    byId("overview-empty").hidden = figures?.total.count !== 0;
    byId("overview-all").hidden = !this.asked.length;

    const targets = targetsOf(report, this.asked, this.#go);
    const inputs = { notes: [figures, problem], cards: [figures, chosen.latency, chosen.form], breakdown: [figures] };
    for (const name of RANKINGS) inputs[name] = [figures, lists[name]];
    const isNew = (part) => inputs[part].some((input, index) => input !== this.#drawn[part]?.[index]);
    if (isNew("notes")) fill(byId("overview-notes"), notesOf(report).filter(Boolean).map((note) => h("p.warning", note)));
    if (figures && isNew("cards")) {
      showChoices(report, chosen);
      this.models = [...new Set([...this.models, ...figures.models.map(({ model }) => model)])];
    }
    if (figures?.total.count) {
      if (isNew("cards")) this.#cards.show(report, chosen, targets);
      if (isNew("breakdown")) showBreakdown(figures, targets);
      for (const name of RANKINGS.filter(isNew)) showRanking(name, report, targets);
    }
    this.#drawn = inputs;
  }
}

/** An address can be written by anyone, so what it has that is unknown counts as not chosen. */
function choices() {
  const { by = "", step, latency, form } = overviewChoices();
  return {
    by: by === NO_KEY || Object.hasOwn(FIELDS, by) || isAnnotation(by) ? by : "model",
    step: ["hour", "day"].includes(step) ? step : null,
    latency: Object.hasOwn(LATENCIES, latency) ? latency : "p50",
    form: form === "tables" ? form : "charts",
  };
}

function showState({ figures, problem, isLoading, askedAt }) {
  byId("overview-page").ariaBusy = String(isLoading);
  setText(byId("connection"), isLoading ? "Loading" : problem ? "Not loaded" : `As of ${format.minute(askedAt)}`);
  byId("connection").dataset.state = problem ? "refused" : "still";
  if (!isLoading) showStore(figures?.recorder);
}

function showChoices({ figures: { by, step, mayBeHours, labels, annotations }, since, until }, { latency, form }) {
  const option = (key) => h("option", { value: key }, keyName(key));
  const group = (label, keys) => keys.length > 0 && h("optgroup", { label }, keys.map(option));
  const asKeys = (names) => names.filter((name) => name && name !== "prompt").map((name) => `annotation.${name}`);
  const others = [...new Set([...asKeys(annotations), by])].filter((key) => isAnnotation(key) && !asKeys(labels).includes(key));
  fill(byId("choose-by"), h("option", { value: NO_KEY }, "Nothing"), group("Labels", asKeys(labels)), group("Fields", Object.keys(FIELDS)), group("Annotations", others));
  byId("choose-step").querySelector("[value=hour]").disabled = !mayBeHours;
  for (const [name, value] of Object.entries({ by, step, latency, form })) byId(`choose-${name}`).value = value;
  setText(byId("period"), since === null ? `All that is stored, until ${format.day(until)}, ${format.minute(until)}` : format.span(since, until));
  setText(byId("zone"), browserZone());
}

/** All that the figures leave out. */
function notesOf({ figures, problem, zone, workers }) {
  if (!figures) return [explain(problem)];
  const { total, recorder, periods, isStartLost, splitProblem } = figures;
  const rate = Math.min(total.sample_rate ?? 1, recorder.sample_rate ?? 1);
  const first = periods.length ? `The oldest that is left here is of ${periodName(periods[0])}. ` : "";
  const lost = droppedCount(recorder);
  return [
    splitProblem && `The figures are not split, since the service refused: ${splitProblem}`,
    recorder.degraded && "The store cannot be reached, so records may be missing.",
    workers.size > 1 && `${WORKERS} Until then, these figures are of different workers and do not add up.`,
    isStartLost && `The store has evicted ${format.plural(recorder.evicted, "record")}. ${first}Calls before that are in no figure.`,
    recorder.confined && "These are the stored records that you may see. Any that the store has evicted or dropped are in no figure.",
    lost > 0 && `${format.plural(lost, "record")} never reached the store. Any that were of this period are in no figure.`,
    total.unread && `The figures leave out ${unreadText(total)}.`,
    rate < 1 && `These are figures of a sample, of as few as ${format.percent(rate)} of the runs. They are not scaled up, and have more than their share of failures.`,
    zone !== browserZone() && `The service does not know the time zone ${browserZone()}, so days and hours begin as they do in UTC. Install the package tzdata there.`,
  ];
}
