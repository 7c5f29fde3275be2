// Joins the parts: the traffic, the views of it, the address and the buttons.

import { copyAs, copyLink, deleteRecords, exportConversation, exportRecords, exportRun, firstRequest, saveAsTest } from "./actions.js";
import { addressedFilters, addressedId, addressedStep, addressedView, amendAddress, pageOf, pushAddress, replaceAddress, withoutPage, writeAddress } from "./address.js";
import { setUpAppearance, switchTheme } from "./appearance.js";
import { copy } from "./common/clipboard.js";
import { ask, byId, setText } from "./common/dom.js";
import { forgetToken, hasToken, promptForToken, takeTokenFromAddress } from "./common/token.js";
import { totalOf } from "./common/tokens.js";
import { showCallContext } from "./context/dialog.js";
import { showConversationHead } from "./conversation/head.js";
import { Reader } from "./conversation/reader.js";
import { Detail } from "./detail/detail.js";
import { Finder } from "./detail/find.js";
import { CONVERSATIONS } from "./feed/conversations.js";
import { Groups } from "./feed/groups.js";
import { RUNS } from "./feed/runs.js";
import { Totals } from "./feed/totals.js";
import { Traffic } from "./feed/traffic.js";
import { listenToKeys } from "./keys.js";
import { Charts } from "./list/charts.js";
import { CONVERSATION_ROWS } from "./list/conversation-row.js";
import { FilterBar } from "./list/filters.js";
import { List } from "./list/list.js";
import { Listed } from "./list/listed.js";
import { Pager } from "./list/pager.js";
import { betterReading } from "./list/readings.js";
import { REQUEST_ROWS } from "./list/row.js";
import { RUN_ROWS } from "./list/run-row.js";
import { showStatus } from "./list/status.js";
import { showTotals } from "./list/totals.js";
import { Overview } from "./overview/overview.js";
import { RunPane } from "./run/pane.js";
import { totalsOf } from "./run/words.js";

const TICK_MS = 200;
// The model may share a processor with this page, so tokens are drawn in batches.
const PAINT_MS = 50;

const traffic = new Traffic({
  onChange: schedule,
  onLoss: noteLoss,
  onFound: (id) => listed.noteFound(id),
  onPagedOut: (rows) => view.source === traffic && listed.notePagedOut(rows),
});
const totals = new Totals(traffic, schedule);
const runs = new Groups(RUNS, traffic, schedule);
const conversations = new Groups(CONVERSATIONS, traffic, schedule);
const list = new List(select);
const charts = new Charts();
const filterBar = new FilterBar(applyFilters);
const pager = new Pager(setFilters);
const finder = new Finder(byId("panel"));
const actions = {
  onChange: schedule,
  onMove: () => amendAddress(view.name, view.pane.id),
  onOpen: (id) => {
    if (view.pane === reader || runPane.has(id)) amendAddress(view.name, id);
    go("requests", id);
  },
  onRun: (id) => go("runs", id),
  onContext: showCallContext,
  onFilter: (name, ...filter) => go(name, null, [filter]),
};
const detail = new Detail(traffic, finder, { ...actions, onFilter: (name, value) => setFilters([[name, value]]) });
const reader = new Reader(traffic, finder, {
  ...actions,
  onMove: () => (view.pane === runPane ? runPane.noteMove() : actions.onMove()),
  showHead: (conversation, steps) => (view.pane === runPane ? runPane.showCaption(steps) : showConversationHead(conversation, steps, actions.onFilter)),
  elsewhere: () => (view.pane === runPane ? runPane.elsewhere : null),
  isOfAnotherRun: (step) => runPane.isOfAnotherRun(step),
});
const runPane = new RunPane(traffic, reader, finder, actions);
const overview = new Overview((address) => {
  pushAddress(address);
  followAddress();
}, schedule);

/** The list reads a view's `source`, and its `pane` shows what is open. A pasted id is looked up on its `route`. */
const VIEWS = {
  runs: { name: "runs", noun: "run", opened: "Run", route: "runs", source: runs, rows: RUN_ROWS, pane: runPane },
  requests: { name: "requests", noun: "request", opened: "Exchange", route: "", source: traffic, rows: REQUEST_ROWS, pane: detail },
  conversations: { name: "conversations", noun: "conversation", opened: "Conversation", route: "", source: conversations, rows: CONVERSATION_ROWS, pane: reader },
  overview: { name: "overview", source: overview, pane: overview },
};
const GROUPS = [runs, conversations];

