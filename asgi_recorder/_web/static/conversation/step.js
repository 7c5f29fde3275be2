// One exchange of a conversation: its figures, how it follows on, what the cache did, and its new turns.

import { button, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { cachedText, costText, inAndOut } from "../common/tokens.js";
import { ending } from "../detail/tabs.js";
import { costWithNote } from "../detail/timing.js";
import { BRIEF, replyView, requestView } from "../detail/transcript.js";
import { elapsed, isCutShort } from "../list/row.js";
import { differenceView, toolsInWords } from "./difference.js";

const VERDICTS = { hit: "Cache hit", partial: "Partial cache miss", miss: "Cache miss" };
const PARTS = { model: "model", tools: "tools", system: "system prompt", messages: "history", settings: "settings" };
const NAMED_TOOLS = 3;

/** The verdict is also a miss where there was nothing to find: in a first exchange, or after too short a prompt. */
export const isMiss = (step) => step.missed === true;
const isTooShort = ({ cache, missed }) => missed === false && cache.expected_tokens > 0 && cache.verdict === "miss";
export const isFailure = (step) => step.state === "failed" || step.tool_errors?.length > 0;

/** Its tokens, cost, and what went wrong, in a few words each. */
export function stepFacts(step) {
  const facts = [step.tokens && `${inAndOut(step)} tokens`, cachedText(step), costText(step)];
  return [...facts, isMiss(step) && VERDICTS[step.cache.verdict], ...failures(step)].filter(Boolean);
}

/**
 * For each step: its `number`, and the numbers of the step that it `repeats`, that it `branches` from, and that are
 * its `next`. Those that only say that it follows the one above are left out.
 */
export function placesOf(steps, isOfAnotherRun) {
  const numbers = new Map(steps.map((step, index) => [step.id, index + 1]));
  const children = Map.groupBy(steps, (step) => step.previous_id);
  return steps.map((step, index) => {
    const [number, parent] = [index + 1, numbers.get(step.previous_id)];
    const numbersUnder = (id) => (children.get(id) ?? []).map((child) => numbers.get(child.id));
    const repeats = step.prompt === "repeated" && numbersUnder(step.previous_id).findLast((other) => other < number);
    const next = numbersUnder(step.id).filter((other, place) => !place || steps[other - 1].prompt !== "repeated");
    const isPlain = next.length ? next.length === 1 && next[0] === number + 1 : number === steps.length || step.state === "failed";
    return {
      number,
      isElsewhere: isOfAnotherRun(step),
      repeats,
      branches: !repeats && parent !== index && parent,
      next: !isPlain && !step.exchange && next,
      model: step.model !== steps[(parent ?? 1) - 1].model && step.model,
    };
  });
}

/** `goTo(number)` moves the reader, `onOpen(id)` shows the exchange by itself, and `onRun(id)` its run. */
export function stepView(step, place, { goTo, onOpen, onRun }) {
  const { exchange } = step;
  const record = exchange?.summary ?? step;
  const turns = exchange ? newTurns(step) : step.turns;
  const link = (number) => button(".link", `exchange ${number}`, () => goTo(number));
  const hasHistory = !step.previous_id && turns.some((turn) => turn.source === "request" && turn.role === "assistant");
  const ended = { ...record, request: record.request_bytes, response: record.response_bytes || turns.length };
  return h(
    "div.step",
    { tabindex: -1, "data-mark": isFailure(record) ? "failure" : isMiss(step) && "miss" },
    header(step, record, place, onOpen),
    place.isElsewhere && h("p.thread", "Of ", button(".link", "another run", () => onRun(step.id)), ", and not in the figures above"),
    place.repeats && h("p.thread", "↻ The same request as ", link(place.repeats)),
    place.branches && h("p.thread", "↳ Continues ", link(place.branches)),
    hasHistory && h("p.thread", "This request came with a history, of which no exchange is stored."),
    cacheView(step),
    requestView(step.prompt === "repeated" && place.repeats ? [] : turns, BRIEF),
    h(
      "div.answer",
      replyView(exchange?.liveTurns ?? turns, record, Boolean(exchange?.liveTurns)),
      ending(ended, exchange?.status ?? "ended"),
    ),
    place.next && h("p.thread.onward", onward(place.next.map(link))),
  );
}

/** The element of a tool's result or call in that of a step. */
export function toolIn(element, { name, index, isResult }) {
  const all = [...element.querySelectorAll(isResult ? ".request .call:is(.result, .failed)" : ".answer .call")];
  return all.filter((call) => call.querySelector("b").textContent === name)[index] ?? all[0];
}

function onward(links) {
  return links.length ? ["Continued by ", links.map((link, index) => [index ? ", " : "", link])] : "Not continued";
}

/** Of an exchange in flight, which comes with its whole history. */
function newTurns({ exchange: { turns }, previous_id }) {
  const lastReply = turns.findLastIndex((turn) => turn.source === "request" && turn.role === "assistant");
  return turns.slice(previous_id ? lastReply + 1 : 0).filter((turn) => turn.role !== "settings");
}

function failures({ state, status_code: status, tool_errors: tools = [] }) {
  const names = [...new Set(tools.map((name) => name || "A tool"))];
  const named = names.length > NAMED_TOOLS ? format.plural(tools.length, "tool") : names.join(", ");
  return [named && `${named} failed`, state === "failed" && (status >= 400 ? `Error ${status}` : "Error")].filter(Boolean);
}

function header(step, record, { number, model }, onOpen) {
  const facts = [
    format.duration(elapsed(record)),
    record.tokens && inAndOut(record),
    cachedText(record),
    costWithNote(record),
    model,
  ];
  const open = button(".link.open", "Open", () => onOpen(step.id));
  return h(
    "header",
    h("h2", h("span.unseen", "Exchange "), `${number}`),
    h(
      "p",
      h("span", { title: format.moment(record.started_at) }, format.dayAndClock(record.started_at)),
      facts.filter(Boolean).map((fact) => [" ", h("span", fact)]),
      step.cache?.verdict === "hit" && [" ", h("b.hit", VERDICTS.hit)],
      isTooShort(step) && [" ", h("span", { title: step.cache.reason }, "Too short to cache")],
      failures(record).map((text) => [" ", h("b.failure", text)]),
      isCutShort(record) && [" ", h("b.flag", record.finish_reason)],
      record.truncated && [" ", h("b.flag", "Partly kept")],
      step.isGone && [" ", h("b.flag", "No longer stored")],
    ),
    !step.isGone && Object.assign(open, { ariaLabel: `Open exchange ${number}` }),
  );
}

function cacheView(step) {
  const { change, cache } = step;
  const kind = isMiss(step) ? ".miss" : "";
  const reason = (kind && cache.reason) || (change && `The ${changedPart(change)} changed.`);
  if (!kind && !reason) return null;
  const { cached_tokens: found, expected_tokens: expected } = cache ?? {};
  const counts = kind && `${format.count(found)} of the ${format.count(expected)} tokens sent before were cached.`;
  const said = [reason, change && toolsInWords(change)].filter(Boolean).join(" ");
  const words = [kind && h("b", VERDICTS[cache.verdict]), " ", said, " ", counts && h("span.counts", counts)];
  return change ? h(`details.cache${kind}`, h("summary", words), differenceView(change)) : h(`p.cache${kind}`, words);
}

function changedPart({ part, pointer }) {
  const setting = part === "settings" && pointer.split("/")[1];
  return setting ? `setting ${setting}` : (PARTS[part] ?? "prompt");
}
