// The parts of a chart. It is one unit wide for each value and `HEIGHT` high, and is stretched to its box.

import { svg } from "./dom.js";

export const HEIGHT = 40;

/** `marks` is to be filled, and `cursor` is a column behind them. */
export function newPlot(width, attributes) {
  const [marks, cursor] = [svg("g"), svg("rect", { class: "cursor", x: -2, width: 1, height: HEIGHT })];
  const plot = svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", ...attributes }, cursor, marks);
  return { plot, marks, cursor };
}

/** Where a pointer is, in units from the left. */
export function unitAt(plot, clientX) {
  const { left, width } = plot.getBoundingClientRect();
  return ((clientX - left) / width) * plot.viewBox.baseVal.width;
}

export function bars(heights, { kind = "bar", gap = 0.24, least = 2 } = {}) {
  return heights.map((value, index) => {
    const height = Math.max(value, least);
    return value > 0 && svg("rect", { class: kind, x: index + gap / 2, width: 1 - gap, y: HEIGHT - height, height });
  });
}

export function line(heights) {
  const points = pointsOf(heights);
  return points.length ? [svg("path", { class: "line", d: `M${points.join("L")}` }), dots(heights)] : [];
}

/** A line of no length with round ends stays a circle, however the chart is stretched. */
export function dots(heights, kind = "dots") {
  const points = pointsOf(heights);
  return points.length > 0 && svg("path", { class: kind, d: points.map((point) => `M${point}h0`).join("") });
}

function pointsOf(heights) {
  return heights.flatMap((value, index) => (Number.isFinite(value) ? [`${index + 0.5} ${HEIGHT - 1 - value}`] : []));
}
