// Shows an image, plays audio or video, or offers a file. A tag cannot send the token, so each is fetched as a blob.

import { checkedId, explain, getJson, Refusal, request } from "../common/api.js";
import { button, byId, fill, h } from "../common/dom.js";
import { bytes } from "../common/format.js";
import { foldedText } from "./folding.js";

const NOTE_CHARS = 400;
const MAX_HELD_BYTES = 256 * 2 ** 20;
const NEAR_END_PX = 40;
const MAX_LISTS = 200;
const RAW_AUDIO = /^audio\/pcm[au]?;/;

/** By a record's id, the promise of the list of its media. By a content's digest and type, `{size, url}`. */
const [lists, contents] = [new Map(), new Map()];
const loaders = new WeakMap();
const panel = byId("panel");
const observer = new IntersectionObserver(loadNear, { root: panel, rootMargin: "1500px" });

export function mediaView({ kind, description, inline }) {
  if (!inline) return h("div.media", h("b", kind), foldedText(h("span"), description, NOTE_CHARS));
  const facts = (from, to) => description.slice(from, to).split(" · ").filter(Boolean).map((fact) => factView(fact, inline));
  const caption = [h("b", kind), h("p", h("small", `${inline.type} · ${sizeOf(inline)}`), foldedText(h("span"), description, NOTE_CHARS, facts))];
  if (inline.in_flight) return h("div.media", caption, h("div.content", h("p.note", "It can be seen when the exchange has ended.")));
  const content = h("div.content", { "data-key": `${inline.id}/${inline.n}` });
  content.drawsItself = true;
  loaders.set(content, () => draw(content, inline));
  observer.observe(content);
  return h("div.media", caption, content);
}

/** The start of the base64 is hidden by style once the content is shown. */
function factView(fact, { type }) {
  return h(fact.includes("...[truncated ") ? "i.stub" : "i", { hidden: fact === type }, ` · ${fact}`);
}

/** It is worked out from the base64, and may be two bytes off. */
const sizeOf = (inline) => (inline.bytes < 1024 ? "about " : "") + bytes(inline.bytes);

function loadNear(sightings) {
  for (const { target } of sightings.filter((sighting) => sighting.isIntersecting)) {
    observer.unobserve(target);
    loaders.get(target)();
  }
}

async function draw(host, inline) {
  try {
    const entry = (await listOf(inline.id))[inline.n];
    if (entry.reason === "unavailable") throw new Refusal(503, entry.message);
    if (!entry.kept) return show(host, h("p.note", entry.message));
    if (!entry.viewable) return show(host, saveButton(host, inline, entry));
    const element = entry.kind === "image" ? h("img", { alt: "A recorded image" }) : h(entry.kind, { controls: true });
    element.onerror = () => show(host, h("p.note", "This browser cannot read it."), saveButton(host, inline, entry));
    element.onload = () => show(host, h("a", { href: element.src, target: "_blank", title: "Open at full size" }, element));
    element.src = await urlOf(inline, entry);
    if (entry.kind !== "image") show(host, element);
  } catch (error) {
    drawProblem(host, inline, error);
  }
}

/** What grows above the view does not move it. A reader at a conversation's end stays there, unless at another exchange. */
function show(host, ...children) {
  const last = [...panel.querySelectorAll(".step")].at(-1);
  const isAtEnd = panel.scrollTop > 0 && panel.scrollHeight - panel.clientHeight - panel.scrollTop < NEAR_END_PX;
  const follows = isAtEnd && last && (document.activeElement.closest(".step") ?? last) === last;
  const { bottom } = host.getBoundingClientRect();
  const isAbove = bottom < panel.getBoundingClientRect().top;
  fill(host, children);
  if (follows) panel.scrollTop = panel.scrollHeight;
  else if (isAbove) {
    const shift = host.getBoundingClientRect().bottom - bottom;
    if (Math.abs(shift) >= 1) panel.scrollTop += shift;
  }
}

function drawProblem(host, inline, error) {
  lists.delete(inline.id);
  show(host, h("p.note", explain(error)), error.status !== 404 && button(".link", "Try again", () => draw(host, inline)));
}

function saveButton(host, inline, entry) {
  const save = async () => {
    const response = await request(`${inline.id}/media/${inline.n}`);
    const [, download] = response.headers.get("content-disposition").match(/filename="(.+)"/);
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return button(".link", `Save the ${entry.kind}`, () => save().catch((error) => drawProblem(host, inline, error)));
}

function listOf(id) {
  if (!lists.has(id)) lists.set(id, getJson(`${checkedId(id)}/media`));
  if (lists.size > MAX_LISTS) lists.delete(lists.keys().next().value);
  return lists.get(id);
}

/** The blob has the reply's type, which is one that a browser runs nothing in. */
function urlOf({ id, n }, { digest, type, bytes: size }) {
  const key = `${digest} ${type}`;
  const fetched = async () => {
    const response = await request(`${id}/media/${n}`, RAW_AUDIO.test(type) ? [["format", "wav"]] : []);
    return URL.createObjectURL(await response.blob());
  };
  const held = contents.get(key) ?? { size, url: fetched() };
  held.url.catch(() => contents.delete(key));
  contents.delete(key);
  contents.set(key, held);
  forgetOldest();
  return held.url;
}

/** A picture that is drawn stays when its address is revoked. */
function forgetOldest() {
  let total = [...contents.values()].reduce((sum, { size }) => sum + size, 0);
  for (const [key, { size, url }] of contents) {
    if (total <= MAX_HELD_BYTES || contents.size === 1) return;
    total -= size;
    contents.delete(key);
    url.then(URL.revokeObjectURL, () => {});
  }
}
