// What the buttons do with records: copy one, export a run or a conversation, save a run as a test, export or delete those that match.

import { linkTo } from "./address.js";
import { explain, getExport, request, SERVICE } from "./common/api.js";
import { copy, toast } from "./common/clipboard.js";
import { ask, byId, h, setText } from "./common/dom.js";
import { count, plural } from "./common/format.js";
import { chosenRecords } from "./feed/chosen.js";

const EXTENSIONS = { jsonl: "jsonl", har: "har", markdown: "md", html: "html", curl: "sh" };
const RELATED = " Calls that lack the annotation go too, where their request has it.";
const DELETE_MS = 30_000;
const DELETE_MS_EACH = 20;
const NAME_WORDS = 6;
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
  await reporting(async () => {
    const [format, chosen] = await askAbout("export", listed, traffic);
    if (!format) return;
    if (!chosen.count) return toast("No records are listed, so there is nothing to export.");
    let [parts, found] = [[], 0];
    for (const batch of chosen.batches) {
      const response = await getExport(format, batch.filters);
      // A whole database may be too long for a string.
      const part = await (chosen.batches.length > 1 ? response.text() : response.blob());
      if (countOf(response) < batch.count && isElsewhere(response, traffic)) {
        return toast(`${ELSEWHERE} Nothing was exported.`);
      }
      found += countOf(response);
      if (countOf(response)) parts.push(part);
    }
    if (!found) return toast("The listed records have left the store, so there is nothing to export.");
    save(parts.length > 1 ? joined(parts, format) : parts, `records.${EXTENSIONS[format]}`);
    toast(outcome("exported", found, chosen.count, traffic));
  });
}

export const exportConversation = (conversation, traffic) =>
  exportWhole("conversation", conversation.id, () => conversation.storedId ?? conversation.id, traffic);

export const exportRun = (run, traffic) => exportWhole("run", run.id, () => run.id, traffic);

/** `noun` is also the route's parameter. `storedId()` gives its value, which may change while the dialog is open. */
async function exportWhole(noun, id, storedId, traffic) {
  setText(byId("save-title"), `Export this ${noun}`);
  const format = await ask(byId("save-dialog"));
  if (!format) return;
  await reporting(async () => {
    const response = await getExport(format, [[noun, storedId()]]);
    const file = await response.blob();
    const none = isElsewhere(response, traffic) ? ELSEWHERE : `No exchange of this ${noun} is in the store.`;
    if (!countOf(response)) return toast(none);
    save([file], `${noun}-${id.replace(/[^\w.-]+/g, "_")}.${EXTENSIONS[format]}`);
    toast(`${plural(countOf(response), "exchange")} exported`);
  });
}

export async function saveAsTest(run, traffic) {
  await reporting(async () => {
    const response = await getExport("playback", [["run", run.id]]);
    const text = await response.text();
    const { calls } = JSON.parse(text);
    if (!calls.length) return toast(isElsewhere(response, traffic) ? ELSEWHERE : "No call of this run has ended and is in the store.");
    if (calls.every((call) => !call.request)) return toast("No bodies were recorded for this run, so a test could not be answered from it.");
    const name = testName(run);
    save([text], `${name}.json`);
    setText(byId("test-what"), `${name}.json has ${plural(calls.length, "call")}. Put it beside your test, whose model calls are then answered from it, with no key and no network.`);
    byId("test-partial").hidden = !run.partial && run.state !== "in_flight";
    const work = "...  # do what started the run, and check its result";
    const snippets = {
      pytest: `import pytest\n\n\n@pytest.mark.playback("${name}.json")\ndef test_${name}():\n    ${work}\n`,
      block: `from asgi_recorder import playback\n\nwith playback("${name}.json"):\n    ${work}\n`,
    };
    for (const [kind, snippet] of Object.entries(snippets)) setText(byId(`test-${kind}`), snippet);
    const chosen = await ask(byId("test-dialog"));
    if (chosen) await copy(snippets[chosen], "Test");
  });
}

/** It names a file and a function, so it has only letters, digits and "_". */
function testName({ title, id }) {
  const wordsOf = (text) => (text ?? "").normalize("NFKD").replace(/\p{Mark}/gu, "").toLowerCase().match(/[a-z\d]{1,20}/g);
  return (wordsOf(title) ?? ["run", ...(wordsOf(id) ?? [])]).slice(0, NAME_WORDS).join("_");
}

/** `onDeleted(ids)` is called as each batch goes, with those of it that were listed. */
export async function deleteRecords(listed, traffic, onDeleted) {
  await reporting(async () => {
    const [answer, chosen] = await askAbout("delete", listed, traffic);
    if (!answer) return;
    if (!chosen.count) return toast("No records are listed, so there is nothing to delete.");
    let found = 0;
    for (const batch of chosen.batches) {
      const signal = AbortSignal.timeout(DELETE_MS + DELETE_MS_EACH * batch.count);
      const response = await request("", batch.filters, { method: "DELETE", signal });
      found += countOf(response);
      if (countOf(response) < batch.count && isElsewhere(response, traffic)) {
        return toast(`${ELSEWHERE} ${found ? `Only ${count(found)} of them were` : "Nothing was"} deleted.`);
      }
      onDeleted(batch.ids);
    }
    toast(outcome("deleted", found, chosen.count, traffic));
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

/** Shows the dialog, and resolves to its answer and the records that it is about. None is deleted before it is counted. */
async function askAbout(action, listed, traffic) {
  const [dialog, what, closing] = [byId(`${action}-dialog`), byId(`${action}-what`), new AbortController()];
  const danger = dialog.querySelector(".danger") ?? {};
  danger.disabled = true;
  setText(what, "Counting the records that match…");
  const counting = chosenRecords(listed, traffic, closing.signal);
  const show = (text, isCounted) => {
    if (closing.signal.aborted) return;
    setText(what, text);
    danger.disabled = !isCounted;
  };
  counting.then(
    (chosen) => show(description(chosen.count, listed) + (action === "delete" && chosen.batches.some(hasAnnotation) ? RELATED : ""), true),
    (error) => show(explain(error), false),
  );
  const answer = await ask(dialog);
  if (!answer) closing.abort();
  return [answer, answer && (await counting)];
}

function description(all, { rows, heldBack }) {
  const listed = `${all === 1 ? "1 record is" : `${all ? count(all) : "No"} records are`} listed.`;
  const what = all > rows.length ? `${plural(all, "record")} in all, on this page and on others.` : listed;
  return heldBack ? `${what} The ${count(heldBack)} new since the pause will be left out.` : what;
}

function outcome(verb, found, wanted, { source }) {
  if (found >= wanted) return `${plural(found, "record")} ${verb}`;
  const elsewhere = source.scope === "shared" ? ", or are in flight at another worker" : "";
  return `${count(found)} of ${plural(wanted, "record")} ${verb}. The others had left the store${elsewhere}.`;
}

const hasAnnotation = ({ filters }) => filters.some(([name]) => name.startsWith("annotation."));
const countOf = (response) => Number(response.headers.get("x-recorder-count"));
const isElsewhere = (response, traffic) =>
  traffic.isElsewhere(decodeURIComponent(response.headers.get("x-recorder-instance")));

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
