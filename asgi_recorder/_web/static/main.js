// Joins the parts: the traffic, the views of it, the address and the buttons.

import { copyAs, copyLink, deleteRecords, exportRecords, firstRequest } from "./actions.js";
import { addressedFilters, addressedId, writeAddress } from "./address.js";
import { now } from "./common/api.js";
import { setUpAppearance, switchTheme } from "./appearance.js";
import { Charts } from "./list/charts.js";
import { copy } from "./common/clipboard.js";
import { Detail } from "./detail/detail.js";
import { ask, byId } from "./common/dom.js";
import { FilterBar } from "./list/filters.js";
import { listenToKeys } from "./keys.js";
import { List } from "./list/list.js";
import { showStatus, showTotals } from "./list/status.js";
import { hasToken, promptForToken, setToken, takeTokenFromAddress } from "./common/token.js";
import { Traffic } from "./feed/traffic.js";

const TICK_MS = 200;
// The model may share a processor with this page, so tokens are drawn in batches.
const PAINT_MS = 50;
const SORT_MS = 250;

const traffic = new Traffic(schedule);
const list = new List(select);
const charts = new Charts();
const filterBar = new FilterBar(applyFilters);
const detail = new Detail(traffic, (name, value) => setFilters([[name, value]]));

let isScheduled = false;
let paintedAt = 0;
let isPaused = false;
/** The rows on show: the `rows` and `version` of the traffic that they were taken from, and when. */
let shown = { source: null, version: -1, at: -Infinity, ids: new Set(), hasLive: false };
let seen = { stats: null, problem: null };

function schedule() {
  if (!isScheduled) setTimeout(() => requestAnimationFrame(paint), paintedAt + PAINT_MS - performance.now());
  isScheduled = true;
}

function paint() {
  isScheduled = false;
  paintedAt = performance.now();
  const isDue = !isPaused && shown.version !== traffic.version && performance.now() - shown.at > SORT_MS;
  if (isDue || shown.source !== traffic.rows) showRows();
  list.paint();
  detail.paint();
  showStatus(traffic, isPaused ? [...traffic.rows.keys()].filter((id) => !shown.ids.has(id)).length : null);

  const { stats, problem } = traffic;
  if (stats !== seen.stats) filterBar.offerModels(stats.models.map(({ model }) => model));
  if (problem !== seen.problem && [401, 403].includes(problem?.status)) promptForToken(problem, reload);
  seen = { stats, problem };
}

/** Time alone changes what is in flight, and brings on what was put off. An idle page draws nothing. */
function tick() {
  if (detail.isUnsettled || (!isPaused && (shown.hasLive || shown.version !== traffic.version))) schedule();
}

function showRows() {
  const still = (row) => (row.live ? { ...row, live: { tail: row.live.tail }, pausedAt: now() } : row);
  const rows = [...traffic.rows.values()].map((row) => (isPaused ? still(row) : row));
  const isNewList = shown.source !== traffic.rows;
  shown = {
    source: traffic.rows,
    version: traffic.version,
    at: performance.now(),
    ids: new Set(traffic.rows.keys()),
    hasLive: rows.some((row) => row.live),
  };

  const isFiltered = traffic.filters.length > 0;
  const isEmpty = traffic.isLoaded && traffic.state !== "refused" && !rows.length;
  byId("empty").hidden = !isEmpty || isFiltered;
  byId("no-match").hidden = !isEmpty || !isFiltered;
  list.rows = charts.rows = rows;
  if (isNewList) list.select(detail.id);
  showTotals(rows, isFiltered);
}

function select(id) {
  detail.open(id);
  list.select(id);
  writeAddress(traffic.filters, id);
  // On a narrow screen the exchange covers the list, and the keyboard must follow it there.
  if (id === null) list.focus();
  else if (getComputedStyle(byId("list")).visibility === "hidden") detail.focus();
}

function togglePause() {
  isPaused = !isPaused;
  byId("pause").querySelector("span").textContent = isPaused ? "Resume" : "Pause";
  byId("pause")
    .querySelector("use")
    .setAttribute("href", isPaused ? "#icon-play" : "#icon-pause");
  showRows();
  schedule();
}

function reload() {
  traffic.load(filterBar.filters);
}

function startOver() {
  select(null);
  reload();
}

function applyFilters() {
  if (JSON.stringify(filterBar.filters) === JSON.stringify(traffic.filters)) return;
  reload();
  writeAddress(traffic.filters, detail.id);
  detail.highlight();
}

function setFilters(filters) {
  filterBar.filters = filters;
  applyFilters();
}

function followAddress() {
  filterBar.filters = addressedFilters();
  detail.open(addressedId());
  list.select(detail.id);
}

async function showHelp() {
  byId("forget").hidden = !hasToken();
  if ((await ask(byId("help-dialog"))) !== "forget") return;
  setToken("");
  location.reload();
}

const CLICKS = {
  pause: togglePause,
  theme: switchTheme,
  help: showHelp,
  export: () => exportRecords(traffic.filters),
  delete: () => deleteRecords(traffic.filters, startOver),
  close: () => select(null),
  "clear-filters": () => setFilters([]),
  "copy-first": () => copy(firstRequest(), "Command"),
  "copy-link": () => copyLink(detail.id),
  "copy-curl": () => copyAs("curl", detail.id),
  "copy-markdown": () => copyAs("markdown", detail.id),
};
for (const [id, action] of Object.entries(CLICKS)) byId(id).addEventListener("click", action);

addEventListener("popstate", () => {
  const hasNewToken = takeTokenFromAddress();
  followAddress();
  if (hasNewToken) reload();
  else applyFilters();
});
// A browser allows a host six connections. A tab that nobody sees gives up its own, and catches up when it is shown.
document.addEventListener("visibilitychange", () => (document.hidden ? traffic.suspend() : traffic.resume()));

byId("first-request").textContent = firstRequest();
setUpAppearance();
listenToKeys(list, detail);
takeTokenFromAddress();
followAddress();
reload();
if (document.hidden) traffic.suspend();
setInterval(tick, TICK_MS);
