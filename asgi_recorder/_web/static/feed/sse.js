// Reads the feed's event stream from a fetch response, since EventSource cannot send a token.

/** Calls `onEvent({name, data, id})` for each whole event, and resolves when the stream ends. */
export async function readEvents(response, onEvent) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let fields = new Map();
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      const colon = line.indexOf(":");
      if (colon > 0) {
        fields.set(line.slice(0, colon), line.slice(colon + 1).trim());
      } else if (!line.trim()) {
        if (fields.has("data")) {
          onEvent({ name: fields.get("event"), data: JSON.parse(fields.get("data")), id: fields.get("id") });
        }
        fields = new Map();
      }
    }
  }
}
