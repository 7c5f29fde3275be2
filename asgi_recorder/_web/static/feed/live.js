// The text of one exchange in flight, gathered from the feed's deltas.

const TAIL_CHARS = 240;
const MAX_CHARS = 200_000;

export class LiveText {
  tail = "";
  heardAt = 0;
  /** Each is `{kind, choice, name, text}`, in the order in which they began. */
  #pieces = new Map();
  #turns = null;
  #size = 0;
  #lastKey = null;

  /** `isWhole` holds while nothing was missed. After that only the tail is kept, and readers ask for the record. */
  constructor(isWhole) {
    this.isWhole = isWhole;
  }

  /** The reply so far, as the turns route gives one. It is the same list until more text comes. */
  get turns() {
    if (this.#turns) return this.#turns;
    const choices = [...Map.groupBy(this.#pieces.values(), (piece) => piece.choice)].sort(([a], [b]) => a - b);
    return (this.#turns = choices.map(([choice, pieces]) => ({
      role: "assistant",
      source: "response",
      choice: choices.length > 1 || choice ? choice : undefined,
      parts: pieces.map(asPart),
    })));
  }

  add({ kind, choice, index, name, text, gap }) {
    const key = `${choice} ${index} ${kind}`;
    const lead = key === this.#lastKey ? "" : ` ${name ? `${name} ` : ""}`;
    this.tail = (this.tail + lead + text).slice(-TAIL_CHARS).replace(/^[\udc00-\udfff]/, "");
    this.#lastKey = key;
    this.heardAt = performance.now();
    this.#turns = null;
    this.#size += text.length;
    if (gap || this.#size > MAX_CHARS) this.isWhole = false;
    if (!this.isWhole) return this.#pieces.clear();

    if (!this.#pieces.has(key)) this.#pieces.set(key, { kind, choice, name: "", text: "" });
    const piece = this.#pieces.get(key);
    piece.name = name ?? piece.name;
    piece.text += text;
  }
}

function asPart({ kind, name, text }) {
  return kind === "tool" ? { type: "tool_call", name, arguments: text } : { type: kind, text, citations: [] };
}
