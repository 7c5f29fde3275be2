// The page's state in its address: the filters in the query, as the feed takes them, and the open exchange after "#".

export const addressedFilters = () => [...new URLSearchParams(location.search)];
export const addressedId = () => new URLSearchParams(location.hash.slice(1)).get("id") || null;

/** A link to one exchange, for other people: no token and no filters. */
export const linkTo = (id) => `${location.origin}${location.pathname}#${new URLSearchParams({ id })}`;

/** Each change is a step that Back undoes. Changes of the same `run`, such as the letters of a search, are one step. */
export function writeAddress(filters, id, run = null) {
  const address = new URL(location);
  address.search = new URLSearchParams(filters);
  address.hash = id ? new URLSearchParams({ id }) : "";
  if (address.href === location.href) return;
  try {
    if (run !== null && run === history.state) history.replaceState(run, "", address);
    else history.pushState(run, "", address);
  } catch {
    // Safari limits how often the address may change, and a held key passes that limit.
  }
}
