"use strict";
// What tuning bought, and where a peer is ahead.

// A rival's spread and noise are taken to be like ours. Timed in the same run, it has had no time to drift.
const sameRunMargin = (timing) => Math.max(2 * timing.spread, 0.01 * timing.us);
const gainTone = (timing) => toneAgainst(timing, timing.heuristic, sameRunMargin(timing));
const leadTone = (timing) =>
  toneAgainst(timing, timing.peer.us, timing.peer.recorded ? 2 * timing.noise : sameRunMargin(timing));

function nothingTimed({ op }) {
  const selector = op ? shellWord(op) : DATA.selectors || "--model path/to/config.json";
  return [
    answer(`Nothing has been timed on this device${op ? ` for ${op}` : ""}.`),
    card(
      "Tune, time against the peers, and report again",
      null,
      command(`tilefit tune ${selector}`),
      command(`tilefit bench ${selector}`),
    ),
  ];
}

function gainsView(scope) {
  if (!scope.timings.length) return nothingTimed(scope);
  const gained = scope.timings.filter((timing) => timing.gain);
  const rivalled = scope.timings.filter((timing) => timing.peer);
  const behind = rivalled.filter((timing) => leadTone(timing) === "bad");
  const sentences = [
    gained.length &&
      `Tuned configs run at ${times(geometricMean(gained.map((timing) => timing.gain)))} the heuristic's speed.`,
    rivalled.length
      ? `A peer is ahead on ${behind.length || "none"} of ${counted(rivalled.length, "benchmarked problem")}.`
      : "No peer has been timed: run tilefit bench.",
  ];
  const worstFirst = [...scope.timings].sort((a, b) => (a.lead ?? 1e9) - (b.lead ?? 1e9) || b.gain - a.gain);
  return [
    answer(sentences.filter(Boolean).join(" ")),
    gainTiles(gained, rivalled, behind),
    gained.length + rivalled.length > 0 && gainChart(gained, rivalled),
    card(
      "Every problem, losses first",
      "Times are µs a call. Click a row to see why its config won.",
      table(
        [
          ...SUBJECT_COLUMNS,
          textColumn("Variant", (row) => row.config.variant),
          numberColumn("Ours, µs", (row) => row.us),
          numberColumn("Heuristic, µs", (row) => row.heuristic),
          numberColumn("Over heuristic", (row) => row.gain, times, gainTone),
          textColumn("Best peer", (row) => row.peer?.title),
          numberColumn("Peer, µs", (row) => row.peer?.us),
          numberColumn("Over peer", (row) => row.lead, times, leadTone),
        ],
        worstFirst,
        { opener: (row) => opener(row.search) },
      ),
    ),
  ];
}

function gainTiles(gained, rivalled, behind) {
  function meanTile(ratios, meaning) {
    if (!ratios.length) return null;
    const mean = geometricMean(ratios);
    const range = extent(ratios).map(times).join(" to ");
    const detail = ratios.length > 1 ? `mean of ${whole(ratios.length)} problems, ${range}` : "on one problem";
    return tile(times(mean), meaning, detail, mean < 0.995 ? "bad" : "good");
  }
  // Operators that no engine calls would inflate the mean, so they have one only when they are shown alone.
  const called = rivalled.filter((timing) => !timing.subject.uncalled);
  const leads = (recorded) =>
    (called.length ? called : rivalled)
      .map((timing) => timing.peers.find((peer) => peer.recorded === recorded)?.us / timing.us)
      .filter(Boolean);
  const worst = leastBy(behind, (timing) => timing.lead);
  return block(
    "tiles",
    meanTile(
      gained.map((timing) => timing.gain),
      "over the heuristic",
    ),
    meanTile(leads(false), "over the best peer in the same run"),
    meanTile(leads(true), "over the best recorded peer"),
    worst && tile(whole(behind.length), "behind a peer", `worst ${times(worst.lead)}, ${worst.subject.op}`, "bad"),
  );
}

function gainChart(gained, rivalled) {
  const point = (timing, ratio, tone, rival, us) => ({
    op: timing.subject.op,
    ratio,
    colour: TONE_COLOURS[tone],
    search: timing.search,
    text: hover(titleOf(timing.subject), `${times(ratio)}: ours ${micros(timing.us)}, ${rival} ${micros(us)}`),
  });
  const panels = [
    {
      title: "Over the heuristic",
      points: gained.map((timing) => point(timing, timing.gain, gainTone(timing), "heuristic", timing.heuristic)),
    },
    {
      title: "Over the best peer",
      points: rivalled.map((timing) => ({
        ...point(timing, timing.lead, leadTone(timing), timing.peer.title, timing.peer.us),
        symbol: timing.peer.recorded ? "diamond" : "circle",
      })),
    },
  ];
  return card(
    "Speed-up by operator",
    null,
    legend(
      ["●", COLOURS.blue, "we are faster"],
      ["●", COLOURS.grey, "within the noise"],
      ["●", COLOURS.vermilion, "we are slower"],
      rivalled.some((timing) => timing.peer.recorded) && [
        "◆",
        COLOURS.ink,
        "peer recorded on another occasion, on the same kind of card",
      ],
      ["┃", COLOURS.ink, "geometric mean"],
    ),
    ratioChart(panels.filter((panel) => panel.points.length)),
  );
}
