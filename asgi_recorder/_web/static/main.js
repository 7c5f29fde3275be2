// Joins the parts: the traffic, the views of it, the address and the buttons.

import { copyAs, copyLink, deleteRecords, exportRecords, firstRequest } from "./actions.js";
import { addressedFilters, addressedId, writeAddress } from "./address.js";
import { setUpAppearance, switchTheme } from "./appearance.js";
import { Charts } from "./list/charts.js";
import { copy } from "./common/clipboard.js";
import { Detail } from "./detail/detail.js";
import { ask, byId } from "./common/dom.js";
import { FilterBar } from "./list/filters.js";
import { listenToKeys } from "./keys.js";
import { List } from "./list/list.js";
import { Listed } from "./list/listed.js";
import { showStatus, showTotals } from "./list/status.js";
import { forgetToken, hasToken, promptForToken, takeTokenFromAddress } from "./common/token.js";
import { Traffic } from "./feed/traffic.js";

const TICK_MS = 200;
// The model may share a processor with this page, so tokens are drawn in batches.
const PAINT_MS = 50;

const traffic = new Traffic(schedule, (loss) => listed.noteLoss(loss));
const listed = new Listed(traffic);
const list = new List(select);
const charts = new Charts();
const filterBar = new FilterBar(applyFilters);
const detail = new Detail(traffic, (name, value) => setFilters([[name, value]]));

let isScheduled = false;
let paintedAt = 0;
let seen = { stats: null, problem: null };

function schedule() {
  if (!isScheduled) setTimeout(() => requestAnimationFrame(paint), paintedAt + PAINT_MS - performance.now());
  isScheduled = true;
}

function paint() {
  isScheduled = false;
  paintedAt = performance.now();
  showRows();
  detail.paint();
  showStatus(traffic, listed);
  filterBar.showHint(traffic.rejections);

  const { stats, problem } = traffic;
  if (stats && stats !== seen.stats) filterBar.offerModels(stats.models.map(({ model }) => model));
  if (problem !== seen.problem && [401, 403].includes(problem?.status)) promptForToken(problem, reload);
  seen = { stats, problem };
}

/** Time alone changes what is in flight, and brings on what was put off. An idle page draws nothing. */
function tick() {
  if (detail.isUnsettled || listed.isUnsettled) schedule();
}

function showRows() {
  const change = listed.update();
  if (change) {
    list.rows = charts.rows = listed.rows;
    showTotals(traffic, listed.rows);
  }
  if (change === "replaced") list.select(detail.id);
  list.paint();
}

/** `run` is as for `writeAddress`. */
function select(id, run) {
  detail.open(id);
  list.select(id);
  writeAddress(traffic.asked, id, run);
  // On a narrow screen the exchange covers the list, and the keyboard must follow it there.
  if (id === null) list.focus();
  else if (list.isCovered) detail.focus();
}

function togglePause() {
  listed.togglePause();
  byId("pause").querySelector("span").textContent = listed.isPaused ? "Resume" : "Pause";
  byId("pause")
    .querySelector("use")
    .setAttribute("href", listed.isPaused ? "#icon-play" : "#icon-pause");
  showRows();
  schedule();
}

function reload() {
  traffic.load(filterBar.filters);
}

function removeDeleted(ids) {
  traffic.remove(ids);
  listed.remove(ids);
  if (ids.includes(detail.id)) select(null);
  schedule();
}

/** True if the filters were not those of the list. */
function loadFilters() {
  if (JSON.stringify(filterBar.filters) === JSON.stringify(traffic.asked)) return false;
  reload();
  detail.highlight();
  return true;
}

function applyFilters(run) {
  if (loadFilters()) writeAddress(traffic.asked, detail.id, run);
}

function setFilters(filters) {
  filterBar.filters = filters;
  applyFilters();
}

/** Whoever comes to an exchange by its address wants to read it, so the keys scroll it. */
function followAddress() {
  const [before, id] = [detail.id, addressedId()];
  filterBar.filters = addressedFilters();
  detail.open(id);
  list.select(id);
  if (id !== before) (id === null ? list : detail).focus();
}

async function showHelp() {
  byId("forget").hidden = !hasToken();
  if ((await ask(byId("help-dialog"))) !== "forget") return;
  forgetToken();
  location.reload();
}

const CLICKS = {
  pause: togglePause,
  theme: switchTheme,
  help: showHelp,
  export: () => exportRecords(listed, traffic),
  delete: () => deleteRecords(listed, traffic, removeDeleted),
  close: () => select(null),
  dismiss: () => {
    listed.dismissLoss();
    schedule();
  },
  "clear-filters": () => setFilters([]),
  "copy-first": () => copy(firstRequest(), "Command"),
  "copy-link": () => copyLink(detail.id),
  "copy-curl": () => copyAs("curl", detail.id, traffic),
  "copy-markdown": () => copyAs("markdown", detail.id, traffic),
};
for (const [id, action] of Object.entries(CLICKS)) byId(id).addEventListener("click", action);

addEventListener("popstate", () => {
  const hasNewToken = takeTokenFromAddress();
  followAddress();
  if (!loadFilters() && hasNewToken) reload();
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
