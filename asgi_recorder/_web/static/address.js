// The page's state in its address: the filters in the query, as the feed takes them, and the open exchange after "#".

export const addressedFilters = () => [...new URLSearchParams(location.search)];
export const addressedId = () => new URLSearchParams(location.hash.slice(1)).get("id") || null;

/** A link to one exchange, for other people: no token and no filters. */
export const linkTo = (id) => `${location.origin}${location.pathname}#${new URLSearchParams({ id })}`;

export function writeAddress(filters, id) {
  const address = new URL(location);
  address.search = new URLSearchParams(filters);
  address.hash = id ? new URLSearchParams({ id }) : "";
  if (address.href === location.href) return;
  try {
    // Opening is a step that Back undoes. Walking the list is not.
    if (id && !addressedId()) history.pushState(null, "", address);
    else history.replaceState(null, "", address);
  } catch {
    // Safari limits how often the address may change, and a held key passes that limit.
  }
}
