"use strict";
// One problem's search: its progress, the knobs that mattered, its trials and their failures.

const CAUSES = new Map([
  ["wrong", "wrong result"],
  ["compile_error", "did not compile"],
  ["launch_error", "did not launch"],
  ["crash", "crashed"],
  ["timeout", "timed out"],
]);
const VARIANT_LOOKS = Object.values(LOOKS);

const causeOf = (trial) => CAUSES.get(trial.status) ?? "passed";

function searchDetails(search, trials) {
  const passed = trials.filter((trial) => trial.us);
  const failed = trials.filter((trial) => trial.status !== "ok");
  return [
    passed.length > 0 && block("columns", progressChart(search, trials, passed), knobChart(search, passed)),
    failed.length > 0 && failureTable(failed),
    trialTable(search, trials, passed),
  ];
}

function progressChart(search, trials, passed) {
  const variants = [...new Set([search.finalists[0], ...passed].filter(Boolean).map((each) => each.config.variant))];
  const lookOf = (variant) => VARIANT_LOOKS[variants.indexOf(variant) % VARIANT_LOOKS.length];
  const yaxis = logAxis("µs", [search.heuristic, ...passed.map((trial) => trial.us)].filter(Boolean));
  const point = (trial) => ({
    x: trial.number + 1,
    y: trial.us || 10 ** yaxis.range[1],
    text: hover(trial.us ? micros(trial.us) : causeOf(trial), wordList(trial.config)),
    ...(trial.us ? lookOf(trial.config.variant) : { colour: COLOURS.vermilion, symbol: "x" }),
  });
  let best = Infinity;
  const bests = passed.map((trial) => (best = Math.min(best, trial.us)));
  const last = trials.at(-1).number + 1;
  const traces = [
    search.heuristic && curve([1, last], [search.heuristic, search.heuristic], { color: COLOURS.muted, dash: "dot" }),
    curve([...passed.map((trial) => trial.number + 1), last], [...bests, best], { color: COLOURS.ink, shape: "hv" }),
    { ...dots(trials.map(point), { size: 8 }), cliponaxis: false },
  ];
  const failures = trials.length - passed.length;
  return card(
    "The search's progress",
    `${counted(trials.length, "trial")}, of which ${failures || "none"} failed. The fastest was number ${leastBy(passed, (trial) => trial.us).number + 1}.`,
    legend(
      ...variants.map((variant) => [lookOf(variant).sign, lookOf(variant).colour, variant ?? "trial"]),
      failures > 0 && ["×", COLOURS.vermilion, "failed"],
      ["—", COLOURS.ink, "best so far"],
      search.heuristic && ["┄", COLOURS.muted, "tilefit untuned"],
    ),
    chart(traces.filter(Boolean), { xaxis: axis("Trial", { dtick: trials.length < 8 ? 1 : undefined }), yaxis }, 280),
  );
}

/** Knobs mean different things in different variants, so each is judged within the winner's. */
function knobChart(search, passed) {
  const fastest = (trials) => leastBy(trials, (trial) => trial.us);
  const winner = (search.finalists[0] ?? fastest(passed)).config;
  const bars = Object.entries(winner).flatMap(([knob, value]) => {
    const trials = passed.filter((trial) => knob === "variant" || trial.config.variant === winner.variant);
    const [kept, changed] = [true, false].map((same) =>
      fastest(trials.filter((trial) => (trial.config[knob] === value) === same)),
    );
    if (!kept || !changed) return [];
    const cost = changed.us / kept.us - 1;
    const bests = [...groupBy(trials, (trial) => trial.config[knob])].sort(([a], [b]) => naturally(a, b));
    return {
      name: `${knob}=${value}`,
      value: Math.max(cost, 0) * 100,
      label: `${signedPercent(cost)} at ${changed.config[knob]}`,
      text: hover(bests.map(([each, own]) => `${knob}=${each}: ${micros(fastest(own).us)}, best of ${own.length}`)),
    };
  });
  if (!bars.length) return null;
  bars.sort((a, b) => b.value - a.value);
  const labels = { text: bars.map((bar) => plain(bar.label)), textposition: "outside", cliponaxis: false };
  const layout = {
    xaxis: axis("Added time", { ticksuffix: "%", rangemode: "tozero" }),
    yaxis: { ...rowAxis(bars.map((bar) => bar.name)), showgrid: false },
    margin: { l: 8, r: 110, t: 4, b: 8 },
  };
  return card(
    "Which knobs mattered",
    "How much slower the best trial with another value was, whatever its other knobs.",
    chart([{ ...rowBars(bars, COLOURS.blue, 0.6), ...labels }], layout, bars.length * 28 + 60),
  );
}

function failureTable(failed) {
  const causes = [...groupBy(failed, causeOf).values()].sort((a, b) => b.length - a.length);
  const columns = [
    textColumn("Cause", (row) => causeOf(row[0]), { tone: () => "bad" }),
    numberColumn("Trials", (row) => row.length, whole),
    wideColumn("First reason", (row) => row[0].reason),
  ];
  return card("Failures by cause", null, table(columns, causes));
}

function trialTable(search, trials, passed) {
  const best = leastBy(passed, (trial) => trial.us)?.us;
  const columns = [
    numberColumn("Trial", (row) => row.number + 1, whole),
    textColumn("Outcome", causeOf, { tone: (row) => row.status !== "ok" && "bad" }),
    numberColumn("Time, µs", (row) => row.us),
    numberColumn("Behind", (row) => (row.us ? row.us / best - 1 : null), signedPercent),
    configColumn(search.config),
    passed.length < trials.length && wideColumn("Reason", (row) => row.reason),
  ];
  const fastestFirst = byTime(trials);
  return card("Trials, fastest first", null, table(columns.filter(Boolean), fastestFirst, { name: "trials", size: 8 }));
}
