// A request and its reply as turns, `{role, label, blocks}`, whichever API they are in.
// A body of no known shape becomes one turn that shows it as it is.

import { blocksOf, gapNote, messageBlocks, result } from "./blocks.js";
import { count, plural } from "./format.js";
import { asList, asText, fullLength, isObject, isText, parse } from "./values.js";

const SPOKEN = ["system", "instructions", "messages", "input", "prompt", "suffix", "query", "documents", "texts"];
const NOT_SETTINGS = [...SPOKEN, "model", "tools", "functions"];
const MESSAGE_FIELDS = ["role", "name", "content", "type", "id", "status", "phase"];
const VECTOR_HEAD = 5;

/** `{settings, tools, turns}`. The settings are the request's other fields, as [name, value] pairs. */
export function readRequest(record) {
  const body = parse(record.request);
  const turns = isObject(body) ? requestTurns(body, record.api) : [];
  if (!turns.length) return { settings: [], tools: [], turns: unknown("Request", record.request) };
  const settings = Object.entries(body).filter(([name, value]) => value !== null && !NOT_SETTINGS.includes(name));
  return { settings, tools: [...asList(body.tools), ...asList(body.functions)].map(tool), turns };
}

export function readReply(record) {
  const body = parse(record.response);
  const turns = isObject(body) && replyTurns(body, parse(record.request));
  if (!turns) return unknown("Response", record.response);
  const strays = body.unrecognized_events;
  return strays ? [...turns, turn("other", "Unrecognized events", [{ kind: "data", name: "", value: strays }])] : turns;
}

/** `{message, facts, rest}` of a record's `error`, wherever its provider puts them. */
export function readError(text) {
  const outer = parse(text);
  const inner = outer?.response?.error ?? outer?.error ?? outer;
  if (!isObject(inner)) return { message: asText(inner) || text, facts: [], rest: null };
  const { type, code, param, ...others } = inner;
  const key = ["message", "detail"].find((name) => isText(others[name]));
  const rest = Object.entries(others).filter(([name, value]) => name !== key && value !== null && value !== "");
  const facts = [...new Set([type, code, param].map(asText))].filter(Boolean);
  return { message: key ? others[key] : "", facts, rest: rest.length ? Object.fromEntries(rest) : null };
}

const turn = (role, label, blocks) => ({ role, label, blocks });

function unknown(label, text) {
  return text ? [turn("other", label, [{ kind: "data", name: "", value: text }])] : [];
}

function requestTurns(body, api) {
  const named = (role, label, content) => (content == null ? [] : [turn(role, label, blocksOf(content))]);
  const isBatch = api === "embeddings" || api === "rerank";
  return [
    ...named("system", "system", body.system),
    ...named("system", "instructions", body.instructions),
    ...named("user", "query", body.query),
    ...itemTurns(body.messages),
    ...(isBatch ? batch("input", body.input) : itemTurns(body.input)),
    ...batch("prompt", body.prompt),
    ...named("user", "suffix", body.suffix),
    ...batch("document", body.documents ?? body.texts),
  ];
}

/** One text, many texts, or token ids in place of either. They are numbered from 0, as replies refer to them. */
function batch(label, value) {
  const isTokens = (item) => Array.isArray(item) && Number.isInteger(item[0]);
  const items = isTokens(value) ? [value] : asList(value);
  let index = 0;
  return items.map((item) => {
    const number = index;
    index += fullLength([item]);
    if (gapNote(item)) return turn("gap", "", [gapNote(item)]);
    const blocks = isTokens(item)
      ? [{ kind: "data", name: plural(fullLength(item), "token id"), value: item }]
      : blocksOf(item);
    return turn("user", items.length > 1 ? `${label} ${number}` : label, blocks);
  });
}

/** Messages, or the items of the Responses API, in which one assistant turn is several items in a row. */
function itemTurns(items) {
  const turns = [];
  let wasLoose = false;
  for (const item of asList(items)) {
    const next = itemTurn(item);
    const isLoose = !item?.role;
    const last = turns.at(-1);
    if (next.role === "assistant" && last?.role === "assistant" && (isLoose || wasLoose))
      last.blocks.push(...next.blocks);
    else turns.push(next);
    wasLoose = isLoose;
  }
  return turns;
}

