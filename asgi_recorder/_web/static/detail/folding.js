// Long texts and long lists show their ends, and the rest on request, so a 2 MiB body opens as fast as a short one.

import { button } from "../common/dom.js";
import { count } from "../common/format.js";

const hiddenTexts = new WeakMap();

/** A button that gives way to `render()`. `text()` is what it hides, for a search to look in. */
export function more(label, render, text) {
  const element = button(".more", label, () => {
    const hadFocus = document.activeElement === element;
    const panel = element.closest("[tabindex]");
    const fragment = document.createDocumentFragment();
    for (const node of [render()].flat(Infinity)) if (node) fragment.append(node);
    element.replaceWith(fragment);
    if (hadFocus) panel.focus({ preventScroll: true });
  });
  hiddenTexts.set(element, text);
  return element;
}

export const hiddenText = (element) => hiddenTexts.get(element)?.() ?? "";

/** The end is kept too, since a question often follows a long document. */
export function foldedText(text, limit) {
  if (text.length <= limit * 1.5) return text;
  const [head, tail] = [limit * 0.75, text.length - limit * 0.25].map((index) =>
    wholeCharacter(text, Math.floor(index)),
  );
  const rest = () => text.slice(head, tail);
  return [text.slice(0, head), more(`Show ${count(tail - head)} more characters`, rest, () => text), text.slice(tail)];
}

export function foldedList(items, { head, tail, noun }, render) {
  if (items.length <= head + tail + 3) return items.map(render);
  const rest = items.slice(head, items.length - tail);
  const middle = more(
    `Show ${count(rest.length)} more ${noun}`,
    () => rest.map(render),
    () => JSON.stringify(rest),
  );
  return [items.slice(0, head).map(render), middle, items.slice(items.length - tail).map(render)];
}

function wholeCharacter(text, index) {
  return /[\udc00-\udfff]/.test(text[index]) ? index + 1 : index;
}
