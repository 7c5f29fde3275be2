// Recorded JSON can have any shape, whatever its API says. These read it without trusting it.

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
export const isText = (value) => typeof value === "string";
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
