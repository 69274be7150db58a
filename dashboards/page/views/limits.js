"use strict";
// How near the timings come to the measured limits of memory and arithmetic.

const UNIT_LOOKS = new Map([
  ["bf16", LOOKS.square],
  ["fp8", LOOKS.circle],
  ["int8", LOOKS.triangle],
]);
const unitLook = (unit) => UNIT_LOOKS.get(unit) ?? { ...LOOKS.diamond, colour: COLOURS.grey };
const LAUNCHES_IN_A_LONG_CALL = 5;

const teraflops = (timing) => timing.flops / timing.us / 1e6;
const terabytes = (timing) => timing.bytes / timing.us / 1e6;

function limitsView(scope) {
  if (!scope.timings.length) return nothingTimed(scope);
  const { ceilings } = scope.device;
  const timings = upToDate(scope.timings);
  const limited = timings.filter((timing) => timing.share && timing.bytes);
  const products = limited.filter((timing) => timing.flops);
  return [
    limited.length
      ? limitSummary(limited, ceilings)
      : answer("This device's limits have not been measured. On a GPU, tilefit bench does that."),
    limited.length > 0 &&
      block("columns", products.length > 0 && roofline(products, ceilings), bandwidthChart(limited, ceilings)),
    batchCharts(scope.timings),
    card(
      "Every problem, by its time above the limit",
      "The limit is the longer of the times that its bytes and its arithmetic take at the measured peaks.",
      table(
        [
          ...SUBJECT_COLUMNS,
          numberColumn("tilefit, µs", (row) => row.us),
          numberColumn("Limit, µs", (row) => row.limit),
          numberColumn("Share of limit", (row) => row.share, percent),
          textColumn("Bound by", (row) => (row.limit ? boundOf(row, ceilings) : null)),
          numberColumn("TB/s", terabytes),
          numberColumn("TFLOP/s", (row) => teraflops(row) || null),
        ],
        sortedBy(timings, (row) => row.limit - row.us),
        { name: "limits", opener },
      ),
    ),
  ];
}

function boundOf(timing, ceilings) {
  if (timing.limit < LAUNCHES_IN_A_LONG_CALL * ceilings.launch) return "latency";
  return timing.flops / ceilings[timing.unit] > timing.bytes / ceilings.memory ? "arithmetic" : "memory";
}

function limitSummary(timings, ceilings) {
  const bound = groupBy(timings, (timing) => boundOf(timing, ceilings));
  const shareOf = (group) => percent(median(group.map((timing) => timing.share)));
  const long = timings.filter((timing) => boundOf(timing, ceilings) !== "latency");
  const shareTile = (kind, meaning) =>
    bound.has(kind) &&
    tile(
      shareOf(bound.get(kind)),
      meaning,
      `median of ${counted(bound.get(kind).length, "problem")} bound by it`,
      "good",
    );
  const short = bound.get("latency");
  return [
    answer(
      long.length
        ? `The median problem that is large enough to fill the device runs at ${shareOf(long)} of its limit.`
        : "These problems are too small to fill the device, so latency sets their time.",
    ),
    block(
      "tiles",
      shareTile("memory", "of the memory limit"),
      shareTile("arithmetic", "of the arithmetic limit"),
      short &&
        tile(
          micros(median(short.map((timing) => timing.us))),
          "where latency rules",
          `median of ${whole(short.length)} with a limit under ${micros(LAUNCHES_IN_A_LONG_CALL * ceilings.launch)}`,
        ),
      tile(
        `${figure(ceilings.memory / 1e12)} TB/s`,
        "measured memory bandwidth",
        ceilings.launch && `the shortest kernel takes ${micros(ceilings.launch)}`,
      ),
    ),
  ];
}

/** `xOf`, `yOf` and `lookOf` each take a timing. */
function limitDots(timings, xOf, yOf, lookOf) {
  const points = timings.map((timing) => ({
    x: xOf(timing),
    y: yOf(timing),
    subject: timing.subject,
    text: hover(titleOf(timing.subject), `${micros(timing.us)}, ${percent(timing.share)} of the limit`),
    ...lookOf(timing),
  }));
  return dots(points, { size: 6, opacity: 0.6 });
}

function roofline(timings, ceilings) {
  const intensity = (timing) => timing.flops / timing.bytes;
  const units = [...new Set(timings.map((timing) => timing.unit))].sort();
  const peaks = [...new Set(units.map((unit) => ceilings[unit]).filter(Boolean))];
  const xs = [...timings.map(intensity), ...peaks.map((peak) => (3 * peak) / ceilings.memory)];
  const [left, right] = [extent(xs)[0] / 10, extent(xs)[1] * 10];
  const roofs = (peaks.length ? peaks : [right * ceilings.memory]).map((peak) =>
    curve(
      [left, peak / ceilings.memory, right],
      [left * ceilings.memory, peak, peak].map((rate) => rate / 1e12),
      { color: COLOURS.ink },
    ),
  );
  const points = limitDots(timings, intensity, teraflops, (timing) => unitLook(timing.unit));
  const layout = {
    xaxis: logAxis("Arithmetic intensity, FLOP/byte", xs),
    yaxis: logAxis("TFLOP/s", [...timings.map(teraflops), ...peaks.map((peak) => peak / 1e12)]),
  };
  const entries = units.map((unit) => [
    unitLook(unit).sign,
    unitLook(unit).colour,
    ceilings[unit] ? `${unit}, peak ${figure(ceilings[unit] / 1e12)} TFLOP/s` : unit,
  ]);
  return card("Roofline", null, legend(...entries, ["—", COLOURS.ink, "limit"]), chart([...roofs, points], layout));
}

