// Draws the history. Each chart is laid out in true pixels, so its text is as large on a phone.

const HISTORY_SECONDS = 900, LEAST_SECONDS = 60, BINS = 60;
const GAP_SECONDS = 5; // a window longer than this was a hang
const LEFT = 38, TOP = 8, BOTTOM = 120, HEIGHT = 140;

const mean = (points, pick, weight) =>
  sum(points.map(weight)) ? sum(points.map((p) => pick(p) * weight(p))) / sum(points.map(weight)) : null;
const overTime = (pick) => (points) => mean(points, pick, (p) => p.seconds);
const served = overTime((p) => p.tokens_per_s);

function withoutDrafts(points) {
  const gain = sum(points.map((p) => p.plain_ms)) / sum(points.map((p) => p.timed_ms));
  return gain ? served(points) / gain : null;
}

function latencySeries(name) {
  const sorted = (points, side) => points.flatMap((p) => p[name]?.[side] ?? []).sort((a, b) => a - b);
  const middle = (values) => values[values.length >> 1];
  return [
    { name: "typical", mark: "dots", of: (points) => middle(sorted(points, 0)) },
    { name: "worst", mark: "whiskers", of: (points) => sorted(points, 1).at(-1) },
  ];
}

const TIMELINES = [
  { title: "Throughput", unit: "tokens/s", series: [
    { name: "served", mark: "solid", of: served },
    { name: "without drafts, estimated", mark: "dashed", of: withoutDrafts }] },
  { title: "Time a token", unit: "ms", series: latencySeries("tpot_ms") },
  { title: "Time to first token", unit: "ms", series: latencySeries("ttft_ms") },
  { title: "Drafts a round", unit: "K", series: [
    { name: "mean", mark: "solid", of: (points) => mean(points, (p) => p.mean_k, (p) => p.rounds) }] },
  { title: "KV pool", unit: "%", series: [
    { name: "in use", mark: "solid", of: overTime((p) => 100 * p.pages_used) },
    { name: "cached", mark: "dashed", of: overTime((p) => 100 * p.pages_cached) }] },
];

// Stretches in which each window begins where the last one ended. Between two, nothing is known.
function runsOf(points) {
  const runs = [];
  for (const point of points.filter((p) => p.seconds <= GAP_SECONDS)) {
    const last = runs.at(-1)?.at(-1);
    if (last && Math.abs(point.time - point.seconds - last.time) < 0.5) runs.at(-1).push(point);
    else runs.push([point]);
  }
  return runs;
}

// Bins are fixed to the clock, so that a line keeps its shape as it moves left.
function binsOf(run, seconds) {
  const bins = [], place = (point) => Math.floor(point.time / seconds);
  for (const point of run) {
    const last = bins.at(-1)?.at(-1);
    if (last && place(last) === place(point) && last.epoch === point.epoch) bins.at(-1).push(point);
    else bins.push([point]);
  }
  return bins;
}

