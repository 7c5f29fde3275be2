// What stands above an open conversation: its title and its figures.

import { button, byId, h } from "../common/dom.js";
import * as format from "../common/format.js";
import { patch } from "../detail/patch.js";
import { figure, tokenFigures } from "../detail/timing.js";
import { runName } from "../list/conversation-row.js";

/** `onFilter(view, name, value)` narrows a list. */
export function showConversationHead(conversation, steps, onFilter) {
  for (const id of ["shares", "timing", "overview"]) byId(id).hidden = !steps.length;
  if (!steps.length) return patch(byId("title"), h("h2.name", "Conversation"));

  const [first] = steps;
  const runId = steps.findLast((step) => step.run_id)?.run_id;
  const listRun = () => onFilter("conversations", "run_id", runId);
  const gone = steps.filter((step) => step.isGone).length;
  const facts = [
    gone && (gone === steps.length ? "No longer stored" : `${format.count(gone)} no longer stored, and left out of the totals`),
    format.dayAndClock(first.started_at),
    runId && Object.assign(h("button.link", { title: `List all of run ${runId}` }, runName(runId)), { onclick: listRun }),
    [...new Set(steps.map((step) => step.model))].join(", "),
  ];
  const name = conversation.title || first.preview || "No prompt text";
  const line = facts.filter(Boolean).map((fact, index) => [index ? " · " : "", fact]);
  patch(byId("title"), h("h2.name", { title: name, dir: "auto" }, name), h("p", line));

  const ended = steps.reduce((time, step) => Math.max(time, step.started_at + step.duration_ms / 1000), 0);
  const listAll = () => onFilter("requests", "conversation", conversation.storedId ?? conversation.id);
  const count = Object.assign(button(".link", format.count(steps.length), listAll), { title: "List them as requests" });
  const time = format.duration((ended - first.started_at) * 1000);
  patch(byId("timing"), h("dl", figure("Exchanges", count), figure("Duration", time), tokenFigures(conversation.totals ?? first)));
}
