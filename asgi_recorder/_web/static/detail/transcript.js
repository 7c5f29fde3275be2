// Draws the turns that the server made of an exchange.

import { h, setText } from "../common/dom.js";
import { foldedList, foldedText } from "./folding.js";
import { count, plural } from "../common/format.js";
import { codeBlock } from "./json.js";
import { isText } from "../common/values.js";

const ROLES = ["system", "user", "assistant", "tool", "gap"];
const COLUMNS = { embedding: ["Input", "Dimensions", "Vector"], ranking: ["Document", "Score", "Text"] };
const REQUEST_CHARS = 1600;
const REPLY_CHARS = 20_000;
const SETTING_CHARS = 60;
const FENCED = /(^```[^]*?(?:^```$|(?![^])))/m;

export function requestView(turns) {
  const [[head], rest] = split(turns, (turn) => turn.role === "settings" && turn.parts[0]?.json);
  const [tools, settings] = split(head?.parts ?? [], (part) => part.type === "tool_definition");
  const asked = rest.filter((turn) => turn.source === "request");
  return [
    settingsView(settings.filter(({ json }) => json !== "null")),
    tools.length > 0 && toolsView(tools),
    foldedList(asked, { head: 2, tail: 6, noun: "turns" }, (turn) => turnView(turn, REQUEST_CHARS)),
  ];
}

export function replyView(turns, record) {
  const answered = turns.filter((turn) => turn.source === "response");
  const [errors, said] = split(answered, (turn) => turn.role === "error");
  const shown = errors.length || record.state === "in_flight" ? said.filter((turn) => turn.parts.length) : said;
  return [
    foldedList(shown, { head: 12, tail: 1, noun: "choices" }, (turn) => turnView(turn, REPLY_CHARS)),
    errors.map(({ parts: [error] }) => errorView(error, record.status_code)),
  ];
}

/** Draws a `LiveText` by appending to what is there, so that a selection in it holds. */
export class LiveView {
  element = h("div");
  #turns = new Map();
  #pieces = new Map();

  constructor(live) {
    this.live = live;
  }

  paint() {
    for (const piece of this.live.pieces.values()) {
      if (!this.#pieces.has(piece)) this.#pieces.set(piece, this.#add(piece));
      const { text, name } = this.#pieces.get(piece);
      text.appendData(piece.text.slice(text.length));
      if (name) setText(name, piece.name);
    }
  }

  #add({ kind, choice }) {
    if (!this.#turns.has(choice)) {
      const turn = turnFrame("assistant", choice ? `assistant · choice ${choice}` : "assistant", []);
      this.#turns.set(choice, this.element.appendChild(turn).lastChild);
    }
    const text = document.createTextNode("");
    const name = kind === "tool" && h("b");
    const block = name ? callFrame("Call", name, "", h("pre.code", text)) : proseFrame(kind, text);
    this.#turns.get(choice).append(block);
    return { text, name };
  }
}

const split = (items, test) => [items.filter(test), items.filter((item) => !test(item))];

function settingsView(settings) {
  const chips = foldedList(settings, { head: 24, tail: 0, noun: "settings" }, ({ name, json }) => {
    const text = json.startsWith('"') ? JSON.parse(json) : json;
    if (text.length <= SETTING_CHARS) return h("span.chip", h("span", name), " ", text);
    return h("details.chip", h("summary", name), codeBlock(text));
  });
  return settings.length > 0 && h("div.settings", chips);
}

function toolsView(tools) {
  const summary = h(
    "summary",
    h("b", plural(tools.length, "tool")),
    h("span.names", tools.map((tool) => tool.name).join(", ")),
  );
  const definitions = foldedList(tools, { head: 40, tail: 0, noun: "tools" }, ({ name, description, schema }) =>
    h(
      "div.definition",
      h("b", name),
      description && h("div.text", foldedText(description, REQUEST_CHARS)),
      schema && codeBlock(schema),
    ),
  );
  return h("details.definitions", summary, definitions);
}

function errorView({ message, codes, details }, status) {
  const title = status >= 400 ? `Error ${status}` : "Error after the reply began";
  return h(
    "div.error",
    h(
      "h3",
      title,
      codes.map((code) => h("code", code)),
    ),
    message && h("div.text", foldedText(message, REQUEST_CHARS)),
    details && codeBlock(details),
  );
}

