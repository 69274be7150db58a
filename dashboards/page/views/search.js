"use strict";
// One problem's search: its finalists, its progress, the knobs that mattered and the failures.

const CAUSES = new Map([
  ["wrong", "wrong result"],
  ["compile_error", "did not compile"],
  ["launch_error", "did not launch"],
  ["crash", "crashed"],
  ["timeout", "timed out"],
]);
const VARIANT_LOOKS = [
  { colour: COLOURS.blue, symbol: "circle", sign: "●" },
  { colour: COLOURS.orange, symbol: "square", sign: "■" },
  { colour: COLOURS.green, symbol: "triangle-up", sign: "▲" },
  { colour: COLOURS.purple, symbol: "diamond", sign: "◆" },
];

const causeOf = (trial) => CAUSES.get(trial.status) ?? "passed";

function searchView(scope) {
  if (!scope.searches.length) return nothingTimed(scope);
  const interest = (search) => (search.trials > 0) * 2e6 + (search.state !== "superseded") * 1e6 + (search.gain ?? 0);
  const searches = [...scope.searches].sort((a, b) => interest(b) - interest(a));
  const search = searches.includes(scope.search) ? scope.search : searches[0];
  const details = block("stack");
  trialsOf(search).then((trials) => fill(details, searchDetails(search, trials)));
  const columns = [
    ...SUBJECT_COLUMNS,
    textColumn("Variant", (row) => row.finalists[0]?.config.variant),
    numberColumn("Winner, µs", (row) => row.us),
    numberColumn("Over heuristic", (row) => row.gain, times),
    numberColumn("Trials", (row) => row.trials, whole),
    numberColumn("Failed", (row) => row.failures, whole),
    textColumn("State", (row) => row.state, { tone: (row) => row.state === "failed" && "bad" }),
    textColumn("When, UTC", (row) => row.run.created),
  ];
  const outcome = search.finalists.length
    ? `won in ${micros(search.us)}${search.gain ? `, at ${times(search.gain)} the heuristic's speed` : ""}`
    : "no config passed";
  const { run } = search;
  return [
    element(
      "details",
      { className: "card" },
      element("summary", {}, `Choose a problem (${whole(searches.length)})`),
      table(columns, searches, { size: 10, opener }),
    ),
    answer(`${titleOf(search.subject)}: ${outcome}.`),
    search.finalists.length > 0 &&
      block(
        "chips",
        wordList(search.finalists[0].config).map((word) => element("code", {}, word)),
      ),
    note(
      `${run.source === "user" ? "Your" : "Shipped"} run ${run.id.slice(0, 8)}, ${run.created} UTC, Triton ${run.triton}; ${search.state}.`,
    ),
    details,
  ];
}

function searchDetails(search, trials) {
  const passed = trials.filter((trial) => trial.us);
  const failed = trials.filter((trial) => trial.status !== "ok");
  return [
    passed.length > 0 && block("columns", progressChart(search, trials, passed), knobChart(search, passed)),
    search.finalists.length > 0 && finalistTable(search),
    failed.length > 0 && failureTable(failed),
    trials.length
      ? trialTable(trials, passed)
      : card("Trials", "This race's trials were not kept. Tuning the problem with --force records new ones."),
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
    { ...dots(trials, point, { size: 8 }), cliponaxis: false },
  ];
  const failures = trials.length - passed.length;
  return card(
    "The search's progress",
    `${counted(trials.length, "trial")}, of which ${failures || "none"} failed. The fastest was number ${leastBy(passed, (trial) => trial.us).number + 1}.`,
    legend(
      ...variants.map((variant) => [lookOf(variant).sign, lookOf(variant).colour, variant ?? "trial"]),
      failures > 0 && ["×", COLOURS.vermilion, "failed"],
      ["—", COLOURS.ink, "best so far"],
      search.heuristic && ["┄", COLOURS.muted, "heuristic"],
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
  return card(
    "Which knobs mattered",
    "How much slower the best trial with another value was, whatever its other knobs.",
    barChart(
      bars.sort((a, b) => b.value - a.value),
      axis("Added time", { ticksuffix: "%" }),
      COLOURS.blue,
    ),
  );
}

function finalistTable({ finalists, us }) {
  const columns = [
    numberColumn("Place", (row) => finalists.indexOf(row) + 1, whole),
    numberColumn("Time, µs", (row) => row.us),
    numberColumn(
      "Spread, ± µs",
      (row) => row.spread,
      (spread) => spread.toFixed(2),
    ),
    numberColumn("Behind", (row) => (row === finalists[0] || !us ? null : row.us / us - 1), signedPercent),
    configColumn("Config", (row) => row.config),
  ];
  return card(
    "The final race",
    "The leaders were timed again, interleaved. A config that was already in use keeps a tie.",
    table(columns, finalists, { filters: false }),
  );
}

function failureTable(failed) {
  const causes = [...groupBy(failed, causeOf).values()].sort((a, b) => b.length - a.length);
  const columns = [
    textColumn("Cause", (row) => causeOf(row[0]), { tone: () => "bad" }),
    numberColumn("Trials", (row) => row.length, whole),
    wideColumn("First reason", (row) => row[0].reason),
  ];
  return card("Failures by cause", null, table(columns, causes, { filters: false }));
}

function trialTable(trials, passed) {
  const best = leastBy(passed, (trial) => trial.us)?.us;
  const columns = [
    numberColumn("Trial", (row) => row.number + 1, whole),
    textColumn("Outcome", causeOf, { tone: (row) => row.status !== "ok" && "bad" }),
    numberColumn("Time, µs", (row) => row.us),
    numberColumn("Behind", (row) => (row.us ? row.us / best - 1 : null), signedPercent),
    configColumn("Config", (row) => row.config),
    passed.length < trials.length && wideColumn("Reason", (row) => row.reason),
  ];
  const fastestFirst = [...trials].sort((a, b) => (a.us ?? Number.MAX_VALUE) - (b.us ?? Number.MAX_VALUE));
  return card("Trials, fastest first", null, table(columns.filter(Boolean), fastestFirst, { size: 8 }));
}
