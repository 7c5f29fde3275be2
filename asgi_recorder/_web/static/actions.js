// What the buttons do with records: copy one, export a conversation, export or delete those listed.
//
// Records are named by their ids, never by filters, so nothing that the user was not shown is touched.

import { linkTo } from "./address.js";
import { explain, getExport, request, SERVICE } from "./common/api.js";
import { copy, toast } from "./common/clipboard.js";
import { ask, byId, h } from "./common/dom.js";
import { count, plural } from "./common/format.js";

const EXTENSIONS = { jsonl: "jsonl", har: "har", markdown: "md", html: "html", curl: "sh" };
const MAX_FILTERS = 64;
const DELETE_MS = 30_000;
const DEFAULT_PATH = /\/engines\/requests\/ui$/;
const ELSEWHERE = "Another worker answered, which does not have these records.";

export const copyLink = (view, id) => copy(linkTo(view, id), "Link");

export async function copyAs(format, id, traffic) {
  await reporting(async () => {
    const response = await getExport(format, [["id", id]]);
    const text = await response.text();
    if (text.trim()) await copy(text, format === "curl" ? "curl command" : "Markdown");
    else toast(isElsewhere(response, traffic) ? ELSEWHERE : "This record is no longer in the store.");
  });
}

export async function exportRecords(listed, traffic) {
  const { rows } = listed;
  describe("export-what", listed);
  const format = await ask(byId("export-dialog"));
  if (!format) return;
  if (!rows.length) return toast("No records are listed, so there is nothing to export.");
  await reporting(async () => {
    let [texts, found] = [[], 0];
    for (const ids of inBatches(rows)) {
      const response = await getExport(format, asFilters(ids));
      const text = await response.text();
      if (countOf(response) < ids.length && isElsewhere(response, traffic)) {
        return toast(`${ELSEWHERE} Nothing was exported.`);
      }
      found += countOf(response);
      if (countOf(response)) texts.push(text);
    }
    if (!found) return toast("The listed records have left the store, so there is nothing to export.");
    save(joined(texts, format), `records.${EXTENSIONS[format]}`);
    toast(outcome("exported", found, rows.length, traffic));
  });
}

export async function exportConversation(conversation, traffic) {
  const format = await ask(byId("save-dialog"));
  if (!format) return;
  await reporting(async () => {
    const response = await getExport(format, [["conversation", conversation.storedId ?? conversation.id]]);
    const text = await response.text();
    const none = isElsewhere(response, traffic) ? ELSEWHERE : "No exchange of this conversation is in the store.";
    if (!countOf(response)) return toast(none);
    save([text], `conversation-${conversation.id}.${EXTENSIONS[format]}`);
    toast(`${plural(countOf(response), "exchange")} exported`);
  });
}

/** `onDeleted(ids)` is called as each batch goes. */
export async function deleteRecords(listed, traffic, onDeleted) {
  const { rows } = listed;
  describe("delete-what", listed);
  if (!(await ask(byId("delete-dialog")))) return;
  if (!rows.length) return toast("No records are listed, so there is nothing to delete.");
  await reporting(async () => {
    let found = 0;
    for (const ids of inBatches(rows)) {
      const response = await request("", asFilters(ids), { method: "DELETE", signal: AbortSignal.timeout(DELETE_MS) });
      found += countOf(response);
      if (countOf(response) < ids.length && isElsewhere(response, traffic)) {
        return toast(`${ELSEWHERE} ${found ? `Only ${count(found)} of them were` : "Nothing was"} deleted.`);
      }
      onDeleted(ids);
    }
    toast(outcome("deleted", found, rows.length, traffic));
  });
}

/** Whatever comes before the default path is the service's own prefix. */
export function firstRequest() {
  const page = location.origin + location.pathname;
  const base = DEFAULT_PATH.test(page) ? page.replace(DEFAULT_PATH, "") : SERVICE;
  return [
    `curl '${base.replaceAll("'", "%27")}/v1/chat/completions' \\`,
    "  -H 'Content-Type: application/json' \\",
    `  -d '{"model": "my-model", "stream": true,`,
    `       "messages": [{"role": "user", "content": "Hello"}]}'`,
  ].join("\n");
}

function save(texts, name) {
  const href = URL.createObjectURL(new Blob(texts));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function describe(id, { rows, heldBack }) {
  const what = rows.length === 1 ? "1 record is" : `${rows.length ? count(rows.length) : "No"} records are`;
  const others = heldBack ? ` The ${count(heldBack)} new since the pause will be left out.` : "";
  byId(id).textContent = `${what} listed.${others}`;
}

function outcome(verb, found, wanted, { source }) {
  if (found >= wanted) return `${plural(found, "record")} ${verb}`;
  const elsewhere = source.scope === "shared" ? ", or are in flight at another worker" : "";
  return `${count(found)} of ${plural(wanted, "record")} ${verb}. The others had left the store${elsewhere}.`;
}

const asFilters = (ids) => ids.map((id) => ["id", id]);
const countOf = (response) => Number(response.headers.get("x-recorder-count"));
const isElsewhere = (response, traffic) =>
  traffic.isElsewhere(decodeURIComponent(response.headers.get("x-recorder-instance")));

/** The ids, oldest first, as many at a time as a request may name. */
function* inBatches(rows) {
  const ids = rows.toSorted((a, b) => a.started_at - b.started_at).map((row) => row.id);
  for (let start = 0; start < ids.length; start += MAX_FILTERS) yield ids.slice(start, start + MAX_FILTERS);
}

/** Several exports as the parts of one. A HAR file has its entries between its first line and its last. */
function joined(texts, format) {
  if (format !== "har") return texts.flatMap((text, index) => (index && format !== "jsonl" ? ["\n", text] : text));
  return texts.flatMap((text, index) => [
    index ? ",\n" : "",
    text.slice(index ? text.indexOf("\n") + 1 : 0, index < texts.length - 1 ? text.lastIndexOf("\n]") : undefined),
  ]);
}

async function reporting(action) {
  try {
    await action();
  } catch (error) {
    toast(explain(error));
  }
}
