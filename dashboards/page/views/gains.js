"use strict";
// What tuning bought, and where another kernel is ahead.

// An alternative's spread and noise are taken to be like ours. Timed in the same run, it has had no time to drift.
const sameRunMargin = (timing) => Math.max(2 * timing.spread, 0.01 * timing.us);
const gainTone = (timing) => toneAgainst(timing, timing.heuristic, sameRunMargin(timing));
const leadTone = (timing) =>
  toneAgainst(timing, timing.peer.us, timing.peer.recorded ? 2 * timing.noise : sameRunMargin(timing));

/** The options that named the report's model or workload, less those that a command does not take. */
const selectorsBut = (...omitted) =>
  Object.entries(DATA.selectors)
    .filter(([flag]) => !omitted.includes(flag))
    .flat()
    .join(" ");

const ALTERNATIVE_COLUMNS = [
  wideColumn("Fastest alternative", (row) => row.peer?.title, { key: "alternative" }),
  numberColumn("Its time, µs", (row) => row.peer?.us),
  numberColumn("Over it", (row) => row.lead, times, leadTone),
];

const TUNING_IN_PLACE = "To tune a kernel under triton.autotune, run its program under tilefit run --tune.";

function nothingTimed({ op }) {
  const named = op ? shellWord(op) : !selectorsBut() && "--suite";
  return [
    answer(`Nothing${selectorsBut() && " of this selection"} has been timed on this device${op ? ` for ${op}` : ""}.`),
    DATA.subjects.some((subject) => subject.op === op && subject.isAutotuned)
      ? note(TUNING_IN_PLACE)
      : card(
          "Tune, time against other kernels, and report again",
          null,
          command("tilefit tune", named, selectorsBut()),
          command("tilefit bench", named, selectorsBut("--engine")),
        ),
  ];
}

function gainsView(scope) {
  if (!scope.timings.length) return nothingTimed(scope);
  const gained = upToDate(scope.timings).filter((timing) => timing.gain);
  const rivalled = scope.timings.filter((timing) => timing.peer);
  const behind = rivalled.filter((timing) => leadTone(timing) === "bad");
  const means = [
    ...leadsByMaker(rivalled),
    { rival: "tilefit untuned", ratios: gained.map(({ gain }) => gain) },
  ].filter(({ ratios }) => ratios.length);
  const worst = leastBy(behind, (timing) => timing.lead);
  const worstFirst = [...scope.timings].sort((a, b) => (a.lead ?? 1e9) - (b.lead ?? 1e9) || b.gain - a.gain);
  return [
    gainSummary(scope.timings, means),
    block(
      "tiles",
      means.map(meanTile),
      worst &&
        tile(
          `${whole(behind.length)} of ${whole(rivalled.length)}`,
          "behind an alternative",
          `worst ${times(worst.lead)}, ${worst.subject.op}`,
          "bad",
        ),
    ),
    means.length > 0 && gainChart(gained, rivalled),
    card(
      "Every problem, losses first",
      "Times are µs a call. Click a row to see why its config won." +
        (scope.timings.some((timing) => timing.isOutdated)
          ? " † marks a benchmark from before the problem's latest tuning, whose time is in another row."
          : ""),
      table(
        [
          ...SUBJECT_COLUMNS,
          textColumn("Variant", (row) => row.config.variant),
          { ...numberColumn("tilefit, µs", (row) => row.us), node: (row) => [row.isOutdated && "† ", figure(row.us)] },
          numberColumn("Untuned, µs", (row) => row.heuristic),
          numberColumn("Over untuned", (row) => row.gain, times, gainTone),
          ...(rivalled.length ? ALTERNATIVE_COLUMNS : []),
        ],
        worstFirst,
        { name: "gains", opener },
      ),
    ),
  ];
}

function gainSummary(timings, means) {
  const rivals = means.map(({ rival }) => rival);
  const standIns = timings.filter((timing) => timing.standsIn);
  function headline() {
    // The means lack these, which would flatter them.
    if (standIns.length) {
      const ratio = geometricMean(standIns.map((timing) => decidingRace(timing).us / timing.us));
      return `Calls run ${times(ratio)} as fast without their winners, over ${counted(standIns.length, "problem")} left out of the means below.`;
    }
    if (!means.length) return "Nothing has been timed against these configs.";
    const [{ rival, ratios }] = means;
    // A model's few problems with an alternative may be its cheapest, and their mean is not the model's.
    const total = upToDate(timings).length;
    const among =
      selectorsBut() && ratios.length < total
        ? `only ${whole(ratios.length)} of the ${whole(total)} problems timed here`
        : counted(ratios.length, "problem");
    return `A call runs ${times(geometricMean(ratios))} as fast as with ${rival}, over ${among}.`;
  }
  const remarks = [
    "A problem is an operator at one set of sizes. Untuned, tilefit runs a default config. Means are geometric.",
    rivals.includes("PyTorch") && "PyTorch can take several unfused calls, so an engine's kernel is the harder test.",
    rivals[0] === "PyTorch" && "None has been timed on this device.",
    !timings.some((timing) => timing.peer) && "To time other kernels too, run tilefit bench.",
  ];
  return [answer(headline()), note(remarks.filter(Boolean).join(" "))];
}

/** Our speed over each maker's fastest kernel. An engine's come first, since they are what tilefit would replace. */
function leadsByMaker(rivalled) {
  // Operators that no engine calls would inflate a mean, so they have one only when they are shown alone.
  const called = rivalled.filter((timing) => !timing.subject.uncalled);
  const leads = (called.length ? called : rivalled).flatMap((timing) =>
    [...groupBy(timing.peers, (peer) => (peer.recorded ? `${peer.maker}, timed earlier` : peer.maker))].map(
      ([rival, [fastest]]) => ({ rival, ratio: fastest.us / timing.us, recorded: fastest.recorded }),
    ),
  );
  const rank = ({ rival, recorded }) => 2 * recorded + (rival === "PyTorch");
  leads.sort((a, b) => rank(a) - rank(b));
  return [...groupBy(leads, ({ rival }) => rival)].map(([rival, own]) => ({
    rival,
    ratios: own.map(({ ratio }) => ratio),
  }));
}

function meanTile({ rival, ratios }) {
  const mean = geometricMean(ratios);
  const range = extent(ratios).map(times).join(" to ");
  const detail = ratios.length > 1 ? `${whole(ratios.length)} problems, ${range}` : "on one problem";
  return tile(times(mean), `over ${rival}`, detail, mean < 0.995 ? "bad" : "good");
}

function gainChart(gained, rivalled) {
  const point = (timing, ratio, tone, rival, us) => ({
    ratio,
    tone,
    subject: timing.subject,
    text: hover(titleOf(timing.subject), `${times(ratio)}: tilefit ${micros(timing.us)}, ${rival} ${micros(us)}`),
  });
  const panels = [
    {
      title: "Over tilefit untuned",
      points: gained.map((timing) => point(timing, timing.gain, gainTone(timing), "untuned", timing.heuristic)),
    },
    {
      title: "Over the fastest alternative",
      points: rivalled.map((timing) => ({
        ...point(timing, timing.lead, leadTone(timing), timing.peer.title, timing.peer.us),
        symbol: timing.peer.recorded ? "diamond" : "circle",
      })),
    },
  ];
  const isAnyRecorded = rivalled.some((timing) => timing.peer.recorded);
  const recorded = isAnyRecorded && ["◆", COLOURS.ink, "the alternative was timed earlier, on the same kind of card"];
  const drawn = panels.filter((panel) => panel.points.length);
  return card("Speed-up by operator", null, ratioChart(drawn, "tilefit", recorded));
}
