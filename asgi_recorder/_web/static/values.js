// Recorded JSON can have any shape, whatever its API says. These read it without trusting it.

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
export const isText = (value) => typeof value === "string";
export const asList = (value) => (Array.isArray(value) ? value : value == null ? [] : [value]);
export const asNumber = (value) => (Number.isFinite(value) ? value : null);

export function asText(value) {
  return isText(value) ? value : value == null ? "" : JSON.stringify(value);
}

/** The value of a JSON text, or undefined if it is not JSON. */
export function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** How many items the recorder left out, if this is the marker that it put in their place; else 0. */
export function omitted(value) {
  return isText(value) ? Number(/^\.\.\.\[truncated (\d+) items\]$/.exec(value)?.[1] ?? 0) : 0;
}

/** The length that a list had before it was shortened. */
export const fullLength = (list) => list.reduce((length, item) => length + (omitted(item) || 1), 0);
