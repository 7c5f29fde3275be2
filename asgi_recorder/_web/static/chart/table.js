// The text form of a chart, from the description that `chart.js` draws.

import { button, h } from "../common/dom.js";

export function tableOf({ label, series, columns }, heading) {
  const named = series.length > 1 ? series : [];
  const cell = (one) => h("td", one ? leadingTo(one.target, one.text) : "–");
  const head = h("tr", h("th", { scope: "col" }, heading), ["All", ...named.map(({ name }) => name)].map((name) => h("th", { scope: "col", title: name }, h("bdi", name))));
  const rows = columns.map(({ name, total, cells }) => h("tr", h("th", { scope: "row" }, name), [total, ...cells.slice(0, named.length)].map(cell)));
  return scrolling(label, h("table.figures", { "aria-label": label }, h("thead", head), h("tbody", rows)));
}

export const scrolling = (label, table) => h("div.scrolling", { tabindex: 0, role: "group", "aria-label": label }, table);

/** A link where the target has an address, so that it can be opened in another tab too. */
export function leadingTo(target, ...children) {
  if (!target) return children;
  if (!target.href) return button(".link", children, target.open);
  const link = h("a", { href: target.href }, children);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    target.open();
  };
  return link;
}
