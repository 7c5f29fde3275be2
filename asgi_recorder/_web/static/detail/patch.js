// Draws again by changing what is there, so that a selection, the focus and what the reader opened all hold.

import { h } from "../common/dom.js";

const READERS_OWN = ["open", "tabindex", "data-laid-out"];

/** As `fill`. A new child updates the old one that has the same place among those of its kind. */
export function patch(parent, ...children) {
  const fresh = [...h("div", {}, children).childNodes];
  const byKind = Map.groupBy([...parent.childNodes].reverse(), kindOf);
  const nodes = fresh.map((node) => {
    const old = byKind.get(kindOf(node))?.pop();
    return old ? update(old, node) : node;
  });
  for (const left of byKind.values()) for (const node of left) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  return parent;
}

/** Makes `old` like `fresh`, which is of the same kind. */
export function update(old, fresh) {
  if (old instanceof Text) return updateText(old, fresh.data);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (READERS_OWN.includes(name) || value === old.getAttribute(name)) continue;
    // The page's policy refuses the attribute, but not the property.
    if (name === "style") old.style.cssText = value;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  if (old.fold) old.fold.adopt(fresh.fold);
  else if (!old.drawsItself) patch(old, [...fresh.childNodes]);
  return old;
}

function kindOf(node) {
  return node instanceof Text ? "" : [node.tagName, node.className, node.dataset.key, Boolean(node.fold)].join();
}

function updateText(node, text) {
  const old = node.data;
  let same = text.startsWith(old) ? old.length : 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  if (old !== text) node.replaceData(same, old.length - same, text.slice(same));
  return node;
}
