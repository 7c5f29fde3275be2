// JSON, indented and coloured. It is laid out from its own text and never from a parsed value, so what is shown is
// what was sent: large integers, repeated keys and the order of keys all survive.

import { h } from "../common/dom.js";
import { foldedText, more } from "./folding.js";
import { count } from "../common/format.js";
import { isText, parse } from "../common/values.js";

const COLOURED_TOKENS = 4000;
const STRING_CHARS = 4000;
const MAX_INDENT = 24;
const NUMBER = /^[-\d]/;

/** A string is taken as JSON text, and shown as plain text if it is not. */
export function codeBlock(value) {
  const text = isText(value) ? value : JSON.stringify(value);
  const isJson = /^\s*[[{]/.test(text) && parse(text) !== undefined;
  return h("pre.code", isJson ? coloured(layOut(tokens(text))) : foldedText(text, STRING_CHARS));
}

function coloured(pieces) {
  const rest = () =>
    pieces
      .slice(COLOURED_TOKENS)
      .map(([, text]) => text)
      .join("");
  const nodes = pieces
    .slice(0, COLOURED_TOKENS)
    .map(([kind, text]) => (kind ? h(`span.${kind}`, foldedText(text, STRING_CHARS)) : text));
  if (pieces.length <= COLOURED_TOKENS) return nodes;
  // The rest is plain: a hundred thousand coloured numbers would stall the page.
  return [nodes, more(`Show ${count(rest().length)} more characters`, rest, rest)];
}

function tokens(text) {
  const found = [];
  const next = /["[\]{}:,]|[^\s"[\]{}:,]+/g;
  for (let match = next.exec(text); match; match = next.exec(text)) {
    if (match[0] === '"') {
      let end = next.lastIndex;
      while (text[end] !== '"') end += text[end] === "\\" ? 2 : 1;
      next.lastIndex = end + 1;
    }
    found.push(text.slice(match.index, next.lastIndex));
  }
  return found;
}

/** Pairs of a colour and a text. A list of numbers stays on one line, which wraps. */
function layOut(all) {
  const pieces = [];
  const isInline = [];
  const newLine = () => `\n${"  ".repeat(Math.min(isInline.length, MAX_INDENT))}`;
  all.forEach((token, index) => {
    const next = all[index + 1];
    if (token === "{" || token === "[") {
      isInline.push(next === "}" || next === "]" || NUMBER.test(next));
      pieces.push(["", isInline.at(-1) ? token : token + newLine()]);
    } else if (token === "}" || token === "]") {
      pieces.push(["", isInline.pop() ? token : newLine() + token]);
    } else if (token === "," || token === ":") {
      pieces.push(["", token + (token === ":" || isInline.at(-1) ? " " : newLine())]);
    } else {
      pieces.push([next === ":" ? "key" : token[0] === '"' ? "string" : "literal", token]);
    }
  });
  return pieces;
}
