// Draws the turns that the server made of an exchange.

import { copyButton } from "../common/clipboard.js";
import { h } from "../common/dom.js";
import { foldedList, foldedText } from "./folding.js";
import { count, plural } from "../common/format.js";
import { errorHeaders, retryAfter } from "./headers.js";
import { codeBlock, inOneLine, members, valueText } from "./json.js";
import { mediaView } from "./media.js";
import { isText } from "../common/values.js";

const ROLES = ["system", "user", "assistant", "tool", "gap"];
const COLUMNS = { embedding: ["Input", "Dimensions", "Vector"], ranking: ["Document", "Score", "Text"] };
/** How many characters of each kind are shown. Text that is seen arriving is all shown. */
const REQUEST = { text: 1600, reasoning: 1600, code: 4000 };
const REPLY = { ...REQUEST, text: 20_000 };
export const BRIEF = { text: 600, reasoning: 600, code: 400 };
const LIVE = { text: Infinity, reasoning: Infinity, code: Infinity };
const NOTE_CHARS = 400;
const SETTING_CHARS = 60;
const FENCED = /(^```[^]*?(?:^```$|(?![^])))/m;

export function requestView(turns, limits = REQUEST) {
  const [[head], rest] = split(turns, (turn) => turn.role === "settings" && turn.parts[0]?.json);
  const [tools, settings] = split(head?.parts ?? [], (part) => part.type === "tool_definition");
  const asked = rest.filter((turn) => turn.source === "request");
  const host = h(
    "div.request",
    settingsView(settings.map(({ name, json }) => [name, json])),
    tools.length > 0 && toolsView(tools),
  );
  return foldedList(host, asked, { head: 2, tail: 6, noun: "turns" }, (turn) => turnView(turn, limits));
}

export function replyView(turns, record, isLive = false) {
  const answered = turns.filter((turn) => turn.source === "response");
  const [errors, said] = split(answered, (turn) => turn.role === "error");
  const shown = errors.length || record.state === "in_flight" ? said.filter((turn) => turn.parts.length) : said;
  const hasFailed = record.status_code >= 400 || record.state === "failed";
  const draw = (turn) => turnView(turn, isLive ? LIVE : REPLY);
  return [
    foldedList(h("div.turns"), shown, { head: 12, tail: 1, noun: "choices" }, draw),
    errors.map(({ parts: [error] }) => errorView(error, record)),
    !errors.length && hasFailed && errorView({ codes: [record.finish_reason].filter(Boolean) }, record),
  ];
}

const split = (items, test) => [items.filter(test), items.filter((item) => !test(item))];
const readable = (text, limits) => codeBlock(text, { decodes: true, limit: limits.code });

/** Of pairs of a name and a JSON text. */
function settingsView(settings) {
  const given = settings.filter(([, json]) => json !== "null");
  return given.length > 0 && foldedList(h("div.settings"), given, { head: 24, tail: 0, noun: "settings" }, chip);
}

function chip([name, json]) {
  const text = valueText(json) || json;
  if (text.length <= SETTING_CHARS) return h("span.chip", h("span", name), " ", inOneLine(text));
  return h("details.chip", h("summary", name), codeBlock(text));
}

function toolsView(tools) {
  const summary = h(
    "summary",
    h("b", plural(tools.length, "tool")),
    h("span.names", tools.map((tool) => tool.name).join(", ")),
  );
  return foldedList(h("details.definitions", summary), tools, { head: 40, tail: 0, noun: "tools" }, definitionView);
}

/** A tool with no schema of its own has its other members in that place already. */
function definitionView({ name, description, schema, json }) {
  const others = members(json).filter(([key]) => !["name", "description", "type"].includes(key));
  const [schemas, settings] = split(others, ([, value]) => valueText(value) === schema);
  return h(
    "div.definition",
    h("b", name),
    schemas.length > 0 && settingsView(settings),
    description && foldedText(h("div.text"), description, REQUEST.text),
    schema && codeBlock(schema),
  );
}

function errorView({ message, codes, details }, record) {
  const { status_code: status, streamed } = record;
  const title = status >= 400 ? `Error ${status}` : streamed ? "Error after the reply began" : "Error in the reply";
  const others = codes.filter((code) => status < 400 || code !== `${status}`);
  return h(
    "div.error",
    h(
      "h3",
      title,
      others.map((code) => h("code", code)),
      retryAfter(record) && h("span.retry", retryAfter(record)),
    ),
    message && foldedText(h("div.text"), message, REQUEST.text),
    details && readable(details, REQUEST),
    errorHeaders(record),
  );
}

