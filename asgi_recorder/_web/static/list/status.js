// What the page says about itself: the connection, whose records these are, and what was lost.

import { explain } from "../common/api.js";
import { byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";

const CONNECTION = { connecting: "Connecting", live: "Live", reconnecting: "Reconnecting", refused: "Not connected" };

/** The causes of a drop that keep a record from the store. The others are of outputs. */
const NOT_STORED = ["redact", "internal", "backlog", "redis", "database"];

export const WORKERS = "Several workers answer at this address, each with its own records. Set database or redis_url to see them all.";
export const droppedCount = ({ dropped }) => NOT_STORED.reduce((sum, cause) => sum + (dropped?.[cause] ?? 0), 0);

let shownNotices = "";

/** `source` is what the list reads: the traffic, its runs or its conversations. */
export function showStatus(traffic, source, listed) {
  const { heldBack, loss } = listed;
  const isPaused = listed.isPaused && traffic.state === "live";
  const label = isPaused ? `Paused${heldBack ? ` · ${format.count(heldBack)}${listed.holdsBackMore ? "+" : ""} new` : ""}` : CONNECTION[traffic.state];
  setText(byId("connection"), label);
  byId("connection").dataset.state = isPaused ? "paused" : traffic.state;
  byId("list").setAttribute("aria-busy", !source.isLoaded);
  showEmpty(traffic, source, !listed.rows.length && !heldBack);
  byId("lost").hidden = !loss;
  setText(byId("lost-what"), loss);

  const texts = notices(traffic, source, listed).filter(Boolean);
  if (shownNotices !== texts.join("")) fill(byId("notices"), texts.map((text) => h("p.notice", text)));
  shownNotices = texts.join("");
  showRecorder(traffic);
}

/** An empty list means that there is nothing only while the feed and the store both answer. */
function showEmpty({ state, isDegraded, source, rows }, { isLoaded, filters, hasOlder }, isEmpty) {
  if (state === "live" && !isLoaded) return;
  if (hasOlder) isEmpty = false;
  const none = rows.size ? "ungrouped" : source?.confined ? "empty-own" : source?.database?.read_only ? "empty-file" : "empty";
  const reason = isDegraded ? "unreachable" : filters.length ? "no-match" : none;
  for (const id of ["unreachable", "no-match", "ungrouped", "empty-own", "empty-file", "empty"]) byId(id).hidden = !(isEmpty && state === "live" && id === reason);
}

function notices({ state, problem, isDegraded, hasOtherWorkers, isInFile, stats }, source, listed) {
  const cause = stats?.recorder.database?.problem;
  const outage = isInFile ? `The database cannot be used${cause ? `: ${cause}` : ""}` : "Redis is unreachable";
  return [
    state === "live" && source.problem && `${explain(source.problem)} Trying again.`,
    state === "reconnecting" && `${explain(problem)} Trying again.`,
    (problem || source.problem) && !listed.isCurrent && listed.rows.length > 0 && "The list has not been filtered yet: its rows are from before.",
    state === "refused" &&
      (problem.status === 401 ? "The feed needs its token. Reload the page to be asked again." : problem.message),
    isDegraded && `${outage}. Records may be missing from the list until it is back.`,
    source.isIndexing && "The database is still being indexed. Until then, a run or a conversation may be listed in parts.",
    hasOtherWorkers && WORKERS,
  ];
}

const memoryLevels = ({ records, max_records, bytes, max_bytes }) => [
  `${format.count(records)} of ${format.count(max_records)} stored`,
  `${format.bytes(bytes)} of ${format.bytes(max_bytes)}`,
];

const fileLevels = ({ records, database: { bytes, max_bytes } }) => [
  `${format.count(records)} stored`,
  max_bytes && `${format.bytes(bytes)} of ${format.bytes(max_bytes)} on disk`,
];

/** For a view that follows no stream. `recorder` is from the stats, if they have come. */
export const showStore = (recorder) =>
  showRecorder({ source: recorder, stats: recorder && { recorder }, isDegraded: recorder?.degraded, isInFile: recorder?.database });

function showRecorder({ source, stats, missed, isDegraded, isInFile }) {
  const whose = source?.scope === "shared" ? "Finished records of all workers; in-flight rows of one" : "One process’s view";
  const file = stats?.recorder.database?.name;
  const readOnly = file ? `${file}, read-only` : "Read-only";
  setText(byId("scope"), source?.confined ? "Your records, read-only" : source?.database?.read_only ? readOnly : source ? `${whose}: ${source.instance}` : "");
  setText(document.querySelector("title"), [byId("views").querySelector("[aria-current]").textContent, file, "asgi-recorder"].filter(Boolean).join(" · "));
  byId("delete").hidden = Boolean(source?.database?.read_only || source?.read_only);
  if (!stats || stats.recorder.confined) return setText(byId("memory"), "");

  const { recorder } = stats;
  const lost = Object.entries(recorder.dropped ?? {}).filter(([, count]) => count);
  const causes = lost.map(([cause, count]) => `${cause} ${format.count(count)}`).join(", ");
  const memory = [
    ...(isDegraded ? [] : isInFile ? fileLevels(recorder) : memoryLevels(recorder)),
    recorder.evicted && `${format.count(recorder.evicted)} evicted`,
    missed && `${format.count(missed)} gone before this page read them`,
    lost.length && `${format.count(lost.reduce((sum, [, count]) => sum + count, 0))} dropped (${causes})`,
  ];
  setText(byId("memory"), memory.filter(Boolean).join(" · "));
}
