// The text of the search box, as the feed's filters: a list of [name, value] pairs.

const IDS = ["id", "run_id", "cause", "correlation_id", "trace_id"];
const FIELDS = `model|api|state|direction|status|since|until|instance|conversation|route|upstream|without|${IDS.join("|")}|q`;
const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
const NAME = String.raw`${FIELDS}|annotation\.(?:${QUOTED}|[^\s:]+)`;
const DAY_AND_TIME = String.raw`\d{4}-\d\d-\d\d \d\d:\d\d\S*`;
const PHRASE = String.raw`(?:${QUOTED}|“[^”]*”)(?=\s|$)`;
/** After these a space may follow the colon, since the value shows that it is a filter and no prose. */
const SPACED = [
  String.raw`status:\s+(?:[1-5]\d\d|[1-5]xx)`,
  String.raw`state:\s+(?:in_flight|completed|failed|disconnected)`,
  String.raw`direction:\s+(?:inbound|outbound)`,
  String.raw`(?:since|until):\s+(?:${DAY_AND_TIME}|\d{4}-?\d\d\S+|[\d.]+[smhdw]|today|yesterday)`,
].join("|");
/** A quoted phrase is matched too, so that no term is found inside it. */
const TERM = new RegExp(
  String.raw`(?:^|\s)(?:${PHRASE}|((?:${SPACED})(?=\s|$)|(?:${NAME}):(?:${QUOTED}|${DAY_AND_TIME}|\S+)))`,
  "gi",
);
const PHRASES = new RegExp(String.raw`(?<=^|\s)${PHRASE}`, "g");
const NAME_AND_SPACE = new RegExp(String.raw`(?<=(?:^|\s)(?:${NAME}):)\s+`, "gi");
const UNFINISHED = new RegExp(String.raw`(?:^|\s)(${NAME}):("(?:[^"\\]|\\.)*)?$`, "i");
const IS_FILTER = new RegExp(String.raw`^(?:${FIELDS}|annotation\..+)$`, "s");
const NAME_AND_VALUE = new RegExp(String.raw`^(\w+\.?)(${QUOTED}(?=:)|[^:]*):(.*)$`, "s");
// A box of one line drops these.
const ESCAPES = { "\n": "n", "\r": "r" };
const LOWER_CASE_VALUES = ["api", "state", "direction"];

export const isFilter = (name) => IS_FILTER.test(name);
/** Only an annotation can be asked to be empty. */
export const isSet = ([name, value]) => value !== "" || name.startsWith("annotation.");

/** `name:value` terms are filters, and what is left is text to look for. */
export function readSearch(text) {
  const terms = [...text.matchAll(TERM)].filter(([, term]) => term).map(([, term]) => readTerm(term));
  const rest = text.replace(TERM, (all, term) => (term ? "" : all)).trim();
  return [...terms, ...readPhrases(rest).map((phrase) => ["q", phrase])].filter(isSet);
}

export function writeSearch(filters) {
  const isPlain = (filter) => filter[0] === "q" && JSON.stringify(readSearch(filter[1])) === JSON.stringify([filter]);
  const phrase = filters.findLast(isPlain);
  const terms = filters.filter((filter) => filter !== phrase).map(([name, value]) => `${name.replace(/(?<=^annotation\.).+/s, (key) => quote(key, /[\s":]/))}:${quote(value)}`);
  return [...terms, phrase?.[1] ?? ""].join(" ").trim();
}

/** What to say of a term at the end that has no value yet, or "". */
export function unfinishedHint(text) {
  const [, name, quoted] = UNFINISHED.exec(text) ?? [];
  return !name ? "" : quoted ? `Close the quotes to filter by ${name}.` : `Add a value to filter by ${name}.`;
}

/** The filters that a phrase may have been meant as: an id of any kind, a link to an exchange or a run, or `name: value`. */
export function otherReadings(phrase) {
  const linked = /^https?:\S*[#&](id=[^\s&]+)$/.exec(phrase);
  const id = linked ? new URLSearchParams(linked[1]).get("id") : /^\S{1,256}$/.test(phrase) && phrase;
  if (id) return IDS.map((name) => [[name, id]]);
  const closedUp = phrase.replace(NAME_AND_SPACE, "");
  return closedUp === phrase ? [] : [readSearch(closedUp)];
}

/** Quotes mark phrases, but in a piece of JSON they are part of the text. */
function readPhrases(text) {
  const unquoted = text.replace(PHRASES, "").trim();
  if (/["{}[\]]|^[:,]|[:,]$/.test(unquoted)) return [text];
  return [...(text.match(PHRASES) ?? []).map((phrase) => phrase.slice(1, -1).replace(/\\(["\\])/g, "$1")), unquoted];
}

/** A name is in any case, but an annotation's key is the service's own. */
function readTerm(term) {
  const [, word, key, rest] = NAME_AND_VALUE.exec(term);
  const [name, value] = [word.toLowerCase() + unquote(key), unquote(rest.trim())];
  return [name, LOWER_CASE_VALUES.includes(name) ? value.toLowerCase() : value];
}

function quote(value, needsQuotes = /[\s"]|^$/) {
  return needsQuotes.test(value) ? `"${value.replace(/["\\\n\r]/g, (found) => `\\${ESCAPES[found] ?? found}`)}"` : value;
}

function unquote(value) {
  const unescaped = (_, letter) => Object.keys(ESCAPES).find((found) => ESCAPES[found] === letter) ?? letter;
  return /^".*"$/s.test(value) ? value.slice(1, -1).replace(/\\(.)/g, unescaped) : value;
}