function turnView({ role, label, name, choice, finish_reason, place, parts }, limits) {
  const [first] = parts;
  if (first?.type === "raw") return foldedText(h("pre.code"), first.text, REPLY.text);
  const isGap = role === "other" && first?.type === "omitted";
  const kind = isGap ? "gap" : role === "developer" ? "system" : ROLES.includes(role) ? role : "other";
  const title = [label ?? role, name, choice != null && `choice ${choice}`, finish_reason].filter(Boolean).join(" · ");
  const columns = COLUMNS[parts.find((part) => COLUMNS[part.type])?.type];
  const blocks = columns
    ? h("div.blocks", tableView(columns, parts.map(cells)))
    : partsView(h("div.blocks", !first && h("p.note", "No content")), parts, limits);
  const head = !isGap && h("div.speaker", title && h("h3", title), place && h("code.place", placeInWords(place)));
  return h("article.turn", { "data-role": kind, "data-key": choice ?? 0 }, head, blocks);
}

/** As a provider's error names it. One turn of the Responses API may be several items. */
function placeInWords({ key, index, count }) {
  return [key, h("wbr"), `[${index}${count > 1 ? `-${index + count - 1}` : ""}]`];
}

function partsView(host, parts, limits) {
  return foldedList(host, parts, { head: 40, tail: 10, noun: "parts" }, (part) => partView(part, limits));
}

function partView(part, limits) {
  switch (part.type) {
    case "text":
      return [
        part.text && prose(part.text, limits.text, withFences(part.text)),
        part.citations.length > 0 && h("ul.sources", part.citations.map(citationView)),
      ];
    case "reasoning":
      if (!part.text) return h("p.note", "Reasoning, with no readable text");
      return h("details.reasoning", { open: true }, h("summary", "Reasoning"), prose(part.text, limits.reasoning));
    case "refusal":
      return h("div.refusal", h("b", "Refusal"), prose(part.text, limits.text));
    case "tool_call":
      return callView(part, limits);
    case "tool_result":
      return resultView(part, limits);
    case "media":
      return mediaView(part);
    case "omitted":
      return h("p.note", omission(part));
    default:
      return [part.name && h("p.note", part.name), readable(part.text, limits)];
  }
}

const prose = (text, limit, draw) => foldedText(h("div.text", { dir: "auto" }), text, limit, draw);
const omission = (part) => `${plural(part.count, "item")} left out by the recorder`;

function citationView({ title, url, text }) {
  return foldedText(h("li"), [title, url, text].filter(Boolean).join(" · "), NOTE_CHARS);
}

/** Draws a stretch of the text, in which fenced code gets a fixed-width font. Every character stays, the fences too. */
function withFences(text) {
  const pieces = text.split(FENCED);
  return (from, to) => {
    let end = 0;
    return pieces.map((piece, index) => {
      const start = end;
      end += piece.length;
      const shown = text.slice(Math.max(from, start), Math.min(to, end));
      return shown && index % 2 ? h("code", shown) : shown;
    });
  };
}

const callHead = (verb, name, id, ...more) => h("header", h("span", verb), h("b", name), id && h("code", id), more);

function callView({ id, name, arguments: given, details }, limits) {
  // Arguments that are shown without their escapes are no longer JSON.
  const asSent = given.includes("\\") && copyButton(given, "Arguments", "Copy the arguments as they were sent");
  return h(
    "div.call",
    callHead("Call", name, id, asSent),
    given && codeBlock(given, { decodes: true, mayBeCut: true, limit: limits.code }),
    details && readable(details, limits),
  );
}

function resultView({ id, name, parts, is_error, details }, limits) {
  const asCode = (part) => (part.type === "text" && !part.citations.length ? { type: "data", text: part.text } : part);
  const host = h(`div.call.${is_error ? "failed" : "result"}`, callHead(is_error ? "Failed" : "Result", name, id));
  return partsView(host, [...parts.map(asCode), ...(details ? [{ type: "data", text: details }] : [])], limits);
}

function cells(part) {
  const index = `${part.index ?? ""}`;
  if (part.type === "ranking") return [index, part.score, part.text];
  if (part.type !== "embedding") return ["", "", part.type === "omitted" ? omission(part) : (part.text ?? "")];
  const isCut = part.length > part.start.length;
  const start = isText(part.start) ? part.start + (isCut ? "…" : "") : part.start.join(", ") + (isCut ? ", …" : "");
  return [index, count(part.dimensions), start];
}

function tableView(headings, rows) {
  const line = (cells) =>
    h(
      "div",
      { role: "row" },
      cells.map((cell) => foldedText(h("span", { role: "cell" }), cell, NOTE_CHARS)),
    );
  const head = h(
    "div",
    { role: "row" },
    headings.map((heading) => h("span", { role: "columnheader" }, heading)),
  );
  return foldedList(h("div.table", { role: "table" }, head), rows, { head: 20, tail: 2, noun: "rows" }, line);
}