function timeline(points, now, live) {
  const begin = Math.max(now - HISTORY_SECONDS, Math.min(now - LEAST_SECONDS, points[0]?.time ?? now));
  const runs = runsOf(points.filter((point) => point.time >= begin));
  const gaps = runs.slice(1).map((run, at) => [runs[at].at(-1).time, run[0].time]);
  if (!live && runs.length) gaps.push([runs.at(-1).at(-1).time, now]);
  const changes = runs.flatMap((run) => run.filter((p, at) => at && p.epoch !== run[at - 1].epoch));
  const seconds = [2, 3, 5, 10, 15].find((step) => step * BINS >= now - begin);
  return { begin, now, gaps, changes, runs: runs.map((run) => binsOf(run, seconds)) };
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

function grid(most, width) {
  const label = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  return [0, 0.5, 1].flatMap((share) => {
    const y = BOTTOM - share * (BOTTOM - TOP);
    return [
      svg("line", { class: "rule", x1: LEFT, x2: width, y1: y, y2: y }),
      svg("text", { x: LEFT - 7, y: y + 4, "text-anchor": "end" }, label(share * most)),
    ];
  });
}

// A step of no length is drawn as a dot, so a value with no neighbour shows too.
function pathOf(mark, bins, x, y, first) {
  return bins.map(({ time, value }, at) => {
    if (value == null) return "";
    const place = `${x(time).toFixed(1)} ${y(value).toFixed(1)}`;
    if (mark === "whiskers") return `M${place}V${y(first[at].value).toFixed(1)}`;
    return mark === "dots" || bins[at - 1]?.value == null ? `M${place}h0` : `L${place}`;
  }).join("");
}

const SWATCHES = { solid: "M1 5h16", dashed: "M1 5h16", dots: "M9 5h0", whiskers: "M9 0v10" };
const legend = (mark, text) =>
  html("small", {}, svg("svg", {}, svg("path", { class: mark, d: SWATCHES[mark] })), text);

function drawTimeline(card, { series, unit }, { begin, now, gaps, changes, runs }) {
  const plot = card.querySelector(".chart"), width = plot.getBoundingClientRect().width;
  const values = series.map(({ of }) =>
    runs.map((run) => run.map((bin) => ({ time: bin.at(-1).time, value: of(bin) }))));
  const most = roundUp(Math.max(0, ...values.flat(2).map(({ value }) => value ?? 0)));
  const x = (time) => LEFT + ((width - LEFT) * (time - begin)) / (now - begin);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / most;
  const upright = (kind, time) => svg("line", { class: kind, x1: x(time), x2: x(time), y1: TOP, y2: BOTTOM });
  const distance = (bin) => Math.abs(x(bin.at(-1).time) - card.pointed);
  const pointed = card.pointed == null ? null : runs.flat().sort((a, b) => distance(a) - distance(b))[0];
  const last = pointed?.at(-1);
  const [scale, shownUnit] = unit === "ms" && most > 1000 ? [1000, "s"] : [1, unit];
  const pointedValue = (of) => figure(of(pointed) == null ? null : of(pointed) / scale);
  put(card.querySelector("h2 small"), shownUnit);
  plot.replaceChildren(
    ...grid(most / scale, width),
    ...gaps.flatMap(([from, to]) => gap(x(from), x(to))),
    ...changes.map((point) => upright("change", point.time - point.seconds / 2)),
    ...series.map(({ mark }, line) => svg("path", { class: mark,
      d: values[line].map((run, at) => pathOf(mark, run, x, y, values[0][at])).join("") })).reverse(),
    ...(last
      ? [upright("pointer", last.time), svg("text", { class: "value", x: 0, y: HEIGHT - 3 },
          `${clock(last.time)} · ${last.release.slice(0, 12)} · epoch ${last.epoch} · round ${last.round}`)]
      : [svg("text", { x: LEFT, y: HEIGHT - 3 }, clock(begin)),
         svg("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" }, clock(now))]),
  );
  put(card.querySelector(".legend"),
    ...series.map(({ mark, name, of }) => legend(mark, pointed ? `${name}: ${pointedValue(of)}` : name)));
}

function gap(from, to) {
  const band = svg("rect", { class: "gap", x: from, width: Math.max(0, to - from), y: TOP, height: BOTTOM - TOP });
  const label = svg("text", { x: (from + to) / 2, y: TOP + 16, "text-anchor": "middle" }, "no data");
  return to - from > 46 ? [band, label] : [band];
}

function drawAcceptance(card, drafting, period) {
  const plot = card.querySelector(".chart"), width = plot.getBoundingClientRect().width;
  const reached = (drafting?.reached_by_depth ?? []).filter(Boolean), step = (width - LEFT) / reached.length;
  const bars = reached.flatMap((count, at) => {
    const accepted = drafting.accepted_by_depth[at], x = LEFT + (at + 0.5) * step;
    const height = (accepted / count) * (BOTTOM - TOP), thick = Math.min(36, 0.6 * step);
    const text = (y, words, kind = "") => svg("text", { class: kind, x, y, "text-anchor": "middle" }, words);
    return [
      svg("rect", { class: "bar", x: x - thick / 2, y: BOTTOM - height, width: thick, height, rx: 2 },
        svg("title", {}, `${accepted} of ${count}`)),
      text(BOTTOM - height - 4, Math.round((100 * accepted) / count), "value"),
      text(HEIGHT - 3, at + 1),
    ];
  });
  const none = svg("text", { x: (LEFT + width) / 2, y: 40, "text-anchor": "middle" }, "no drafts");
  plot.replaceChildren(...grid(100, width), ...(bars.length ? bars : [none]));
  put(card.querySelector(".legend"), html("small", {}, `of the drafts that reached each depth, ${period}`));
}

// Returns the function that draws them all.
function mountCharts(parent) {
  const mount = (title, unit) => parent.appendChild(html("section", { class: "card" },
    html("h2", {}, title, html("small", {}, unit)),
    svg("svg", { class: "chart", role: "img", "aria-label": title }),
    html("div", { class: "legend" })));
  let drawn;
  const cards = TIMELINES.map((chart) => {
    const card = mount(chart.title, chart.unit), plot = card.querySelector(".chart");
    const point = (at) => { card.pointed = at; drawTimeline(card, chart, drawn); };
    plot.onpointerdown = plot.onpointermove = (event) => point(event.clientX - plot.getBoundingClientRect().x);
    plot.onpointerleave = () => point(null);
    return card;
  });
  const acceptance = mount("Acceptance by depth", "%");
  cards[3].after(acceptance);
  return (times, drafting, period) => {
    drawn = times;
    cards.forEach((card, at) => drawTimeline(card, TIMELINES[at], times));
    drawAcceptance(acceptance, drafting, period);
  };
}

