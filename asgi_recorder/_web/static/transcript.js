// Draws a conversation.

import { readError, readReply, readRequest } from "./conversation.js";
import { h, setText } from "./dom.js";
import { foldedList, foldedText } from "./folding.js";
import { plural } from "./format.js";
import { codeBlock } from "./json.js";
import { asText, isText } from "./values.js";

const ROLES = ["system", "user", "assistant", "tool", "gap"];
const REQUEST_CHARS = 1600;
const REPLY_CHARS = 20_000;
const SETTING_CHARS = 60;
const FENCED = /(^```[^]*?(?:^```$|(?![^])))/m;

export function requestView(record) {
  return orAsSent(record.request, () => {
    const { settings, tools, turns } = readRequest(record);
    const view = { names: callNames(turns), limit: REQUEST_CHARS };
    return [
      settings.length > 0 && settingsView(settings),
      tools.length > 0 && toolsView(tools),
      foldedList(turns, { head: 2, tail: 6, noun: "turns" }, (turn) => turnView(turn, view)),
    ];
  });
}

export function replyView(record) {
  const turns = orAsSent(record.response, () => {
    const found = readReply(record);
    const view = { names: callNames(found), limit: REPLY_CHARS };
    const shown = record.error || record.state === "in_flight" ? found.filter((turn) => turn.blocks.length) : found;
    return foldedList(shown, { head: 12, tail: 1, noun: "choices" }, (turn) => turnView(turn, view));
  });
  return [turns, record.error && orAsSent(record.error, () => errorView(record))];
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

/** Bodies come from outside, and one can be nested deeper than the stack. It is then shown as it is. */
function orAsSent(text, render) {
  try {
    return render();
  } catch {
    return h("pre.code", foldedText(text ?? "", REPLY_CHARS));
  }
}

function callNames(turns) {
  const calls = turns.flatMap((turn) => turn.blocks).filter((block) => block.kind === "call" && block.id);
  return new Map(calls.map((call) => [call.id, call.name]));
}

function settingsView(settings) {
  const chips = foldedList(settings, { head: 24, tail: 0, noun: "settings" }, ([name, value]) => {
    const text = asText(value);
    if (text.length <= SETTING_CHARS) return h("span.chip", h("span", name), " ", text);
    return h("details.chip", h("summary", name), codeBlock(value));
  });
  return h("div.settings", chips);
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

function errorView(record) {
  const { message, facts, rest } = readError(record.error);
  const title = record.status_code >= 400 ? `Error ${record.status_code}` : "Error after the reply began";
  return h(
    "div.error",
    h(
      "h3",
      title,
      facts.map((fact) => h("code", fact)),
    ),
    message && h("div.text", foldedText(message, REQUEST_CHARS)),
    rest && codeBlock(rest),
  );
}

function turnView({ role, label, blocks }, view) {
  return turnFrame(role, label, blocks.length ? blocksView(blocks, view) : h("p.note", "No content"));
}

function turnFrame(role, label, content) {
  const known = ROLES.includes(role) ? role : "other";
  return h("article.turn", { "data-role": known }, label && h("h3", label), h("div.blocks", content));
}

function blocksView(blocks, view) {
  return foldedList(blocks, { head: 40, tail: 10, noun: "parts" }, (block) => blockView(block, view));
}

function blockView(block, view) {
  switch (block.kind) {
    case "text":
      return [
        block.text && proseFrame("text", [foldedText(block.text, view.limit)].flat().map(withFences)),
        block.sources?.length > 0 &&
          h(
            "ul.sources",
            block.sources.map((source) => h("li", source)),
          ),
      ];
    case "reasoning":
      if (!block.text) return h("p.note", "Reasoning, with no readable text");
      return proseFrame("reasoning", foldedText(block.text, REQUEST_CHARS));
    case "refusal":
      return proseFrame("refusal", foldedText(block.text, view.limit));
    case "call":
      return callFrame("Call", h("b", block.name), block.id, block.input !== "" && codeBlock(block.input));
    case "result":
      return resultView(block, view);
    case "media":
      return h("div.media", h("b", block.name), h("span", foldedText(block.text, 400)));
    case "table":
      return tableView(block);
    case "note":
      return h("p.note", block.text);
    default:
      return [block.name && h("p.note", block.name), codeBlock(block.value)];
  }
}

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

function resultView({ id, blocks, isError }, view) {
  const asCode = (block) =>
    block.kind === "text" && !block.sources?.length ? { kind: "data", value: block.text } : block;
  const name = h("b", view.names.get(id) ?? "");
  const frame = callFrame(isError ? "Failed" : "Result", name, id, blocksView(blocks.map(asCode), view));
  frame.classList.add(isError ? "failed" : "result");
  return frame;
}

function tableView({ headings, rows }) {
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
