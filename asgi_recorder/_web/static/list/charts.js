// Four small charts of the listed records, over the time that those span. Where the list is one page of many, the
// figures beside them are the server's, of all that match.

import { byId, fill, h, setText } from "../common/dom.js";
import * as format from "../common/format.js";
import { bars, HEIGHT, line, newPlot, unitAt } from "../common/plot.js";

const BUCKETS = 40;
const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400];

const failures = (rows) => rows.filter((row) => row.state === "failed").length;

/** By nearest rank and of completed exchanges only, as in the feed's stats. */
function percentile(rows, field, rank) {
  const known = rows.filter((row) => row.state === "completed" && Number.isFinite(row[field]));
  return Float64Array.from(known, (row) => row[field]).sort()[Math.ceil((rank * known.length) / 100) - 1];
}

function inFlightNote(rows) {
  const count = rows.filter((row) => row.state === "in_flight").length;
  return count ? `${format.count(count)} in flight` : "";
}

function spread(field, rank, show) {
  return (rows) => {
    const value = percentile(rows, field, rank);
    return value === undefined ? "" : `median · p${rank} ${show(value)}`;
  };
}

const CHARTS = [
  {
    name: "requests",
    title: "Requests",
    draw: bars,
    value: (rows) => rows.length,
    ofAll: (total) => total.count,
    show: format.count,
    note: inFlightNote,
  },
  {
    name: "errors",
    title: "Errors",
    draw: bars,
    value: failures,
    ofAll: (total) => total.errors,
    show: format.count,
    note: (rows) => (failures(rows) ? `${Number(((100 * failures(rows)) / rows.length).toPrecision(2))}%` : ""),
  },
  {
    name: "ttft",
    title: "Time to first token",
    short: "First token",
    draw: line,
    value: (rows) => percentile(rows, "ttft_ms", 50),
    ofAll: (total) => total.ttft_ms?.p50,
    show: format.duration,
    note: spread("ttft_ms", 95, format.duration),
  },
  {
    name: "speed",
    title: "Tokens a second",
    short: "Tok/s",
    draw: line,
    value: (rows) => percentile(rows, "tokens_per_second", 50),
    ofAll: (total) => total.tokens_per_second?.p50,
    show: format.speed,
    note: spread("tokens_per_second", 5, format.speed),
  },
];

export class Charts {
  #cards = CHARTS.map((chart) => this.#card(chart));
  #rows = [];
  #buckets = [];
  #pointed = null;
  #all = { isOnePage: false, total: null };

  set rows(rows) {
    this.#rows = rows;
    this.#buckets = inBuckets(rows);
    for (const { chart, plot, marks } of this.#cards) {
      const values = this.#buckets.map((bucket) => chart.value(bucket.rows));
      const top = Math.max(...values.filter(Number.isFinite), Number.MIN_VALUE);
      fill(marks, chart.draw(values.map((value) => (value / top) * (HEIGHT - 4))));
      plot.setAttribute("aria-label", `${chart.title} over time, at most ${chart.show(top)}`);
    }
    this.#label();
  }

  /** `total` is of all that match, or null while it is not known. */
  setAll(isOnePage, total) {
    if (isOnePage === this.#all.isOnePage && total === this.#all.total) return;
    this.#all = { isOnePage, total };
    this.#label();
  }

  /** The figures are of all that match, or of the moment under the pointer. */
  #label() {
    const bucket = this.#buckets[this.#pointed];
    const rows = bucket?.rows ?? this.#rows;
    const span = bucket ?? { start: this.#buckets[0]?.start, end: this.#buckets.at(-1)?.end };
    // The axis has no room for two days with their times.
    const isOfDays = span.end - span.start >= 86_400;
    const show = (time, index) => (isOfDays ? format.day(time) : index ? format.clock(time) : format.dayAndClock(time));
    const when = this.#rows.length ? [span.start, span.end].map(show) : [];
    for (const { chart, figure, note, from, to, cursor } of this.#cards) {
      const { isOnePage, total } = this.#all;
      setText(figure, chart.show(isOnePage && !bucket ? total && chart.ofAll(total) : chart.value(rows)));
      setText(note, !isOnePage ? chart.note(rows) : bucket ? "on this page" : "of all pages");
      setText(from, `${isOnePage ? "This page: " : ""}${when[0] ?? ""}`);
      setText(to, when[1] ?? "");
      cursor.setAttribute("x", bucket ? this.#pointed : -2);
    }
  }

  #card(chart) {
    const [figure, note, from, to] = [h("b"), h("small"), h("span"), h("span")];
    const { plot, marks, cursor } = newPlot(BUCKETS, { role: "img" });
    const point = (index) => {
      this.#pointed = index;
      this.#label();
    };
    plot.addEventListener("pointermove", ({ clientX }) => point(Math.floor(unitAt(plot, clientX))));
    plot.addEventListener("pointerleave", () => point(null));
    const caption = h(
      "figcaption",
      h("span.long", chart.title),
      h("span.short", chart.short ?? chart.title),
      figure,
      note,
    );
    byId("charts").append(
      h("figure", { id: `chart-${chart.name}` }, caption, h("div.plot", plot, h("div.axis", from, to))),
    );
    return { chart, figure, note, from, to, plot, marks, cursor };
  }
}

function inBuckets(rows) {
  if (!rows.length) return [];
  const oldest = rows.reduce((time, row) => Math.min(time, row.started_at), Infinity);
  const newest = rows.reduce((time, row) => Math.max(time, row.started_at), -Infinity);
  const least = (newest - oldest) / (BUCKETS - 1);
  const step = STEPS.find((seconds) => seconds > least) ?? Math.floor(least) + 1;
  const first = Math.floor(newest / step) - BUCKETS + 1;
  const buckets = Array.from({ length: BUCKETS }, (_, i) => ({
    start: (first + i) * step,
    end: (first + i + 1) * step,
    rows: [],
  }));
  for (const row of rows) buckets[Math.floor(row.started_at / step) - first]?.rows.push(row);
  return buckets;
}
