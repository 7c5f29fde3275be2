// Marks the searched phrases in an exchange. The marks are ranges, so the text's own nodes stay as they are.

import { hiddenText } from "./folding.js";

const MAX_MARKS = 500;
const MAX_FOLD_DEPTH = 3;

/** Unfolds whatever hides a phrase, and returns the first match as a Range, if there is one. */
export function highlight(root, phrases) {
  CSS.highlights?.delete("found");
  if (!phrases.length) return null;
  const pattern = new RegExp(phrases.map((phrase) => phrase.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|"), "giu");
  for (let depth = 0; depth < MAX_FOLD_DEPTH; depth += 1) {
    for (const fold of root.querySelectorAll(".more")) if (hiddenText(fold).search(pattern) >= 0) fold.click();
  }

  const ranges = [];
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (ranges.length < MAX_MARKS && walker.nextNode()) {
    const node = walker.currentNode;
    for (const match of node.data.matchAll(pattern)) {
      const range = new Range();
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      node.parentElement.closest("details")?.setAttribute("open", "");
      if (ranges.push(range) === MAX_MARKS) break;
    }
  }
  CSS.highlights?.set("found", new Highlight(...ranges));
  return ranges[0] ?? null;
}
