// What the page says about itself: the connection, whose records these are, and what was lost.

import { explain } from "../common/api.js";
import { byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { cachedText, costText, totalOf, unpricedText } from "../common/tokens.js";

const CONNECTION = { connecting: "Connecting", live: "Live", reconnecting: "Reconnecting", refused: "Not connected" };

/** `source` is what the list reads: the traffic, or its conversations. */
export function showStatus(traffic, source, listed) {
  const { heldBack, loss } = listed;
  const isPaused = listed.isPaused && traffic.state === "live";
  const label = isPaused ? `Paused${heldBack ? ` · ${format.count(heldBack)} new` : ""}` : CONNECTION[traffic.state];
  setText(byId("connection"), label);
  byId("connection").dataset.state = isPaused ? "paused" : traffic.state;
  byId("list").setAttribute("aria-busy", !source.isLoaded);
  showEmpty(traffic, source, !listed.rows.length && !heldBack);
  byId("lost").hidden = !loss;
  setText(byId("lost-what"), loss);

  const texts = notices(traffic, source).filter(Boolean);
  if (byId("notices").textContent !== texts.join(""))
    fill(
      byId("notices"),
      texts.map((text) => h("p.notice", text)),
    );
  showRecorder(traffic);
}

export function showTotals({ filters, isLoaded }, rows, noun) {
  if (!isLoaded && !rows.length) return setText(byId("totals"), "");
  const total = totalOf(rows);
  const { input, output } = total.tokens;
  const parts = [
    format.plural(rows.length, filters.length ? `matching ${noun}` : noun),
    input && `${format.shortCount(input)} tokens in`,
    cachedText(total),
    output && `${format.shortCount(output)} tokens out`,
    [costText(total), unpricedText(total)].filter(Boolean).join(", which "),
  ];
  setText(byId("totals"), parts.filter(Boolean).join(" · "));
}

/** An empty list means that there is nothing only while the feed and the store both answer. */
function showEmpty({ state, isDegraded }, { isLoaded, filters }, isEmpty) {
  if (state === "live" && !isLoaded) return;
  const reason = isDegraded ? "unreachable" : filters.length ? "no-match" : "empty";
  for (const id of ["unreachable", "no-match", "empty"]) byId(id).hidden = !(isEmpty && state === "live" && id === reason);
}

function notices({ state, problem, isDegraded, hasOtherWorkers }, source) {
  return [
    state === "live" && source.problem && `${explain(source.problem)} Trying again.`,
    state === "reconnecting" && `${explain(problem)} Trying again.`,
    state === "refused" &&
      (problem.status === 401 ? "The feed needs its token. Reload the page to be asked again." : problem.message),
    isDegraded && "Redis is unreachable. Records may be missing from the list until it is back.",
    hasOtherWorkers && "Several workers answer at this address, each with its own records. Set redis_url to see them all.",
  ];
}

function showRecorder({ source, stats, missed, isDegraded }) {
  const whose = source?.scope === "shared" ? "Finished records of all workers; in-flight rows of one" : "One process’s view";
  setText(byId("scope"), source ? `${whose}: ${source.instance}` : "");
  if (!stats) return setText(byId("memory"), "");

  const { recorder } = stats;
  const lost = Object.entries(recorder.dropped ?? {}).filter(([, count]) => count);
  const causes = lost.map(([cause, count]) => `${cause} ${format.count(count)}`).join(", ");
  const memory = [
    !isDegraded && `${format.count(recorder.records)} of ${format.count(recorder.max_records)} stored`,
    !isDegraded && `${format.bytes(recorder.bytes)} of ${format.bytes(recorder.max_bytes)}`,
    recorder.evicted && `${format.count(recorder.evicted)} evicted`,
    missed && `${format.count(missed)} gone before this page read them`,
    lost.length && `${format.count(lost.reduce((sum, [, count]) => sum + count, 0))} dropped (${causes})`,
  ];
  setText(byId("memory"), memory.filter(Boolean).join(" · "));
}
