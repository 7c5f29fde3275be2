// The totals under the list, with what they leave out.

import { withoutPage } from "../address.js";
import { causeOf, timeText } from "../common/cause.js";
import { byId, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { cachedText, costText, unpricedText, unreadText } from "../common/tokens.js";
import { droppedCount } from "./status.js";

/**
 * `total` is null until it is known. It has a `count` if it is of all that match, and is else the sum of the rows,
 * which is shown only where those are all that match. `recorder` is from the stats.
 */
export function showTotals({ rows, filters, isOnePage, isCurrent }, noun, total, recorder) {
  const { p50, p95 } = total?.duration_ms ?? {};
  setText(byId("latency"), p50 === undefined ? "" : `Median ${format.duration(p50)} · p95 ${format.duration(p95)}`);
  if (!isCurrent && !rows.length) return setText(byId("totals"), "");
  const chosen = withoutPage(filters);
  const cause = chosen.filter(([name]) => name === "cause").length === 1 && rows.length > 0 && causeOf(rows[0]);
  const counted = format.plural(rows.length, `${chosen.length > (cause ? 1 : 0) ? "matching " : ""}${cause ? "call" : noun}`);
  const figures = total && (total.count !== undefined || !isOnePage) ? figuresOf(total) : null;
  const partial = rows.filter((row) => row.partial).length;
  const parts = [
    counted + (cause ? ` of ${cause.name}` : "") + (isOnePage ? " on this page" : ""),
    cause && !isOnePage && timeText(rows),
    isOnePage && total?.count ? `all ${format.count(total.count)}${figures && ": "}${figures}` : figures,
    partial > 0 && figures !== null && (noun === "run" ? `${format.count(partial)} partial` : "of the matching exchanges only"),
    leftOutText(recorder ?? {}, total ?? {}),
  ];
  setText(byId("totals"), joined(parts));
}

function figuresOf(total) {
  const { input, output } = total.tokens;
  return joined([
    input && `${format.shortCount(input)} tokens in`,
    cachedText(total),
    output && `${total.uncounted ? "at least " : ""}${format.shortCount(output)} tokens out`,
    costText(total) && `${costText(total)}${total.unpriced ? ` (${unpricedText({ ...total, cost_missing: null, unread: null })})` : ""}`,
  ]);
}

/** Records keep the rate at which they were sampled, which in a file or after a restart is not the recorder's. */
function leftOutText(recorder, total) {
  const [{ evicted, sample_rate: rate = 1 }, lost] = [recorder, droppedCount(recorder)];
  const parts = [
    recorder.confined && "any that were evicted",
    evicted && `${format.count(evicted)} evicted`,
    lost && `${format.count(lost)} dropped`,
    unreadText(total, 1),
    total.sample_rate < rate ? `up to ${format.percent(1 - total.sample_rate)} not sampled` : rate < 1 && `the ${format.percent(1 - rate)} not sampled`,
  ].filter(Boolean);
  return parts.length > 0 && `leaves out ${new Intl.ListFormat("en").format(parts)}`;
}

const joined = (parts) => parts.filter(Boolean).join(" · ");
