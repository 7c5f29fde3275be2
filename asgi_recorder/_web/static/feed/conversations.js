// The rows of the list of conversations, for `Groups`.

import { unstored } from "./unstored.js";

export const CONVERSATIONS = { route: "conversations", read, mayChangeSilently: () => false };

/** A row has a `live` text while an exchange that continues it is in flight. */
async function read(fetchPage, traffic) {
  // In this order, one that ends meanwhile is in at least one of the two.
  const coming = await unstored(traffic);
  const { listed, isFiltered } = await fetchPage();
  const byPrevious = new Map(coming.map((row) => [row.previous_id, row]));
  const ids = new Set(listed.map((row) => row.id));
  // One with no text may only be waiting for `redact`, and then continue another.
  const firsts = coming.filter((row) => !isFiltered && row.previous_id === null && row.preview && !ids.has(row.id));
  return [...listed.map((row) => asRow(row, byPrevious.get(row.last_id)?.live)), ...firsts.map(asFirstRow)];
}

function asFirstRow({ id, preview, model, started_at, run_id, live }) {
  return asRow({ id, title: preview, count: 1, models: [model], started_at, run_id, unpriced: 0, uncounted: 0 }, live);
}

function asRow(conversation, live) {
  const state = live ? "in_flight" : conversation.errors || conversation.tool_errors ? "failed" : "ended";
  return { ...conversation, live, state };
}
