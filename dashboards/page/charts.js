"use strict";
// Plotly, with this page's look.

const COLOURS = {
  blue: "#0072b2",
  sky: "#56b4e9",
  green: "#009e73",
  orange: "#e69f00",
  vermilion: "#d55e00",
  purple: "#cc79a7",
  grey: "#98a2af",
  ink: "#1b2430",
  muted: "#5d6877",
  grid: "#eceff3",
};
const TONE_COLOURS = { good: COLOURS.blue, bad: COLOURS.vermilion, "": COLOURS.grey };
const LOOKS = {
  circle: { colour: COLOURS.blue, symbol: "circle", sign: "●" },
  square: { colour: COLOURS.orange, symbol: "square", sign: "■" },
  triangle: { colour: COLOURS.green, symbol: "triangle-up", sign: "▲" },
  diamond: { colour: COLOURS.purple, symbol: "diamond", sign: "◆" },
};
const ROW_HEIGHT = 23;

/** Plotly reads tags and entities in every label. */
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const hover = (...lines) => lines.flat().filter(Boolean).map(plain).join("<br>");

const axis = (title, more) => ({
  title: { text: title, standoff: 8, font: { size: 12 } },
  gridcolor: COLOURS.grid,
  zeroline: false,
  automargin: true,
  ...more,
});

/** With round ticks, at most about eight, over `values` and a margin. */
function logAxis(title, values, tickText = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 })) {
  const [low, high] = extent(values).map(Math.log10);
  const margin = Math.max((high - low) * 0.05, 0.02);
  const span = high - low + 2 * margin;
  const steps =
    span > 2.7
      ? [1]
      : span > 1.1
        ? [1, 2, 5]
        : span > 0.45
          ? [1, 1.5, 2, 3, 5, 7]
          : [1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9];
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) {
    tickvals.push(...steps.map((step) => Number((step * 10 ** power).toPrecision(3))));
  }
  return axis(title, { type: "log", range: [low - margin, high + margin], tickvals, ticktext: tickvals.map(tickText) });
}

/** One row for each name, from the top down. Rows are numbered, so that points can be scattered about them. */
const rowAxis = (names) =>
  axis("", {
    tickvals: names.map((_, row) => row),
    ticktext: names.map(plain),
    range: [names.length - 0.4, -0.6],
    fixedrange: true,
    ticklabelstandoff: 6,
    tickfont: { color: COLOURS.ink },
  });

/** A trace of markers. Each point has `x`, `y` and `text`, and may have a `colour`, a `symbol` and a `subject`. */
function dots(points, marker) {
  return {
    mode: "markers",
    x: points.map((each) => each.x),
    y: points.map((each) => each.y),
    hovertext: points.map((each) => each.text),
    hoverinfo: "text",
    customdata: points.map((each) => each.subject?.index ?? -1),
    marker: {
      size: 7,
      opacity: 0.75,
      color: points.map((each) => each.colour ?? COLOURS.blue),
      symbol: points.map((each) => each.symbol ?? "circle"),
      line: { width: 0 },
      ...marker,
    },
  };
}

const curve = (x, y, line, more) => ({
  mode: "lines",
  x,
  y,
  line: { width: 1.5, ...line },
  hoverinfo: "skip",
  ...more,
});

/** It is drawn once it is on the page and has a width. A click on a point opens that point's problem. */
function chart(traces, layout, height = 340) {
  const holder = element("div", { className: "chart", style: `height: ${height}px` });
  const look = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: COLOURS.muted },
    margin: { l: 8, r: 12, t: 8, b: 8 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: "#fff", bordercolor: COLOURS.grey, font: { color: COLOURS.ink } },
  };
  queueMicrotask(async () => {
    if (!holder.isConnected) return;
    await Plotly.newPlot(holder, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true });
    holder.on?.("plotly_click", ({ points }) => opener({ subject: DATA.subjects[points[0].customdata] })?.());
  });
  return holder;
}

/**
 * Ratios by operator, as a row of points each, in panels side by side. 1× is a line, with the losses shaded.
 * A panel has a `title` and `points`, each with a `subject`, `ratio`, `tone` and `text`, and perhaps a `symbol`.
 * The last panel orders the rows. The legend says whose speed it is, and has any further `entries`.
 */
