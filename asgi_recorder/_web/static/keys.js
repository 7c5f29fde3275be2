// The keyboard. A shortcut presses the button that does the same, so the two cannot differ.

import { byId } from "./common/dom.js";

const BUTTONS = { p: "pause", u: "refresh", t: "theme", "?": "help", ">": "older-page", "<": "newer-page" };
const SCROLLS = ["ArrowDown", "ArrowUp", "PageDown", "PageUp", "End", "Home"];
const DETAIL_BUTTONS = { Escape: "close", l: "copy-link", c: "copy-curl", m: "copy-markdown" };
const JUMPS = { f: ["next-failure", "next-failed-step"], x: "next-miss", e: "newest" };
/** Each leads to its view, and from there to the requests. */
const VIEWS = { r: "runs", v: "conversations", o: "overview" };

/** `pane()` is what shows the open run, exchange or conversation. */
export function listenToKeys(list, pane) {
  document.addEventListener("keydown", (event) => {
    const detail = pane();
    // AltGr, which some layouts need for [ and ], is reported as Ctrl and Alt.
    const isChord = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    if (isChord || event.isComposing || document.querySelector("dialog[open]")) return;
    // The browser then scrolls what has the focus.
    if (SCROLLS.includes(event.key) && isBesideExchange(event.target, detail)) return detail.focus();
    const action = actionFor(event, list, detail);
    if (!action) return;
    event.preventDefault();
    action();
  });
}

function isBesideExchange(target, detail) {
  const isOutsidePanel = target.closest("#detail") && !target.closest("#panel, #tree, #chosen, #divider, input");
  return detail.id !== null && (target === document.body || isOutsidePanel);
}

function actionFor({ key, target, shiftKey }, list, detail) {
  if (target.id === "search") {
    const leaves = key === "Enter" || key === "ArrowDown" || (key === "Escape" && !target.value);
    return leaves && (() => (list.isCovered || isOverview() ? detail : list).focus());
  }
  if (target.matches("input, select, textarea")) return null;

  const isOpen = detail.id !== null;
  const ids = BUTTONS[key] ?? (isOpen && (DETAIL_BUTTONS[key] ?? JUMPS[key.toLowerCase()]));
  if (ids) {
    const button = [ids].flat().map(byId).find(isInThisView);
    return button && (() => button.dispatchEvent(new MouseEvent("click", { shiftKey })));
  }
  if (VIEWS[key]) return () => byId(`view-${document.body.dataset.view === VIEWS[key] ? "requests" : VIEWS[key]}`).click();
  if (key === "/") return () => byId("search").select();
  if (isOverview()) return null;

  const isInList = target.id === "list" || target === document.body;
  const page = list.pageSize;
  const arrows = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
  const rows = { j: 1, k: -1, ...(isInList && arrows) }[key];
  if (rows) return () => list.move(rows);
  if (key === "Enter" && isInList) return () => (isOpen ? detail.focus() : list.move(0));

  const steps = { "]": 1, "[": -1, ...(target.role === "tab" && { ArrowRight: 1, ArrowLeft: -1 }) }[key];
  return steps && isOpen && (() => detail.move(steps));
}

const isOverview = () => document.body.dataset.view === "overview";

function isInThisView(element) {
  const only = element.closest("[data-only]")?.dataset.only;
  return !only || only.split(" ").includes(document.body.dataset.view);
}