let view = null;
let listed = null;
let isScheduled = false;
let paintedAt = 0;
let seen = { models: null, problem: null, page: null };

function schedule() {
  if (!isScheduled) setTimeout(() => requestAnimationFrame(paint), paintedAt + PAINT_MS - performance.now());
  isScheduled = true;
}

function paint() {
  isScheduled = false;
  paintedAt = performance.now();
  if (view === VIEWS.overview) overview.paint();
  else paintList();
  filterBar.showHint(view.source.rejections);

  const { models, problem } = view === VIEWS.overview ? overview : traffic;
  if (models !== seen.models) filterBar.offerModels(models);
  if (problem !== seen.problem && [401, 403].includes(problem?.status)) promptForToken(problem, reload);
  Object.assign(seen, { models, problem });
}

function paintList() {
  for (const groups of GROUPS) groups.refresh();
  markPhrases();
  view.pane.paint();
  showRows();
  showStatus(traffic, view.source, listed);
  const isOfRequests = view.source === traffic;
  if (isOfRequests && !listed.isPaused) totals.refresh();
  const total = isOfRequests ? totals.of(listed.filters) : totalOf(view.source === runs ? listed.rows.map(totalsOf) : listed.rows);
  showTotals(listed, view.noun, total, traffic.stats?.recorder);
  if (isOfRequests) charts.setAll(listed.isOnePage, total);
  pager.paint(view.source, listed.rows);
}

/** Time alone changes what is in flight, and brings on what was put off. An idle page draws nothing. */
function tick() {
  if (view === VIEWS.overview) return;
  const areTotalsDue = view.source === traffic && !listed.isPaused && totals.isUnsettled;
  if (view.pane.isUnsettled || listed.isUnsettled || GROUPS.some((groups) => groups.isUnsettled) || areTotalsDue) schedule();
}

function noteLoss({ rows = [], ...loss }) {
  if (view.source === traffic) listed.noteLoss({ rows, ...loss });
  else if (loss.isRestart) listed.noteLoss({ others: rows.length, ...loss });
}

async function tryOtherReadings() {
  const { source } = view;
  const { asked, filters } = source;
  const better = await betterReading(view.route, filters, source.rows.size > 0);
  if (!better || source !== view.source || asked !== source.asked || !isSame(filterBar.filters, asked)) return;
  filterBar.replacePhrase(better);
  load();
  replaceAddress(view.name, source.asked, view.pane.id);
}

function showRows() {
  const change = listed.update();
  if (change) {
    list.rows = listed.rows;
    if (view.source === traffic) charts.rows = listed.rows;
  }
  if (change === "replaced" && listed.isCurrent) tryOtherReadings();
  if (change === "replaced" && seen.page !== pageOf(view.source.filters)) {
    seen.page = pageOf(view.source.filters);
    list.scrollToTop();
  }
  if (change === "replaced" || list.selected !== openRowId()) list.select(openRowId());
  list.paint();
}

/** A conversation that is listed in part has the id of its first exchange that matches. */
function openRowId() {
  const inPart = view.pane === reader && reader.conversation?.steps.find(({ id }) => conversations.rows.get(id)?.partial);
  return inPart?.id ?? view.pane.rowId;
}

function markPhrases() {
  finder.setPhrases(view.source.filters.filter(([name]) => name === "q").map(([, phrase]) => phrase));
}

/** `step` is the key of one in a run. */
function open(id, step) {
  byId("detail").hidden = id === null;
  document.body.classList.toggle("has-detail", id !== null);
  if (view === VIEWS.overview) return;
  view.pane.open(id, step);
  list.select(openRowId());
}

/** `run` is as for `writeAddress`. */
function select(id, run) {
  writeAddress(view.name, view.source.asked, id, run);
  open(id);
  // On a narrow screen the exchange covers the list, and the keyboard must follow it there.
  if (id === null) list.focus();
  else if (list.isCovered) view.pane.focus();
}

/** By default an open exchange leads to its place in its run or its conversation, and back. */
function go(name, id = view.pane === runPane && name !== "runs" ? runPane.exchangeId : view.pane.id, filters = name === view.name ? view.source.asked : withoutPage(view.source.asked)) {
  writeAddress(name, filters, id);
  followAddress();
}

