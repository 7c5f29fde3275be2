// One line of the list of runs.

import { h } from "../common/dom.js";
import * as format from "../common/format.js";
import { spelled } from "../common/hidden.js";
import { unpricedText } from "../common/tokens.js";
import { labelsOf, PARTIAL, requestName, sampledText, stateBadge, totalsOf } from "../run/words.js";
import { failureFlags } from "./conversation-row.js";
import { modelName, paintTail, shortCost, timeCell, tokenCells } from "./row.js";

export const RUN_ROWS = { cells, paint: paintTail, arrange: (rows) => rows };

function cells(run) {
  const [{ request }, totals] = [run, totalsOf(run)];
  const [model = "", ...others] = run.models;
  const models = modelName({ model: others.length ? `${model} +${others.length}` : model });
  models.title = spelled(run.models.join(", "));
  const duration = format.duration(run.duration_ms);
  return [
    h("span.status", stateBadge(run), h("small", `${format.shortCount(run.count)} ${run.count === 1 ? "call" : "calls"}`)),
    timeCell(run.started_at),
    h(
      "span.prompt",
      run.title ? h("span.preview", run.title) : h("span.preview.absent", "No prompt text"),
      h(
        "span.under",
        run.partial && h("span.flag", { title: PARTIAL }, "Partial"),
        request ? requestCell(request) : models.cloneNode(true),
        failureFlags(run),
        h("span.labels", [...labelsOf(run), sampledText(run)].filter(Boolean).join(" · ")),
        h("span.tail", h("bdi")),
      ),
    ),
    models,
    h("span.calls", format.shortCount(run.count), h("span.unseen", run.count === 1 ? " call" : " calls")),
    tokenCells(totals),
    h("span.spending", { title: unpricedText(totals) || null }, shortCost(totals), h("small", duration)),
    h("span.duration", duration),
  ];
}

function requestCell(request) {
  const { status_code: status, state } = request;
  return h("span.route", h("bdi", requestName(request)), status > 0 && h("b", { "data-state": state }, ` ${status}`));
}
