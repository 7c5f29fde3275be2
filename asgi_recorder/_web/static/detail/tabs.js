// What each tab shows of an exchange.

import { causeOf } from "../common/cause.js";
import { copy } from "../common/clipboard.js";
import { button, h } from "../common/dom.js";
import { callContextView } from "../context/dialog.js";
import { foldedText } from "./folding.js";
import * as format from "../common/format.js";
import { replyHeaders } from "./headers.js";
import { codeBlock, indented, inOneLine, members, valueText } from "./json.js";
import { stateName } from "../list/row.js";
import { costWithNote } from "./timing.js";
import { replyView, requestView } from "./transcript.js";
import { asText, isText } from "../common/values.js";

const PROMPT_CHARS = 20_000;

/** A tab is drawn again only when one of its `inputs` has changed. Its `texts` tell a search whether to look there. */
export const TABS = {
  conversation: {
    inputs: ({ turns, liveTurns }) => [turns, liveTurns],
    draw: (exchange) => [request(exchange), reply(exchange)],
  },
  prompt: {
    inputs: ({ record }) => [asText(record.annotations.prompt)],
    texts: (record) => [asText(record.annotations?.prompt)],
    draw: promptTab,
  },
  request: {
    inputs: ({ record }) => [record.request],
    texts: (record) => [record.request],
    draw: ({ record }) => body(record, record.request, size(record.request)),
  },
  response: {
    inputs: ({ record }) => [record.response, record.error],
    texts: (record) => [record.response, record.error],
    draw: responseTab,
  },
  context: {
    inputs: ({ context }) => [context],
    draw: ({ context }) => (context ? callContextView(context) : h("p.missing", "Loading…")),
  },
  details: {
    inputs: ({ json }) => [json],
    texts: (_, json) => annotationsOf(json).flatMap((pair) => (pair[0] === "prompt" ? [] : pair)),
    draw: detailsTab,
  },
};

export function reply({ record, status, turns, liveTurns }) {
  return h("div.reply", replyView(liveTurns ?? turns, record, liveTurns !== null), ending(record, status));
}

/** A request that was still arriving, or that `redact` had not passed, is folded anew when it is all there. */
function request({ record, turns }) {
  const element = requestView(turns);
  element.dataset.key = record.request.length;
  return element;
}

export function ending({ state, request, response, error }, status) {
  if (status === "in_flight") return h("p.pending", "In flight");
  if (status === "unheard") return h("p.warning", "The service is not connected, so this reply may have gone on.");
  if (status !== "ended") return null;
  if (state === "disconnected") return h("p.warning", "The client disconnected before the reply was complete.");
  return !request && !response && !error && h("p.missing", "No bodies were recorded for this exchange.");
}

/** Pairs of a name and a JSON text. */
const annotationsOf = (json) => members(new Map(members(json)).get("annotations") ?? "");

function promptTab({ record, json }) {
  const { prompt } = record.annotations;
  const text = isText(prompt) ? prompt : new Map(annotationsOf(json)).get("prompt");
  const note = "The text that the model read, after its chat template.";
  return [caption(note, text), foldedText(h("pre.code"), text, PROMPT_CHARS)];
}

function responseTab({ record }) {
  const note = record.streamed ? "The stream, folded into one reply" : size(record.response);
  return [
    (record.response || !record.error) && body(record, record.response, note),
    record.error && body(record, record.error, "Error"),
  ];
}

/** `onFilter(name, value)` narrows the list to the records that share a value. */
function detailsTab({ record, json, status }, onFilter) {
  const filter = (name, value) => {
    if (value == null || value === "") return null;
    const link = button(".link", h("span", inOneLine(asText(value))), () => onFilter(name, asText(value)));
    link.title = "List the requests with this value";
    return link;
  };
  const fields = new Map(members(json));
  const pairsOf = (field) => members(fields.get(field) ?? "");
  const annotations = pairsOf("annotations").filter(([key]) => key !== "prompt");
  const annotation = ([key, value]) => {
    const text = valueText(value);
    const isFilter = !/^(?:[[{]|null$)/.test(value) && text.length <= 200 && !/[\s:]/.test(key);
    return [key, isFilter ? filter(`annotation.${key}`, text) : codeBlock(text)];
  };
  const pairs = (field) => pairsOf(field).map(([name, value]) => [name, value !== "null" && valueText(value)]);
  const cause = causeOf(record);
  const isLastHeard = record.state === "in_flight" && status !== "in_flight";
  return [
    section("Exchange", [
      ["Id", record.id],
      ["Started", format.moment(record.started_at)],
      ["Route", `${record.method} ${record.url}`],
      ["State", isLastHeard ? "Unknown" : stateName(record)],
      ["Status", record.status_code ? `${record.status_code}` : null],
      ["Model", filter("model", record.model)],
      ["Tool", record.tool],
      ["Called by", filter("id", record.called_by)],
      ["API", record.api],
      ["Streamed", record.streamed ? "yes" : "no"],
      ["Transport", record.transport],
      ["Direction", record.direction],
      ["Upstream", record.upstream],
      ["Made during", cause?.name],
      ["Cause", filter("cause", cause?.id)],
      ["Instance", filter("instance", record.instance)],
      ["Run id", filter("run_id", record.run_id)],
      ["Correlation id", filter("correlation_id", record.correlation_id)],
      ["Trace id", filter("trace_id", record.trace_id)],
      ["User agent", record.user_agent],
      ["Origin", record.origin],
    ]),
    section("Annotations", annotations.map(annotation)),
    section("Tokens and cost", [...pairs("tokens"), ["cost", costWithNote(record)]]),
    section("Usage, as the server counts it", pairs("usage")),
    section("Request headers", pairs("headers")),
    section("Reply headers", replyHeaders(record)),
    section("Query", pairs("query")),
    h(
      "p",
      button("", "Copy the record as JSON", () => copy(indented(json), "Record")),
    ),
  ];
}

const size = (text) => format.bytes(new Blob([text ?? ""]).size);

function body({ state }, text, note) {
  if (text) return [caption(note, text), codeBlock(text)];
  return h("p.note", state === "in_flight" ? "No body so far." : "No body was recorded.");
}

function caption(note, text) {
  return h(
    "div.caption",
    h("span", note),
    button("", "Copy", () => copy(text, "Text")),
  );
}

function section(title, entries) {
  const known = entries.filter(([, value]) => value);
  return (
    known.length > 0 &&
    h(
      "section.facts",
      { "data-key": title },
      h("h3", title),
      h(
        "dl",
        known.map(([name, value]) => [h("dt", inOneLine(name)), h("dd", isText(value) ? inOneLine(value) : value)]),
      ),
    )
  );
}