function bandwidthChart(all, ceilings) {
  const timings = all.filter((timing) => boundOf(timing, ceilings) !== "arithmetic");
  if (!timings.length) return null;
  const megabytes = (timing) => timing.bytes / 1e6;
  const xaxis = logAxis("Data moved, MB", timings.map(megabytes));
  const [low, high] = xaxis.range;
  const sizes = Array.from({ length: 61 }, (_, step) => 10 ** (low + ((high - low) * step) / 60));
  const peak = ceilings.memory / 1e12;
  const limit = (rateAt, dash) => curve(sizes, sizes.map(rateAt), { color: COLOURS.ink, dash });
  const traces = [
    limit(() => peak, "solid"),
    ceilings.launch && limit((size) => size / (size / peak + ceilings.launch), "dot"),
    limitDots(timings, megabytes, terabytes, (timing) => (timing.flops ? LOOKS.circle : LOOKS.diamond)),
  ];
  return card(
    "Bandwidth, where arithmetic is not the limit",
    null,
    legend(
      ["●", COLOURS.blue, "products"],
      ["◆", COLOURS.purple, "others"],
      ["—", COLOURS.ink, "limit"],
      ceilings.launch && ["┄", COLOURS.ink, "limit, plus the shortest kernel's time"],
    ),
    chart(traces.filter(Boolean), { xaxis, yaxis: axis("TB/s", { rangemode: "tozero" }) }),
  );
}

function batchCharts(timings) {
  const batched = timings.filter((timing) => timing.subject.batch?.[1] > 0);
  const shapes = [...groupBy(batched, ({ subject }) => `${subject.op} ${subject.shape}`).values()];
  if (!shapes.length) return null;
  const richness = (shape) => sum(shape.map((timing) => 1 + 2 * timing.peers.length));
  const fullestFirst = sortedBy(shapes, (shape) => -richness(shape));
  const byOp = groupBy(fullestFirst, (shape) => shape[0].subject.op);
  // Each operator's fullest shape comes before any operator's second.
  const inTurns = sortedBy([...byOp.values()].flat(), (shape) => byOp.get(shape[0].subject.op).indexOf(shape));
  const grid = block("multiples");
  const described = (shape) => ({
    text: `${shape[0].subject.op} ${shape[0].subject.shape}`,
    facts: shape.flatMap(factsOf),
  });
  const named = (query) => inTurns.map((shape) => underNamesIn(query, shape));
  const { controls } = pager({
    name: "shapes",
    find: (query) => matching(named(query), query, described),
    size: 6,
    show: (shown) => fill(grid, shown.map(batchChart)),
  });
  const entries = [
    ["●", COLOURS.blue, "tilefit"],
    ["×", COLOURS.grey, "tilefit untuned"],
    ["■", COLOURS.orange, "the fastest alternative"],
    timings.some((timing) => timing.peers.some((peer) => peer.recorded)) && [
      "◇",
      COLOURS.vermilion,
      "an alternative, timed earlier",
    ],
    ["┄", COLOURS.ink, "limit"],
  ];
  return card("Time against batch size, for each weight shape", null, controls, legend(...entries), grid);
}

function batchChart(shape) {
  const batchOf = (timing) => timing.subject.batch[1];
  const timings = sortedBy(shape, batchOf);
  function series(contender, colour, symbol, mode = "lines+markers") {
    const points = timings.flatMap((timing) => {
      const { title, us } = contender(timing) ?? {};
      if (!us) return [];
      const text = hover(timing.subject.label, `${title}: ${micros(us)}`);
      return { x: batchOf(timing), y: us, colour, symbol, subject: timing.subject, text };
    });
    return { ...dots(points, { opacity: 1 }), mode, line: { color: colour, width: 1.5 } };
  }
  const ours = (title, key) => (timing) => (timing.isOutdated ? null : { title, us: timing[key] });
  const measured = [
    series(ours("tilefit untuned", "heuristic"), COLOURS.grey, "x"),
    series((timing) => timing.peers.find((peer) => !peer.recorded), COLOURS.orange, "square", "markers"),
    series(ours("tilefit", "us"), COLOURS.blue, "circle"),
    series((timing) => timing.peers.find((peer) => peer.recorded), COLOURS.vermilion, "diamond-open", "markers"),
  ];
  const limits = timings.map((timing) => timing.limit);
  const [fastest, slowest] = extent(measured.flatMap((trace) => trace.y));
  const lowest = Math.max(Math.min(fastest, ...limits.filter(Boolean)), fastest / 3);
  const batches = [...new Set(timings.map(batchOf))];
  const tickvals = batches.filter((_, position) => position % Math.ceil(batches.length / 7) === 0);
  const layout = {
    xaxis: {
      ...logAxis(`Batch size ${plain(timings[0].subject.batch[0])}`, batches),
      tickvals,
      ticktext: tickvals.map(String),
    },
    yaxis: logAxis("µs", [lowest, slowest]),
  };
  const limit = curve(timings.map(batchOf), limits, { color: COLOURS.ink, dash: "dot", width: 1 });
  return block(
    "",
    element("h3", {}, timings[0].subject.op),
    note(timings[0].subject.shape),
    chart([limit, ...measured], layout, 220),
  );
}
