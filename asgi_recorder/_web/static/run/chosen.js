// All that is known of the chosen line of the waterfall, with no label cut short.

import { button, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { inAndOut } from "../common/tokens.js";
import { asText } from "../common/values.js";
import { inOneLine } from "../detail/json.js";
import { costWithNote } from "../detail/timing.js";
import { isTimed, keyOf } from "./tree.js";
import { errorText, requestName, tagsOf } from "./words.js";

const FILTER_CHARS = 200;
const ROLES = {
  side: "A call beside the main conversation, which does not go on from it.",
  compaction: "It asks for a summary, which takes the place of the history.",
};
const VIEWS = { request: requestView, agent: agentView, model: modelView, tool: toolView };

/** The `actions` are `choose(key)`, `has(key)`, `onOpen(id)`, `onContext(id)` and `onFilter(view, name, value)`. */
export function chosenView(line, actions) {
  const { kind, name, facts, links = [], notes } = VIEWS[line.kind](line.item, actions);
  const time = [isTimed(line) && format.duration(line.length), line.length !== null && line.start >= 0.5 && `at +${format.duration(line.start)}`];
  const figures = [...time, ...facts].filter(Boolean).map((fact) => h("span.figure", fact));
  const head = h("header", h("h3", h("span.kind", kind), " ", h("bdi", name)), tagsOf(line), figures, h("span.links", links));
  return h("div", { "data-key": line.key, "data-kind": line.kind }, head, notes);
}

function requestView(request, { onOpen, onFilter }) {
  const value = (filter, given) => {
    const text = asText(given);
    const isFilter = typeof given !== "object" && text && text.length <= FILTER_CHARS && !/[\s:]/.test(filter);
    if (!isFilter) return text || JSON.stringify(given);
    return Object.assign(button(".link", inOneLine(text), () => onFilter("runs", filter, text)), { title: "List the runs with this value" });
  };
  const annotations = Object.entries(request.annotations ?? {}).filter(([name]) => name !== "prompt");
  const pairs = [
    request.correlation_id && ["Correlation id", value("correlation_id", request.correlation_id)],
    ...annotations.map(([name, given]) => [inOneLine(name), value(`annotation.${name}`, given)]),
    ["Request id", request.id],
  ];
  return {
    kind: "Request",
    name: requestName(request),
    facts: [],
    links: [
      button(".link", "List its calls", () => onFilter("requests", "cause", request.id)),
      request.is_exchange && button(".link", "Open the exchange", () => onOpen(request.id)),
    ],
    notes: [
      request.error && h("p.problem", errorText(request.error)),
      request.state === null && h("p.note", "Only its calls are stored, so its status and its time are unknown."),
      h("dl", pairs.filter(Boolean).map(([name, shown]) => h("div", h("dt", name), h("dd", shown)))),
    ],
  };
}

function agentView(agent) {
  const facts = [format.plural(agent.count, "call"), ...spent(agent)];
  return { kind: "Sub-agent", name: agent.title || "No prompt text", facts, notes: [] };
}

function modelView(step, { choose, has, onOpen, onContext }) {
  const link = (text, key) => has(key) && button(".link", text, () => choose(key));
  const said = [
    step.retry_of && ["It repeats ", link("a call that failed", keyOf("model", step.retry_of)) || "a call that failed", ". "],
    step.previous_model && ["The model before it was ", h("bdi", step.previous_model), ". "],
    ROLES[step.role],
  ];
  return {
    kind: "Model call",
    name: step.name,
    facts: [step.ttft_ms != null && `first token ${format.duration(step.ttft_ms)}`, ...spent(step)],
    links: [
      link("Its request", keyOf("request", step.cause)),
      button(".link", "Its context", () => onContext(step.id)),
      button(".link", "Open the exchange", () => onOpen(step.id)),
    ],
    notes: [step.error && h("p.problem", step.error), said.some(Boolean) && h("p", said), step.title && h("p.asked", { dir: "auto" }, step.title)],
  };
}

/** One with an `id` is a recorded call to its server. */
function toolView(step, { choose, has, onOpen }) {
  const caller = keyOf("model", step.called_by);
  return {
    kind: "Tool",
    name: step.name || "with no name",
    facts: [],
    links: step.id && [
      has(caller) && button(".link", "The call that asked for it", () => choose(caller)),
      button(".link", "Open the exchange", () => onOpen(step.id)),
    ],
    notes: [
      step.error && h("p.problem", step.error),
      step.by_provider && h("p", "It ran inside the model’s call, so it has no time of its own."),
      !step.result_in && !step.id && h("p", "No request has brought its result."),
      step.arguments && h("pre", step.arguments),
      step.result && !step.error && h("p.asked", { dir: "auto" }, step.result),
    ],
  };
}

const spent = (counted) => [counted.tokens?.input != null && `${inAndOut(counted)} tokens`, costWithNote(counted)];
