// The theme and the width of the list, which the browser remembers.

import { byId } from "./common/dom.js";
import { thisBrowser } from "./common/storage.js";

const root = document.documentElement;
const splitter = byId("splitter");
const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

/** Choosing the system's own theme goes back to following the system. */
export function switchTheme() {
  const theme = (root.dataset.theme || systemTheme()) === "dark" ? "light" : "dark";
  root.dataset.theme = theme === systemTheme() ? "" : theme;
  thisBrowser.set("theme", root.dataset.theme);
}

export function setUpAppearance() {
  root.dataset.theme = thisBrowser.get("theme") ?? "";
  split(Number(thisBrowser.get("split") ?? splitter.ariaValueNow));
  splitter.addEventListener("pointerdown", (event) => {
    event.preventDefault();
    splitter.setPointerCapture(event.pointerId);
  });
  splitter.addEventListener("pointermove", ({ pointerId, clientX }) => {
    if (splitter.hasPointerCapture(pointerId)) resize((100 * clientX) / root.clientWidth);
  });
  splitter.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: -2, ArrowRight: 2 }[key];
    if (step) resize(Number(splitter.ariaValueNow) + step);
  });
}

function resize(percent) {
  split(percent);
  thisBrowser.set("split", splitter.ariaValueNow);
}

function split(percent) {
  const bounded = Math.max(Number(splitter.ariaValueMin), Math.min(Number(splitter.ariaValueMax), percent));
  splitter.ariaValueNow = bounded.toFixed(1);
  byId("panes").style.setProperty("--split", `${bounded}%`);
}