function showView(name) {
  if (view === VIEWS.overview) overview.close();
  else view?.pane.open(null);
  view = VIEWS[name];
  const link = byId(`view-${name}`);
  for (const other of byId("views").children) other.ariaCurrent = other === link ? "page" : null;
  document.body.dataset.view = name;
  if (view === VIEWS.overview) return;
  listed = new Listed(view.source);
  list.kind = view.rows;
  byId("traffic").ariaLabel = byId("list").ariaLabel = link.textContent;
  byId("detail").ariaLabel = view.opened;
  showPause();
}

function togglePause() {
  listed.togglePause();
  showPause();
  showRows();
}

function showPause() {
  setText(byId("pause").querySelector("span"), listed.isPaused ? "Resume" : "Pause");
  byId("pause")
    .querySelector("use")
    .setAttribute("href", listed.isPaused ? "#icon-play" : "#icon-pause");
  schedule();
}

/** Any exchange may belong to a run or a conversation that matches, so those views follow all of the traffic. */
function load(isForced = false) {
  for (const groups of GROUPS) groups.close();
  if (view === VIEWS.overview) {
    traffic.suspend();
    return overview.load(withoutPage(filterBar.filters), isForced);
  }
  const filters = view.source === traffic ? filterBar.filters : [];
  if (isForced || !isSame(filters, traffic.asked)) traffic.load(filters);
  if (view.source !== traffic) view.source.load(filterBar.filters);
  markPhrases();
}

const reload = () => load(true);
const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/** The other pages have gone with these. */
function removeDeleted(ids) {
  traffic.remove(ids);
  listed.remove(ids);
  if (listed.isOnePage) traffic.hasOlder = listed.heldBack > traffic.rows.size;
  if (ids.includes(detail.id)) select(null);
  if (pageOf(traffic.asked)) setFilters(withoutPage(traffic.asked));
  schedule();
}

function applyFilters(run) {
  if (isSame(filterBar.filters, view.source.asked)) return;
  load();
  writeAddress(view.name, view.source.asked, view.pane.id, run);
}

function setFilters(filters) {
  filterBar.filters = filters;
  applyFilters();
}

/** Whoever comes to an exchange by its address wants to read it, so the keys scroll it. */
function followAddress() {
  const isFirst = view === null;
  const hasNewToken = takeTokenFromAddress();
  const [before, isOtherView, isOverview] = [view?.pane.id ?? null, view?.name !== addressedView(), addressedView() === "overview"];
  const [id, wasSuspended] = [isOverview ? null : addressedId(), isOtherView && view === VIEWS.overview];
  filterBar.filters = addressedFilters();
  if (isOtherView) showView(addressedView());
  if (hasNewToken || isOtherView || isOverview || !isSame(filterBar.filters, view.source.asked)) load(isFirst || hasNewToken || wasSuspended);
  open(id, addressedStep());
  if (id !== before || (isOtherView && (!isFirst || isOverview))) (id === null && !isOverview ? list : view.pane).focus();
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
  "view-runs": () => go("runs"),
  "to-run": () => go("runs"),
  "to-requests": () => go("requests", null),
  "look-in-requests": () => go("requests", null),
  "view-requests": () => go("requests"),
  "view-overview": () => {
    overview.forget();
    go("overview", null);
  },
  refresh: reload,
  "overview-all": () => setFilters([]),
  "save-test": () => runPane.json && saveAsTest(runPane.json, traffic),
  "view-conversations": () => go("conversations"),
  "to-conversation": () => go("conversations"),
  save: () => (view.pane === runPane ? runPane.json && exportRun(runPane.json, traffic) : exportConversation(reader.conversation, traffic)),
  "copy-link": () => copyLink(view.name, view.pane.id),
  "copy-curl": () => copyAs("curl", detail.id, traffic),
  "copy-markdown": () => copyAs("markdown", detail.id, traffic),
};
for (const [id, action] of Object.entries(CLICKS)) byId(id).addEventListener("click", action);

addEventListener("popstate", followAddress);
// A browser allows a host six connections. A tab that nobody sees gives up its own, and catches up when it is shown.
document.addEventListener("visibilitychange", () => (document.hidden || view === VIEWS.overview ? traffic.suspend() : traffic.resume()));

setText(byId("first-request"), firstRequest());
setUpAppearance();
listenToKeys(list, () => view.pane);
followAddress();
if (document.hidden) traffic.suspend();
setInterval(tick, TICK_MS);