function ratioChart(panels, whose, ...entries) {
  const grouped = panels.map((panel) => groupBy(panel.points, (point) => point.subject.op));
  const meanOf = (points) => geometricMean(points.map((point) => point.ratio));
  const rank = (op) => (grouped.at(-1).has(op) ? meanOf(grouped.at(-1).get(op)) : Number.MAX_VALUE);
  const ops = [...new Set(grouped.flatMap((groups) => [...groups.keys()]))].sort(
    (a, b) => rank(a) - rank(b) || naturally(a, b),
  );
  const traces = [];
  const layout = { yaxis: rowAxis(ops), shapes: [], annotations: [], margin: { l: 8, r: 4, t: 44, b: 8 } };

  panels.forEach((panel, index) => {
    const xaxis = index ? `x${index + 1}` : "x";
    const domain = [index / panels.length + (index ? 0.015 : 0), (index + 1) / panels.length - 0.06];
    const scale = logAxis(panel.title, [0.9, 1.1, ...panel.points.map((point) => point.ratio)], (tick) => `${tick}×`);
    const [low, high] = scale.range;
    const clearOfMeans = (tick) => Math.log10(tick) < high - 0.03 * (high - low);
    scale.tickvals = scale.tickvals.filter(clearOfMeans);
    layout[xaxis.replace("x", "xaxis")] = {
      ...scale,
      domain,
      side: "top",
      title: { ...scale.title, font: { size: 13, color: COLOURS.ink } },
    };
    const height = { xref: xaxis, yref: "paper", y0: 0, y1: 1, layer: "below" };
    layout.shapes.push(
      { ...height, type: "rect", x0: 10 ** low, x1: 1, fillcolor: "#d55e000f", line: { width: 0 } },
      { ...height, type: "line", layer: "above", x0: 1, x1: 1, line: { color: COLOURS.muted, width: 1 } },
    );

    const scattered = (point, number) => ({
      ...point,
      x: point.ratio,
      y: ops.indexOf(point.subject.op) + 0.5 * (((number * 0.618 + 0.5) % 1) - 0.5),
      colour: TONE_COLOURS[point.tone],
    });
    const means = [...grouped[index]].map(([op, points]) => ({
      x: meanOf(points),
      y: ops.indexOf(op),
      text: hover(op, `geometric mean of ${counted(points.length, "problem")}: ${times(meanOf(points))}`),
    }));
    const lossesOnTop = sortedBy(panel.points, (point) => -point.ratio);
    const stroke = { symbol: "line-ns", size: 13, opacity: 1, line: { width: 2.5, color: COLOURS.ink } };
    traces.push(
      { ...dots(lossesOnTop.map(scattered), { size: panel.points.length > 300 ? 6 : 8 }), xaxis },
      { ...dots(means, stroke), xaxis },
    );
    const beside = { xref: "paper", x: domain[1] + 0.005, xanchor: "left", showarrow: false };
    layout.annotations.push(
      { ...beside, yref: "paper", y: 1, yanchor: "bottom", text: "mean" },
      ...means.map(({ x, y }) => ({
        ...beside,
        y,
        text: times(x),
        font: { color: x < 0.99 ? COLOURS.vermilion : COLOURS.ink },
      })),
    );
  });
  const key = legend(
    ["●", TONE_COLOURS.good, `${whose} is faster`],
    ["●", TONE_COLOURS[""], "within the noise"],
    ["●", TONE_COLOURS.bad, `${whose} is slower`],
    ...entries,
    ["┃", COLOURS.ink, "geometric mean"],
  );
  return [key, chart(traces, layout, ops.length * ROW_HEIGHT + 80)];
}

/** A trace of horizontal bars, one for each row of a `rowAxis`. Each has a `value` and a hover `text`. */
const rowBars = (bars, colour, width) => ({
  type: "bar",
  orientation: "h",
  x: bars.map((bar) => bar.value),
  y: bars.map((_, row) => row),
  hovertext: bars.map((bar) => bar.text),
  hoverinfo: "text",
  width,
  marker: { color: colour },
});
