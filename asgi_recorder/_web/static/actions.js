// What the buttons do with records: copy one, export or delete those listed.

import { linkTo } from "./address.js";
import { explain, FEED, getExport, request } from "./common/api.js";
import { copy, toast } from "./common/clipboard.js";
import { ask, byId, h } from "./common/dom.js";

const EXTENSIONS = { jsonl: "jsonl", har: "har", markdown: "md", curl: "sh" };
const DEFAULT_PATH = /\/engines\/requests\/$/;

export const copyLink = (id) => copy(linkTo(id), "Link");

export async function copyAs(format, id) {
  await reporting(async () => {
    const text = await (await getExport(format, [["id", id]])).text();
    if (text.trim()) await copy(text, format === "curl" ? "curl command" : "Markdown");
    else toast("This record is no longer in the store.");
  });
}

export async function exportRecords(filters) {
  const format = await ask(byId("export-dialog"));
  if (!format) return;
  await reporting(async () => {
    const href = URL.createObjectURL(await (await getExport(format, filters)).blob());
    h("a", { href, download: `records.${EXTENSIONS[format]}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

export async function deleteRecords(filters, onDeleted) {
  byId("delete-title").textContent = filters.length
    ? "Delete the records that match the filters?"
    : "Delete all records?";
  if (!(await ask(byId("delete-dialog")))) return;
  await reporting(async () => {
    await request("", filters, { method: "DELETE" });
    onDeleted();
  });
}

/** Whatever comes before the default path is the service's own prefix. */
export function firstRequest() {
  const base = DEFAULT_PATH.test(FEED.pathname) ? FEED.href.replace(DEFAULT_PATH, "") : FEED.origin;
  return [
    `curl '${base.replaceAll("'", "%27")}/v1/chat/completions' \\`,
    "  -H 'Content-Type: application/json' \\",
    `  -d '{"model": "my-model", "stream": true,`,
    `       "messages": [{"role": "user", "content": "Hello"}]}'`,
  ].join("\n");
}

async function reporting(action) {
  try {
    await action();
  } catch (error) {
    toast(explain(error));
  }
}
