// The theme, the width of the list and the height of a run's waterfall, which the browser remembers.

import { byId } from "./common/dom.js";
import { thisBrowser } from "./common/storage.js";

const root = document.documentElement;
const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

/** Choosing the system's own theme goes back to following the system. */
export function switchTheme() {
  const theme = (root.dataset.theme || systemTheme()) === "dark" ? "light" : "dark";
  root.dataset.theme = theme === systemTheme() ? "" : theme;
  thisBrowser.set("theme", root.dataset.theme);
}

export function setUpAppearance() {
  root.dataset.theme = thisBrowser.get("theme") ?? "";
  const across = ({ clientX }) => clientX / root.clientWidth;
  setUpSplitter(byId("splitter"), { name: "split", sized: byId("panes"), keys: { ArrowLeft: -2, ArrowRight: 2 }, shareAt: across });
  const down = ({ clientY }) => (clientY - byId("waterfall").getBoundingClientRect().top) / byId("detail").clientHeight;
  setUpSplitter(byId("divider"), { name: "waterfall", sized: byId("waterfall"), keys: { ArrowUp: -4, ArrowDown: 4 }, shareAt: down });
}

/** Sets `--split` on what is `sized`, and remembers it under the `name`. */
function setUpSplitter(splitter, { name, sized, keys, shareAt }) {
  const split = (percent) => {
    const bounded = Math.max(Number(splitter.ariaValueMin), Math.min(Number(splitter.ariaValueMax), percent));
    splitter.ariaValueNow = bounded.toFixed(1);
    sized.style.setProperty("--split", `${bounded}%`);
  };
  const resize = (percent) => {
    split(percent);
    thisBrowser.set(name, splitter.ariaValueNow);
  };
  split(Number(thisBrowser.get(name) ?? splitter.ariaValueNow));
  splitter.addEventListener("pointerdown", (event) => {
    event.preventDefault();
    splitter.setPointerCapture(event.pointerId);
  });
  splitter.addEventListener("pointermove", (event) => splitter.hasPointerCapture(event.pointerId) && resize(100 * shareAt(event)));
  splitter.addEventListener("keydown", ({ key }) => keys[key] && resize(Number(splitter.ariaValueNow) + keys[key]));
}
