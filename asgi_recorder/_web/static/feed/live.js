// The text of one exchange in flight, gathered from the feed's deltas.

const TAIL_CHARS = 240;
const MAX_CHARS = 200_000;

export class LiveText {
  /** Each is `{kind, choice, name, text}`, in the order in which they began. */
  pieces = new Map();
  tail = "";
  heardAt = 0;
  #size = 0;
  #lastKey = null;

  /** `isWhole` holds while nothing was missed. After that only the tail is kept, and readers ask for the record. */
  constructor(isWhole) {
    this.isWhole = isWhole;
  }

  add({ kind, choice, index, name, text, gap }) {
    const key = `${choice} ${index} ${kind}`;
    const lead = key === this.#lastKey ? "" : ` ${name ? `${name} ` : ""}`;
    this.tail = (this.tail + lead + text).slice(-TAIL_CHARS).replace(/^[\udc00-\udfff]/, "");
    this.#lastKey = key;
    this.heardAt = performance.now();
    this.#size += text.length;
    if (gap || this.#size > MAX_CHARS) this.isWhole = false;
    if (!this.isWhole) return this.pieces.clear();

    if (!this.pieces.has(key)) this.pieces.set(key, { kind, choice, name: "", text: "" });
    const piece = this.pieces.get(key);
    piece.name = name ?? piece.name;
    piece.text += text;
  }
}
