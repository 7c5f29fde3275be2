// What a searched phrase matches: in any case, across line breaks, and however JSON escapes or indents it.

import { parse } from "../common/values.js";

// Each JSON text that holds another doubles its backslashes. Without a bound, a run of them takes quadratic time.
const MOST_BACKSLASHES = 8;
const ESCAPE = String.raw`\\{1,${MOST_BACKSLASHES}}`;
const ESCAPED_SPACE = `${ESCAPE}(?:[nrtf]|u00(?:0[9ad]|20|a0|85)|u20(?:0[0-9a]|2[89f]|5f)|u3000)`;
const SPACES = String.raw`(?=\s|${ESCAPED_SPACE})\s*(?:${ESCAPED_SPACE}\s*)*`;
/** Where JSON has white space or none, as it was sent or shown. */
const INDENTS = /(?<=[{[]|":)\s*|\s*(?=[}\]])|(?<=,)\s*(?=["{[])|(?<=\d,)(?=[\d-])/u;

/** A global RegExp for any of the phrases, or null if there is none. */
export function patternFor(phrases) {
  const spellings = phrases.flatMap((text) => [text, text.normalize("NFC"), text.normalize("NFD"), unescaped(text)]);
  const sources = [...new Set(spellings.map((text) => text.trim()))].filter(Boolean).map(source);
  return sources.length ? new RegExp(sources.join("|"), "giu") : null;
}

/** For a phrase that was copied from a body. */
function unescaped(phrase) {
  return parse(`"${phrase.replace(/\\.|"/g, (found) => (found === '"' ? '\\"' : found))}"`) ?? phrase;
}

function source(phrase) {
  const stretches = phrase.split(INDENTS).filter(Boolean);
  return stretches.map((stretch) => stretch.replace(/\s+|\\+|ss|[^]/giu, spelled)).join(`(?:${SPACES})?`);
}

/** Of a run of white space, a run of backslashes, "ss" or one character. */
function spelled(text) {
  if (!text.trim()) return SPACES;
  if (text[0] === "\\") return String.raw`\\{${text.length},${text.length * MOST_BACKSLASHES}}`;
  if (/^(?:ss|ß)$/iu.test(text)) return `(?:ss|ß|${escaped("ß")})`;
  const literal = String.raw`\u{${text.codePointAt(0).toString(16)}}`;
  // No encoder escapes these.
  if (/[a-z\d]/i.test(text)) return literal;
  const cases = [...new Set([text, text.toLowerCase(), text.toUpperCase()])].map(escaped);
  return `(?:${'"/'.includes(text) ? `(?:${ESCAPE})?` : ""}${literal}|${cases.join("|")})`;
}

function escaped(text) {
  return text.replace(/[^]/g, (unit) => `${ESCAPE}u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
}
