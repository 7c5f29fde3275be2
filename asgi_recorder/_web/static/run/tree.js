// A run's requests and steps as a tree. No I/O, and no elements.
//
// A call stands under the request that caused it, and a tool beside the call that asked for it. A sub-agent is a line
// of its own, under the tool that started it, so that the steps of two that run side by side do not mix.

/**
 * The lines in reading order. Each has a `key`, its `kind` ("request", "agent", "model" or "tool"), the feed's `item`,
 * `start` and `length` in ms from the run's start (`length` is null where unknown), `depth`, `parent` and `children`.
 * A call's line has `asksAnew` if its title is not that of the call before it in its conversation.
 */
export function linesOf(run) {
  const root = { children: [], depth: -1 };
  const byKey = new Map();
  const add = (parent, kind, id, item, { started_at, duration_ms } = item) => {
    const start = started_at == null ? Infinity : (started_at - run.started_at) * 1000;
    const length = duration_ms ?? (item.state === "in_flight" ? run.time.total_ms - start : null);
    const line = { key: keyOf(kind, id), kind, item, start, length, depth: parent.depth + 1, parent, children: [] };
    parent.children.push(line);
    byKey.set(line.key, line);
    return line;
  };
  const find = (kind, id) => byKey.get(keyOf(kind, id));
  const agents = new Map(run.conversations.filter(({ role }) => role === "subagent").map((agent) => [agent.id, agent]));
  const titles = new Map([...agents].map(([id, { title }]) => [id, title]));

  for (const request of run.requests) add(root, "request", request.id, request);
  for (const step of run.steps) {
    const cause = step.kind === "tool" && !step.id ? (find("model", step.called_by)?.item ?? run.steps.find(({ id }) => id === step.result_in))?.cause : step.cause;
    let parent = find("tool", step.parent) ?? find("request", cause) ?? root;
    const agent = agents.get(step.conversation);
    if (agent) parent = find("agent", agent.id) ?? add(parent, "agent", agent.id, agent, step);
    const line = add(parent, step.kind, step.kind === "tool" ? step.key : step.id, step);
    line.asksAnew = step.conversation === null || titles.get(step.conversation) !== step.title;
    if (step.kind === "model" && !step.failed) titles.set(step.conversation, step.title);
    if (agent) parent.length = Math.max(parent.length, line.start + line.length - parent.start);
    if (parent.length === null) parent.start = Math.min(parent.start, line.start);
  }
  root.children.sort((a, b) => a.start - b.start || 0);
  return below(root);
}

export const keyOf = (kind, id) => `${kind} ${id}`;
/** The wire does not show how long a tool took if the provider ran it, or if its call or its result is not there. */
export const isTimed = ({ kind, length }) => length !== null && (kind !== "tool" || length > 0);
export const isFailure = ({ item }) => item.failed === true || item.state === "failed";

/** The exchange that the reading view shows for a line, if any. A tool's result is in the request after its call. */
export function exchangeOf({ kind, item, children }) {
  if (kind === "model") return item.conversation === null ? null : item.id;
  if (kind === "tool") return item.result_in ?? item.called_by;
  const main = children.find((child) => child.item.role === "main" && exchangeOf(child));
  return main ? exchangeOf(main) : (children.map(exchangeOf).find(Boolean) ?? null);
}

const below = (line) => line.children.flatMap((child) => [child, ...below(child)]);
