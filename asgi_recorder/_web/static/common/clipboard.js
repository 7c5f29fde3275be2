// Copying, and the short message that confirms an action.

import { ask, button, byId, h, icon } from "./dom.js";

const TOAST_MS = 2500;
const MS_PER_CHAR = 90;
let toastTimer;

export function toast(message) {
  byId("toast").textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").textContent = ""), Math.max(TOAST_MS, MS_PER_CHAR * message.length));
}

export async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    if (!copyBySelecting(text)) return showForCopying(text);
  }
  toast(`${what} copied`);
}

export function copyButton(text, what, label) {
  const element = button(".plain", icon("copy"), () => copy(text, what));
  return Object.assign(element, { ariaLabel: label, title: label });
}

/** A service reached over plain HTTP, by any name but localhost, gets no `navigator.clipboard`. */
function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = document.body.appendChild(h("textarea.offscreen", text));
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  return isCopied;
}

function showForCopying(text) {
  const field = byId("copy-dialog").querySelector("textarea");
  field.value = text;
  ask(byId("copy-dialog"));
  field.select();
}
