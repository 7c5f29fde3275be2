// How a series looks. Each has a pattern for bars and a shape for points as well as its colour.

import { svg } from "../common/dom.js";

const CIRCLE = "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0";
const [RISING, FALLING] = ["M0 8 8 0M-2 2 2-2M6 10l4-4", "M0 0l8 8M6-2l4 4M-2 6l4 4"];
const DOTS = "M1.4 2h1.2M5.4 6h1.2";
const LOOKS = {
  0: { pattern: "", point: CIRCLE },
  1: { pattern: RISING, point: "M-3-3h6v6h-6z" },
  2: { pattern: DOTS, point: "M0-4 4 3h-8z" },
  3: { pattern: FALLING, point: "M0-4 4 0 0 4-4 0z" },
  4: { pattern: "M0 2h8M0 6h8", point: "M0 4 4-3h-8z" },
  5: { pattern: "M2 0v8M6 0v8", point: "M-1.2-4h2.4v2.8H4v2.4H1.2V4h-2.4V1.2H-4v-2.4h2.8z" },
  6: { pattern: RISING + FALLING, point: "M-3-4 4 0-3 4z" },
  other: { pattern: "M0 4h8M4 0v8", point: "M3-4-4 0 3 4z" },
  none: { pattern: `${DOTS}M5.4 2h1.2M1.4 6h1.2`, point: "M-4-1.5h8v3h-8z" },
  all: { pattern: "", point: "M-1.5-4h3v8h-3z" },
};

/** How many series can be told apart, besides "other", "none" and "all". */
export const MAX_SERIES = 7;

document.querySelector(".sprite").append(
  ...Object.entries(LOOKS).map(([look, { pattern }]) =>
    svg(
      "pattern",
      { id: `pattern-${look}`, "data-look": look, width: 8, height: 8, patternUnits: "userSpaceOnUse" },
      svg("rect", { width: 8, height: 8 }),
      pattern && svg("path", { d: pattern }),
    ),
  ),
);

export const patterned = (look, box) => svg("rect", { ...box, fill: `url(#pattern-${look})` });

export function point(look, x, y, scale = 1) {
  return svg("path", { class: "point", "data-look": look, d: LOOKS[look].point, transform: `translate(${x} ${y}) scale(${scale})` });
}

/** `kinds` are those of the charts that it stands for: "bars", "lines" or both. */
export function swatch(look, ...kinds) {
  const marks = kinds.map((kind, index) => (kind === "bars" ? patterned(look, { x: 15 * index, width: 12, height: 12, rx: 2 }) : point(look, 15 * index + 6, 6, 1.15)));
  return svg("svg", { class: "swatch", width: 15 * kinds.length - 3, height: 12, "aria-hidden": "true" }, marks);
}
