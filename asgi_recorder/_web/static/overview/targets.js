// Where the overview's bars and rows lead.

import { addressOf } from "../address.js";
import { narrowed } from "./groups.js";
import { asFilters } from "./period.js";

/** `go(address)` follows one. Each target is as `chart.js` describes. */
export function targetsOf(report, asked, go) {
  const target = (action, address) => ({
    action,
    open: () => go(address()),
    get href() {
      return address().href;
    },
  });
  return {
    /** The records of a `row` or a series in a `period`, both optional, with `more` filters. */
    records({ period, row, more = [] }) {
      const ends = period ? { since: Math.max(period.since, report.since ?? -Infinity), until: Math.min(period.until, report.until) } : report;
      const filters = (own) => [...narrowed(narrowed(report.filters, own), more), ...asFilters(ends)];
      if (!row || row.filters) return target("Open these calls", () => addressOf("requests", filters(row?.filters ?? [])));
      // No filter says "all but these", so the table of that period has to tell them apart.
      return period ? target("List each of them for this period", () => addressOf("overview", filters([]))) : null;
    },
    run: (id, step) => target("Open the run", () => addressOf("runs", asked, id, step && { at: step })),
  };
}