function itemTurn(item) {
  if (gapNote(item)) return turn("gap", "", [gapNote(item)]);
  if (isText(item)) return turn("user", "user", blocksOf(item));
  if (!isText(item?.role)) {
    const blocks = blocksOf([item]);
    const role = { result: "tool", call: "assistant", reasoning: "assistant" }[blocks[0]?.kind] ?? "other";
    return turn(role, role, blocks);
  }
  const label = isText(item.name) ? `${item.role} · ${item.name}` : item.role;
  if (item.role === "tool" || item.role === "function")
    return turn("tool", label, [result(item.tool_call_id, item.content)]);
  const blocks = messageBlocks(item);
  const isUnread = !blocks.length && Object.keys(item).some((key) => item[key] && !MESSAGE_FIELDS.includes(key));
  return turn(
    item.role === "developer" ? "system" : item.role,
    label,
    isUnread ? [{ kind: "data", name: "", value: item }] : blocks,
  );
}

function tool(definition) {
  if (!isObject(definition)) return { name: asText(definition), description: "", schema: null };
  const { name, description, type, ...rest } = [definition.function, definition.custom, definition].find(isObject);
  const schema = rest.parameters ?? rest.input_schema ?? (Object.keys(rest).length ? rest : null);
  return { name: asText(name ?? type), description: asText(description), schema };
}

/** Null if the shape is not known. */
function replyTurns(body, request) {
  if (Array.isArray(body.choices)) return body.choices.map((choice) => choiceTurn(choice, body));
  if (Array.isArray(body.output))
    return [
      turn(
        "assistant",
        "assistant",
        body.output.flatMap((item) => itemTurn(item).blocks),
      ),
    ];
  if (Array.isArray(body.content) && body.role) return [turn("assistant", "assistant", blocksOf(body.content))];
  if (isObject(body.message)) return [turn("assistant", "assistant", messageBlocks(body.message))];

  const items = asList(body.data ?? body.results);
  if (items.some((item) => item?.embedding)) {
    return [
      turn("assistant", plural(fullLength(items), "embedding"), [
        table(["Input", "Dimensions", "Vector"], items, vector),
      ]),
    ];
  }
  if (items.some((item) => Number.isFinite(item?.relevance_score ?? item?.score))) {
    const documents = asList(request?.documents ?? request?.texts);
    // Once a list is shortened, its positions are no longer the indexes.
    const known = fullLength(documents) === documents.length ? documents : [];
    return [turn("assistant", "ranking", [table(["Document", "Score", "Text"], items, (item) => ranked(item, known))])];
  }
  return null;
}

function choiceTurn(choice, body) {
  if (!isObject(choice)) return itemTurn(choice);
  const message = [choice.message, choice.delta].find(isObject) ?? { ...choice, content: choice.text };
  const facts = body.choices.length > 1 ? [`choice ${asText(choice.index)}`, asText(choice.finish_reason)] : [];
  const cited = { ...message, annotations: message.annotations ?? body.citations };
  return turn("assistant", ["assistant", ...facts].filter(Boolean).join(" · "), messageBlocks(cited));
}

function table(headings, items, cells) {
  return {
    kind: "table",
    headings,
    rows: items.map((item) => (isObject(item) ? cells(item) : ["", "", asText(item)])),
  };
}

function vector({ index, embedding }) {
  if (!Array.isArray(embedding))
    return [asText(index), isText(embedding) ? "base64" : "", asText(embedding).slice(0, 200)];
  const head = embedding
    .slice(0, VECTOR_HEAD)
    .map((value) => (Number.isFinite(value) ? value.toFixed(4) : asText(value).slice(0, 40)));
  return [asText(index), count(fullLength(embedding)), head.join(", ") + (embedding.length > VECTOR_HEAD ? ", …" : "")];
}

function ranked({ index, relevance_score, score, document }, documents) {
  const text = document ?? (Number.isInteger(index) ? documents[index] : "");
  const value = relevance_score ?? score;
  return [
    asText(index),
    Number.isFinite(value) ? value.toFixed(4) : asText(value),
    asText(text?.text ?? text).slice(0, 400),
  ];
}
