// The page's state in its address: the filters in the query, as the feed takes them, and after "#" the view and the
// open exchange. In a conversation that is the exchange that the reader is at. A run is named by its own id, or by that
// of any of its exchanges or requests, and a link may name one of its steps too. The overview has its menus there.

const VIEWS = ["runs", "requests", "conversations", "overview"];
const CHOICES = ["by", "step", "latency", "form"];

const fragment = () => new URLSearchParams(location.hash.slice(1));

/** An address that names no view is of runs if it is bare, and else of requests. */
function asFragment(view, id, isFiltered, more) {
  const isImplied = id ? view === "requests" : view === "runs" && !isFiltered;
  return `${new URLSearchParams({ ...(!isImplied && { view }), ...(id && { id }), ...more })}`;
}

export const addressedFilters = () => [...new URLSearchParams(location.search)];
export const addressedView = () => VIEWS.find((name) => name === fragment().get("view")) ?? (addressedId() || location.search ? "requests" : "runs");
export const addressedId = () => fragment().get("id") || null;
export const addressedStep = () => fragment().get("at");
export const overviewChoices = () => Object.fromEntries([...fragment()].filter(([name]) => CHOICES.includes(name)));

/** A page of a long history is the filter `before`. The newest page has none. */
export const pageOf = (filters) => filters.find(([name]) => name === "before")?.[1] || null;
export const withoutPage = (filters) => filters.filter(([name]) => name !== "before");

/** A link to one exchange or run, for other people: no token and no filters. */
export const linkTo = (view, id) => `${location.origin}${location.pathname}#${asFragment(view, id)}`;

/** Each change is a step that Back undoes. Changes of the same `run`, such as the letters of a search, are one step. */
export function writeAddress(view, filters, id, run = null) {
  write(run !== null && run === history.state ? "replaceState" : "pushState", run, addressOf(view, filters, id));
}

export const pushAddress = (address) => write("pushState", null, address);

/** For filters that were read in another way, which Back must not return to. */
export function replaceAddress(view, filters, id) {
  write("replaceState", history.state, addressOf(view, filters, id));
}

/** For a move inside what is open, which is no step for Back. */
export function amendAddress(view, id) {
  write("replaceState", history.state, new URL(`#${asFragment(view, id)}`, location));
}

/** `more` are other values for after "#". */
export function addressOf(view, filters, id, more = view === "overview" ? overviewChoices() : {}) {
  return Object.assign(new URL(location), { search: new URLSearchParams(filters), hash: asFragment(view, id, filters.length > 0, more) });
}

function write(method, state, address) {
  try {
    if (address.href !== location.href) history[method](state, "", address);
  } catch {
    // Safari limits how often the address may change, and a held key passes that limit.
  }
}
