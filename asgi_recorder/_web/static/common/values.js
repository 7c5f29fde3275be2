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

/** A whole number that is too large for a double, such as an id in an annotation, keeps its digits for `asText`. */
export function parseExactly(text) {
  const isRounded = (value, source) => Math.abs(value) > Number.MAX_SAFE_INTEGER && /^-?\d+$/.test(source);
  return JSON.parse(text, (_, value, { source } = {}) => (typeof value === "number" && isRounded(value, source) ? JSON.rawJSON(source) : value));
}
