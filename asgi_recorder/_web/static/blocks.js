// The parts of a message in any API, as blocks of a few kinds:
//   text {text, sources}, reasoning {text}, refusal {text}, call {name, id, input}, result {id, blocks, isError},
//   media {name, text}, note {text}, and data {name, value} for whatever is not understood.

import { plural } from "./format.js";
import { asList, asText, isObject, isText, omitted } from "./values.js";

const MEDIA = /^(?:input_|output_)?(image|audio|video|file|document)(?:_url)?$/;

export function blocksOf(content) {
  return asList(content).flatMap(partBlocks).filter(Boolean);
}

/** A chat message keeps its reasoning, calls and the rest beside its content. */
export function messageBlocks(message) {
  const details = asList(message.reasoning_details);
  const thought = [message.reasoning_content, message.reasoning, message.thinking].find((text) => text && isText(text));
  const blocks = [
    (thought || details.length > 0) && { kind: "reasoning", text: thought ?? plainText(details) },
    ...blocksOf(message.content),
    message.refusal && { kind: "refusal", text: asText(message.refusal) },
    isObject(message.audio) && {
      kind: "media",
      name: "audio",
      text: asText(message.audio.transcript ?? message.audio.id),
    },
    ...blocksOf(message.images),
    ...[...asList(message.tool_calls), ...asList(message.function_call)].map(chatCall),
    sources(message.annotations).length > 0 && { kind: "text", text: "", sources: sources(message.annotations) },
  ];
  return blocks.filter(Boolean);
}

export function gapNote(value) {
  return omitted(value) > 0 && { kind: "note", text: `${plural(omitted(value), "item")} left out by the recorder` };
}

function partBlocks(part) {
  if (isText(part)) return gapNote(part) || (part && { kind: "text", text: part });
  if (!isObject(part)) return { kind: "data", name: "", value: part };
  const type = asText(part.type);
  if (isText(part.text) && (!type || type.endsWith("text"))) {
    return part.text && { kind: "text", text: part.text, sources: sources(part.citations ?? part.annotations) };
  }
  if (type === "refusal") return { kind: "refusal", text: asText(part.refusal) };
  if (["thinking", "redacted_thinking", "reasoning"].includes(type)) {
    return { kind: "reasoning", text: plainText([part.thinking, part.summary, part.content, part.text].flat()) };
  }
  if (MEDIA.test(type)) return media(MEDIA.exec(type)[1], part);
  if (/tool_use$|_call$/.test(type)) return callBlocks(type, part);
  if (/tool_result$|_output$/.test(type)) {
    return result(part.tool_use_id ?? part.call_id, part.content ?? part.output ?? part.tools, part.is_error === true);
  }
  return { kind: "data", name: type, value: part };
}

export function result(id, content, isError = false) {
  const items = asList(content);
  if (items.length && items.every((item) => item?.type === "web_search_result")) {
    return { kind: "result", id: asText(id), isError, blocks: [{ kind: "text", text: "", sources: sources(items) }] };
  }
  const isParts = items.every((item) => isText(item) || isText(item?.type));
  return {
    kind: "result",
    id: asText(id),
    isError,
    blocks: isParts ? blocksOf(items) : [{ kind: "data", name: "", value: content }],
  };
}

/** A provider's own tools, such as web search, put the call and its outcome in one item. */
function callBlocks(type, part) {
  const { type: _type, id, call_id, name, status, output, outputs, results, result: made, error, ...rest } = part;
  const input = rest.partial_json ?? rest.arguments ?? rest.input ?? rest.action ?? (name ? "" : rest);
  const call = { kind: "call", name: asText(name) || type.replace(/_call$/, ""), id: asText(call_id ?? id), input };
  const outcome = error ?? output ?? outputs ?? results ?? made;
  if (outcome == null) return call;
  if (type === "image_generation_call") return [call, { kind: "media", name: "image", text: asText(outcome) }];
  return [call, result(call.id, outcome, error != null)];
}

function chatCall(call) {
  const body = call?.function ?? call?.custom ?? call;
  if (!isObject(body)) return partBlocks(call);
  return { kind: "call", name: asText(body.name), id: asText(call.id), input: body.arguments ?? body.input ?? "" };
}

/** Media is described and never loaded: an inline one was cut, and an address is somebody else's. */
function media(name, part) {
  const inner = part.source ?? part[part.type] ?? part.image_url ?? part;
  if (inner.type === "text" || inner.type === "content") {
    return [{ kind: "media", name, text: asText(part.title) }, ...blocksOf(inner.data ?? inner.content)];
  }
  const { filename, media_type, format, url, file_url, file_id, data, file_data } = isObject(inner)
    ? inner
    : { url: inner };
  const facts = [part.title, filename, media_type ?? format, url ?? file_url ?? file_id ?? data ?? file_data];
  return { kind: "media", name, text: facts.filter(Boolean).map(asText).join(" · ") };
}

function sources(citations) {
  const lines = asList(citations).map((citation) => {
    const { title, document_title, filename, url, cited_text } = citation?.url_citation ?? citation ?? {};
    const facts = [title ?? document_title ?? filename, url ?? cited_text].filter(Boolean);
    return facts.length ? facts.map(asText).join(" · ") : asText(citation);
  });
  return [...new Set(lines)];
}

function plainText(parts) {
  const texts = parts.map((part) => (isObject(part) ? (part.text ?? part.summary) : part));
  return texts.filter((text) => text && isText(text)).join("\n\n");
}
