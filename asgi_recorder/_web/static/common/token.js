// The token: from the start-up log's link or from a prompt. It only ever leaves in the Authorization header.

import { byId } from "./dom.js";
import { thisBrowser, thisTab } from "./storage.js";

let token = thisTab.get("token") ?? thisBrowser.get("token");

export const hasToken = () => Boolean(token);

export function authorization() {
  // A header is bytes, and the server compares them with the token's UTF-8.
  return token ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
}

export function setToken(value, isRemembered = false) {
  token = value.replace(/[\0\r\n]/g, "").trim();
  thisTab.set("token", token);
  thisBrowser.set("token", isRemembered ? token : null);
  byId("token-dialog").close();
}

/** Takes `token=` out of the address and the history. True if there was one. */
export function takeTokenFromAddress() {
  // A "+" in a token is itself, not a space.
  const fragment = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  if (!fragment.has("token")) return false;
  setToken(fragment.get("token"), thisBrowser.get("token") !== null);
  fragment.delete("token");
  const address = new URL(location);
  address.hash = fragment.toString();
  history.replaceState(null, "", address);
  return true;
}

/** Asks for the token after a refusal, whose message says where to find it. */
export function promptForToken(refusal, onGiven) {
  const dialog = byId("token-dialog");
  byId("token-where").textContent = refusal.message.replace(/^Send the recorder's token[^.]*\. /, "");
  byId("token-refused").hidden = !token;
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    setToken(byId("token").value, byId("remember").checked);
    byId("token").value = "";
    onGiven();
  };
  if (!dialog.open) dialog.showModal();
}
