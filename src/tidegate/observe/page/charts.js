const COLOURS = 6;
const colour = (index) => `var(--c${index % COLOURS})`;
const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from || 1)) * (end - start);

function legend(entries) {
  return el("div.legend", entries.map(([name, paint]) => {
    const swatch = el("i");
    swatch.style.background = paint;
    return el("span", swatch, name);
  }));
}

function meter(label, share) {
  const bar = el("div");
  bar.style.width = `${Math.min(100, 100 * share || 0)}%`;
  return [el("div.dim", label), el("div.meter", bar)];
}

// `series` is a list of lists of [x, y]. Without `labelY` there are no axes.
function lines(series, { width, height, from, to, floor, limit, marks = [], labelX, labelY, title }) {
  const clean = series.map((points) => points.filter(([, y]) => Number.isFinite(y)));
  const values = clean.flat().map(([, y]) => y);
  const low = floor ?? Math.min(...values), high = Math.max(...values, limit ?? low, low + 1e-9);
  const [left, bottom] = labelY ? [62, 18] : [1, 2];
  const x = scale(from, to, left, width - 4), y = scale(low, high, height - bottom, labelY ? 7 : 2);
  const across = (value, kind) => svg("line", { class: kind, x1: left, x2: width, y1: y(value), y2: y(value) });
  const axes = labelY ? [low, (low + high) / 2, high].map((value) => [
    across(value, "grid"),
    svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, labelY(value)),
  ]) : across(low, "grid");
  const ends = labelX ? [[from, "start"], [to, "end"]].map(([value, side]) =>
    svg("text", { x: x(value), y: height - 3, "text-anchor": side }, labelX(value))) : [];
  return svg("svg", { width, height, role: "img", "aria-label": title }, axes, ends,
    limit ? across(limit, "limit") : [],
    marks.map(([at, text]) => svg("line", { class: "limit", x1: x(at), x2: x(at), y1: 4, y2: height - bottom }, svg("title", {}, text))),
    clean.map((points, index) => svg("polyline", {
      stroke: colour(index),
      points: [points[0] ?? [], ...points].filter((p) => p.length).map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join(" "),
    })));
}

// `spans` have a `lane`, `start`, `end`, `paint`, `title` and `kind`, and may have an `id`.
function lanes(spans, width, labelX) {
  const names = [...new Set(spans.map((span) => span.lane))].sort();
  const from = Math.min(...spans.map((span) => span.start)), to = Math.max(...spans.map((span) => span.end));
  const x = scale(from, to, 76, width - 4), height = names.length * 18 + 18;
  return svg("svg", { width, height, role: "img", "aria-label": "Tasks by worker, over time" },
    names.map((name, row) => svg("text", { x: 0, y: row * 18 + 12 }, name)),
    spans.map((span) => svg("rect", {
      x: x(span.start), y: names.indexOf(span.lane) * 18 + 1, rx: 2, height: 14, fill: span.paint, class: span.kind, ...(span.id && { "data-record": span.id }),
      width: Math.max(1, x(span.end) - x(span.start) - 1),
    }, svg("title", {}, span.title))),
    svg("text", { x: 76, y: height - 3 }, labelX(from)),
    svg("text", { x: width - 4, y: height - 3, "text-anchor": "end" }, labelX(to)));
}
