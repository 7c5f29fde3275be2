// What the page says about itself: the connection, whose records these are, and what was lost.

import { explain } from "../common/api.js";
import { byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { asNumber } from "../common/values.js";

const CONNECTION = { connecting: "Connecting", live: "Live", reconnecting: "Reconnecting", refused: "Not connected" };

/** `held` is the number of new rows that a pause holds back, or null. */
export function showStatus(traffic, held) {
  const isPaused = held !== null && traffic.state === "live";
  const label = isPaused ? `Paused${held ? ` · ${format.count(held)} new` : ""}` : CONNECTION[traffic.state];
  setText(byId("connection"), label);
  byId("connection").dataset.state = isPaused ? "paused" : traffic.state;

  const isBadFilter = traffic.problem?.status === 400;
  byId("bad-filter").hidden = !isBadFilter;
  setText(byId("bad-filter"), isBadFilter ? traffic.problem.message : "");
  byId("search").setAttribute("aria-invalid", isBadFilter);

  const texts = notices(traffic).filter(Boolean);
  if (byId("notices").textContent !== texts.join(""))
    fill(
      byId("notices"),
      texts.map((text) => h("p.notice", text)),
    );
  if (traffic.stats) showRecorder(traffic.stats.recorder, traffic.missed);
}

export function showTotals(rows, isFiltered) {
  const parts = [format.plural(rows.length, isFiltered ? "matching request" : "request")];
  for (const [field, word] of [
    ["input_tokens", "in"],
    ["output_tokens", "out"],
  ]) {
    const sum = rows.reduce((tokens, row) => tokens + (asNumber(row.usage?.[field]) ?? 0), 0);
    if (sum) parts.push(`${format.shortCount(sum)} tokens ${word}`);
  }
  setText(byId("totals"), parts.join(" · "));
}

function notices({ state, problem, isDegraded, hasOtherWorkers, stats }) {
  return [
    state === "reconnecting" && `${explain(problem)} Trying again.`,
    problem?.status === 401 && "The feed needs its token. Reload the page to be asked again.",
    problem?.status === 403 && problem.message,
    isDegraded && "Redis is unreachable. Records of other workers may be missing until it is back.",
    hasOtherWorkers &&
      stats.recorder.scope === "process" &&
      "Several workers answer at this address, each with its own records. Set redis_url to see them all.",
  ];
}

function showRecorder(recorder, missed) {
  const lost = Object.entries(recorder.dropped ?? {}).filter(([, count]) => count);
  const causes = lost.map(([cause, count]) => `${cause} ${format.count(count)}`).join(", ");
  const memory = [
    `${format.count(recorder.records)} of ${format.count(recorder.max_records)} stored`,
    `${format.bytes(recorder.bytes)} of ${format.bytes(recorder.max_bytes)}`,
    recorder.evicted && `${format.count(recorder.evicted)} evicted`,
    missed && `${format.count(missed)} gone before this page read them`,
    lost.length && `${format.count(lost.reduce((sum, [, count]) => sum + count, 0))} dropped (${causes})`,
  ];
  setText(byId("memory"), memory.filter(Boolean).join(" · "));
  setText(
    byId("scope"),
    recorder.scope === "shared"
      ? `Finished records of all workers; in-flight rows of one: ${recorder.instance}`
      : `One process’s view: ${recorder.instance}`,
  );
}
