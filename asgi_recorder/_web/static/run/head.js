// What stands above a run's waterfall: its title, its figures, and how its time divides.

import { byId, h, icon } from "../common/dom.js";
import * as format from "../common/format.js";
import { unreadText } from "../common/tokens.js";
import { patch } from "../detail/patch.js";
import { figure, tokenFigures } from "../detail/timing.js";
import { labelsOf, PARTIAL, sampledText, stateBadge, totalsOf } from "./words.js";

const PARTS = { model: "Model", tool: "Tools", other: "Other" };

/** `warning` is "" or why it may be out of date. `isWhole` wraps the title, and `onToggle()` is to change that. */
export function showRunHead(run, { warning, isWhole, onToggle }) {
  const name = run.title || "No prompt text";
  const facts = [format.dayAndClock(run.started_at), sampledText(run), ...labelsOf(run), run.models.join(", "), `Run ${run.id}`];
  const toggle = h("button.whole", { "aria-expanded": String(isWhole), title: "Show the title and labels in full" }, h("bdi", name), icon("chevron"));
  toggle.onclick = onToggle;
  patch(byId("title"), stateBadge(run), h("h2.run", toggle), h("p", facts.filter(Boolean).map((fact, index) => [index ? " · " : "", h("bdi", fact)])));

  const { time } = run;
  const share = (part) => time[`${part}_ms`] / (time.total_ms || 1);
  const bar = Object.keys(PARTS).map((part) => {
    const element = h(`span.${part}`, { hidden: !share(part) });
    element.style.width = `${100 * share(part)}%`;
    return element;
  });
  // With no bodies, tools cannot be seen.
  const msOf = (part) => (part === "tool" && !run.steps.some(({ kind }) => kind === "tool") ? null : time[`${part}_ms`]);
  const figures = [
    figure(run.state === "in_flight" ? "So far" : "Total", format.duration(time.total_ms)),
    Object.entries(PARTS).map(([part, name]) => figure(name, format.duration(msOf(part)), part)),
    figure("Calls", format.count(run.count)),
    tokenFigures(totalsOf(run)),
  ];
  patch(
    byId("timing"),
    h("div.meter", { "aria-hidden": "true" }, bar),
    h("dl", figures),
    run.partial && h("p.warning", h("b", "Partial. "), PARTIAL),
    run.unread && h("p.warning", `Its figures leave out ${unreadText(run)}.`),
    warning && h("p.warning", warning),
  );
}
