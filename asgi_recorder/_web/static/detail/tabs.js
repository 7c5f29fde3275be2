// What each tab shows of a record, apart from the conversation.

import { copy } from "../common/clipboard.js";
import { button, h } from "../common/dom.js";
import { foldedText } from "./folding.js";
import * as format from "../common/format.js";
import { codeBlock } from "./json.js";
import { stateName } from "../list/row.js";
import { asText, isObject } from "../common/values.js";

const PROMPT_CHARS = 20_000;

export function promptTab(record) {
  const text = asText(record.annotations.prompt);
  const note = "The text that the model read, after its chat template.";
  return [caption(note, text), h("pre.code", foldedText(text, PROMPT_CHARS))];
}

export function requestTab(record) {
  return body(record.request, size(record.request));
}

export function responseTab(record) {
  const note = record.streamed ? "The stream, folded into one reply" : size(record.response);
  return [
    (record.response || !record.error) && body(record.response, note),
    record.error && body(record.error, "Error"),
  ];
}

/** `onFilter(name, value)` narrows the list to the records that share a value. */
export function detailsTab(record, onFilter) {
  const filter = (name, value) => {
    if (value == null || value === "") return null;
    const link = button(".link", asText(value), () => onFilter(name, asText(value)));
    link.title = "List the requests with this value";
    return link;
  };
  const { prompt: _prompt, ...annotations } = record.annotations ?? {};
  const annotation = ([key, value]) => {
    if (typeof value === "object") return [key, codeBlock(value)];
    return [
      key,
      asText(value).length <= 200 && !/[\s:]/.test(key) ? filter(`annotation.${key}`, value) : codeBlock(value),
    ];
  };
  return [
    section("Exchange", [
      ["Id", record.id],
      ["Started", format.moment(record.started_at)],
      ["Route", `${record.method} ${record.url}`],
      ["State", stateName(record)],
      ["Status", record.status_code ? `${record.status_code}` : null],
      ["Model", filter("model", record.model)],
      ["API", record.api],
      ["Streamed", record.streamed ? "yes" : "no"],
      ["Direction", record.direction],
      ["Upstream", record.upstream],
      ["Instance", filter("instance", record.instance)],
      ["Correlation id", filter("correlation_id", record.correlation_id)],
      ["Trace id", filter("trace_id", record.trace_id)],
      ["User agent", record.user_agent],
      ["Origin", record.origin],
    ]),
    section("Annotations", Object.entries(annotations).map(annotation)),
    section("Usage", pairs(record.usage)),
    section("Headers", pairs(record.headers)),
    section("Query", pairs(record.query)),
    h(
      "p",
      button("", "Copy the record as JSON", () => copy(JSON.stringify(record, null, 2), "Record")),
    ),
  ];
}

const size = (text) => format.bytes(new Blob([text ?? ""]).size);
const pairs = (values) => Object.entries(isObject(values) ? values : {}).map(([name, value]) => [name, asText(value)]);

function body(text, note) {
  return text ? [caption(note, text), codeBlock(text)] : h("p.note", "No body was recorded.");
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
      h("h3", title),
      h(
        "dl",
        known.map(([name, value]) => [h("dt", name), h("dd", value)]),
      ),
    )
  );
}