function turnView({ role, label, name, choice, finish_reason, parts }, limit) {
  const [first] = parts;
  if (first?.type === "raw") return h("pre.code", foldedText(first.text, REPLY_CHARS));
  if (role === "other" && first?.type === "omitted") return turnFrame("gap", "", partsView(parts, limit));
  const title = [label ?? role, name, choice != null && `choice ${choice}`, finish_reason].filter(Boolean).join(" · ");
  const columns = COLUMNS[parts.find((part) => COLUMNS[part.type])?.type];
  const content = columns ? tableView(columns, parts.map(cells)) : partsView(parts, limit);
  return turnFrame(role === "developer" ? "system" : role, title, first ? content : h("p.note", "No content"));
}

function turnFrame(role, label, content) {
  const known = ROLES.includes(role) ? role : "other";
  return h("article.turn", { "data-role": known }, label && h("h3", label), h("div.blocks", content));
}

function partsView(parts, limit) {
  return foldedList(parts, { head: 40, tail: 10, noun: "parts" }, (part) => partView(part, limit));
}

function partView(part, limit) {
  switch (part.type) {
    case "text":
      return [
        part.text && proseFrame("text", [foldedText(part.text, limit)].flat().map(withFences)),
        part.citations.length > 0 && h("ul.sources", part.citations.map(citationView)),
      ];
    case "reasoning":
      if (!part.text) return h("p.note", "Reasoning, with no readable text");
      return proseFrame("reasoning", foldedText(part.text, REQUEST_CHARS));
    case "refusal":
      return proseFrame("refusal", foldedText(part.text, limit));
    case "tool_call":
      return callView(part);
    case "tool_result":
      return resultView(part, limit);
    case "media":
      return h("div.media", h("b", part.kind), h("span", foldedText(part.description, 400)));
    case "omitted":
      return h("p.note", omission(part));
    default:
      return [part.name && h("p.note", part.name), codeBlock(part.text)];
  }
}

const citationView = ({ title, url, text }) => h("li", [title, url || text].filter(Boolean).join(" · "));
const omission = (part) => `${plural(part.count, "item")} left out by the recorder`;

/** Fenced code gets a fixed-width font. Every character stays, the fences too. */
function withFences(piece) {
  return isText(piece) ? piece.split(FENCED).map((part, index) => (index % 2 ? h("code", part) : part)) : piece;
}

function proseFrame(kind, text) {
  const body = h("div.text", { dir: "auto" }, text);
  if (kind === "reasoning") return h("details.reasoning", { open: true }, h("summary", "Reasoning"), body);
  return kind === "refusal" ? h("div.refusal", h("b", "Refusal"), body) : body;
}

function callFrame(verb, name, id, content) {
  return h("div.call", h("header", h("span", verb), name, id && h("code", id)), content);
}

function callView({ id, name, arguments: given, details }) {
  return callFrame("Call", h("b", name), id, [given && codeBlock(given), details && codeBlock(details)]);
}

function resultView({ id, name, parts, is_error }, limit) {
  const asCode = (part) => (part.type === "text" && !part.citations.length ? { type: "data", text: part.text } : part);
  const frame = callFrame(is_error ? "Failed" : "Result", h("b", name), id, partsView(parts.map(asCode), limit));
  frame.classList.add(is_error ? "failed" : "result");
  return frame;
}

function cells(part) {
  const index = `${part.index ?? ""}`;
  const rounded = (text) => (text && Number.isFinite(Number(text)) ? Number(text).toFixed(4) : text);
  if (part.type === "ranking") return [index, rounded(part.score), part.text.slice(0, 400)];
  if (part.type !== "embedding") return ["", "", part.type === "omitted" ? omission(part) : (part.text ?? "")];
  if (isText(part.start)) return [index, "base64", part.start];
  const more = part.length > part.start.length ? ", …" : "";
  return [index, count(part.length), part.start.map(rounded).join(", ") + more];
}

function tableView(headings, rows) {
  const line = (cells) =>
    h(
      "div",
      { role: "row" },
      cells.map((cell) => h("span", { role: "cell" }, cell)),
    );
  const head = h(
    "div",
    { role: "row" },
    headings.map((heading) => h("span", { role: "columnheader" }, heading)),
  );
  return h("div.table", { role: "table" }, head, foldedList(rows, { head: 20, tail: 2, noun: "rows" }, line));
}
