// One line of the list.

import { now } from "../common/api.js";
import { h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { cachedShare, cachedText, costText, inAndOut, unpricedText } from "../common/tokens.js";
import { retryAfter } from "../detail/headers.js";

const STATES = new Map([
  ["in_flight", "In flight"],
  ["completed", "Completed"],
  ["failed", "Failed"],
  ["disconnected", "Disconnected"],
]);
const CUT_SHORT =
  /^(?:length|max_(?:output_)?tokens|model_context_window_exceeded|content_filter(?:ed)?|guardrail_intervened|safety|recitation|blocklist|prohibited_content|spii|model_armor)$/i;

export const stateName = (record) => STATES.get(record.state) ?? record.state;
export const isCutShort = (record) => CUT_SHORT.test(record.finish_reason);

/** Milliseconds that it took, or has taken so far. One that a file caught in flight has a number, and goes no further. */
export function elapsed(record) {
  return record.state === "in_flight" && !record.number
    ? Math.max(0, ((record.pausedAt ?? now()) - record.started_at) * 1000)
    : record.duration_ms;
}

export function endpoint(record) {
  return `${record.direction === "outbound" ? `↗ ${record.upstream ?? ""}` : ""}${record.url}`;
}

export function statusBadge(record) {
  const code = record.state === "in_flight" ? "live" : `${record.status_code}`;
  return h("span.badge", { "data-state": record.state, title: stateName(record) }, code);
}

export const REQUEST_ROWS = { cells: rowCells, paint: paintRow, arrange: (rows) => rows };

function rowCells(row) {
  return [
    h("span.status", statusBadge(row)),
    timeCell(row.started_at),
    h(
      "span.prompt",
      row.preview
        ? h("span.preview", row.preview)
        : h("span.preview.absent", row.request_bytes ? "No prompt text" : "No request body"),
      h(
        "span.under",
        flag(row),
        modelName(row),
        h("span.endpoint", endpoint(row)),
        h("span.api", { title: unpricedText(row) || null }, spending(row) || (row.direction === "outbound" ? `↗ ${row.upstream ?? ""}` : row.api)),
        h("span.tail", h("bdi")),
      ),
    ),
    modelName(row),
    tokenCells(row),
    h("span.ttft", format.duration(row.ttft_ms)),
    h("span.speed", format.speed(row.tokens_per_second)),
    h("span.duration", h("span.elapsed"), h("span.meter", h("span.waiting"), h("span.working"))),
  ];
}

export function timeCell(time) {
  return h("span.time", { title: format.moment(time) }, format.clock(time), h("small", format.otherDay(time)));
}

export function tokenCells(row) {
  const leftOut = unpricedText(row);
  const unpriced = leftOut && row.unpriced > 0 && h("small", `${format.shortCount(row.unpriced)} unpriced`);
  return [
    h("span.tokens", inAndOut(row)),
    h("span.cached", format.percent(cachedShare(row))),
    h("span.cost", { title: leftOut || null }, shortCost(row) || format.money(null), unpriced),
  ];
}

export const shortCost = (row) => costText(row, "≥");

/** For a list that is too narrow for those cells. */
const spending = (row) => [cachedText(row), shortCost(row)].filter(Boolean).join(" · ");

/** The parts that change while the row itself does not. `longestMs` is the duration that fills the bar. */
function paintRow(element, row, longestMs) {
  const tail = paintTail(element, row);
  const ms = elapsed(row);
  const waited = row.ttft_ms ?? (row.live && !tail ? ms : 0);
  const share = (part) => `${(100 * part) / Math.max(longestMs, ms, 1)}%`;
  setText(element.querySelector(".elapsed"), format.duration(ms));
  element.querySelector(".waiting").style.width = share(waited);
  element.querySelector(".working").style.width = share(ms - waited);
}

/** Shows the newest tokens, and returns them. */
export function paintTail(element, row) {
  const tail = row.live?.tail.replace(/\s+/g, " ").trim() ?? "";
  element.classList.toggle("speaking", tail !== "");
  setText(element.querySelector(".tail bdi"), tail);
  return tail;
}

export const modelName = ({ model, tool }) => h("span.model", { title: tool ?? model }, h("bdi", tool ? "Tool call" : model));

/** What the status code does not say: a stream can fail, be left or be cut short after its 200. */
function flag(row) {
  if (row.isGone) return h("span.flag.gone", "No longer stored");
  if (row.state === "disconnected" || (row.state === "failed" && row.status_code < 400)) {
    return h("span.flag", { "data-state": row.state }, stateName(row));
  }
  if (row.status_code >= 400 && retryAfter(row)) return h("span.flag", retryAfter(row));
  return isCutShort(row) && h("span.flag", row.finish_reason);
}
