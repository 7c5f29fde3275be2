// One line of the list of conversations.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { cachedText, unpricedText } from "../common/tokens.js";
import { modelName, paintTail, shortCost, timeCell, tokenCells } from "./row.js";

const RUN_ID_CHARS = 14;

export const CONVERSATION_ROWS = { cells, paint: paintTail, arrange };

/** Those of one run stand together, oldest first, where the first of them would. */
function arrange(rows) {
  const runs = Map.groupBy(rows, (row) => row.run_id || row);
  return [...runs.values()].flatMap((run) => run.sort((a, b) => a.started_at - b.started_at));
}

function cells(row, above, below) {
  const joins = Object.entries({ above, below }).filter(([, other]) => row.run_id && other?.run_id === row.run_id);
  const models = modelName({ model: row.models.join(", ") });
  const said = `${row.count === 1 ? " exchange" : " exchanges"}${row.live ? ", one in flight" : ""}`;
  return [
    joins.length > 0 && h("span.bracket", { "data-joins": joins.map(([side]) => side).join(" ") }),
    h("span.status", h("span.badge", { "data-state": row.state }, format.shortCount(row.count), h("span.unseen", said))),
    timeCell(row.started_at),
    h(
      "span.prompt",
      row.title ? h("span.preview", row.title) : h("span.preview.absent", "No prompt text"),
      h(
        "span.under",
        row.partial && h("span.flag", { title: "Only the exchanges that match are counted" }, "In part"),
        failureFlags(row),
        row.run_id && h("span.run", { title: `Run ${row.run_id}` }, runName(row.run_id)),
        models.cloneNode(true),
        h("span.tail", h("bdi")),
      ),
    ),
    models,
    tokenCells(row),
    h("span.spending", { title: unpricedText(row) || null }, shortCost(row), h("small", cachedText(row))),
    h("span.duration", format.duration(row.duration_ms)),
  ];
}

export function failureFlags({ errors, tool_errors: tools, misses }) {
  const flag = (count, one, many, state) =>
    count > 0 && h("span.flag", { "data-state": state }, `${format.count(count)} ${count === 1 ? one : many}`);
  return [flag(errors, "error", "errors", "failed"), flag(tools, "failed tool", "failed tools", "failed"), flag(misses, "cache miss", "cache misses")];
}

export function runName(id) {
  return `Run ${id.length > RUN_ID_CHARS ? `${id.slice(0, RUN_ID_CHARS - 1).toWellFormed()}…` : id}`;
}
