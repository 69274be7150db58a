"use strict";
// What changed between two runs, devices or Triton releases.

const VERDICTS = { good: "faster", bad: "slower", "": "same" };

function changesView(scope) {
  const sides = comparableSides(scope.comparable);
  if (sides.length < 2) {
    return [
      answer("There is nothing to compare yet."),
      note("Run tilefit bench twice, or merge another device's results with tilefit db merge."),
    ];
  }
  const pair = firstPair(sides, scope.device);
  const outcome = block("stack");
  const show = () => fill(outcome, changeDetails(pair.A, pair.B));
  const chooser = (name) => {
    const select = offer(
      element("select"),
      sides,
      (side) => side.name,
      pair[name],
      (side) => {
        pair[name] = side;
        show();
      },
    );
    return element("label", {}, name === "A" ? "From A" : "to B", select);
  };
  show();
  return [block("controls", chooser("A"), chooser("B")), outcome];
}

/** Each device under each Triton release, then single runs, the newest first. */
function comparableSides(timings) {
  const side = (name, own, isRun) => ({ name, isRun, device: own[0].device, timings: latest(own) });
  const settings = [...groupBy(timings, ({ device, run }) => `${device.name}, Triton ${run.triton}`)].reverse();
  const runs = [...groupBy(timings, (timing) => timing.run)].reverse();
  return [
    ...(settings.length > 1 ? settings.map(([name, own]) => side(`${name}, latest results`, own, false)) : []),
    ...runs.map(([run, own]) =>
      side(`${own[0].device.name}, ${run.kind} ${run.id.slice(0, 8)}, ${run.created}`, own, true),
    ),
  ];
}

/** The device's newest side that shares a problem with another, against its own past if it has one. */
function firstPair(sides, device) {
  const overlap = (A, B) => A !== B && A.isRun === B.isRun && [...A.timings.keys()].some((key) => B.timings.has(key));
  const own = sides.filter((side) => side.device === device);
  for (const B of own) {
    const A = [...own, ...sides].find((side) => overlap(side, B));
    if (A) return { A, B };
  }
  return { A: sides[1], B: sides[0] };
}

function changeDetails(A, B) {
  const shared = [...B.timings].filter(([key]) => A.timings.has(key));
  const changes = shared
    .filter(([key, after]) => A.timings.get(key).run.timing === after.run.timing)
    .map(([key, after]) => {
      const before = A.timings.get(key);
      return {
        before,
        after,
        subject: after.subject,
        ratio: before.us / after.us,
        tone: toneAgainst(after, before.us, before.noise + after.noise),
      };
    })
    .sort((a, b) => a.ratio - b.ratio);
  if (!shared.length) return answer("A and B have no problem in common.");
  if (!changes.length) return answer("A and B were timed by different methods, so their times cannot be compared.");
  const count = (tone) => changes.filter((change) => change.tone === tone).length;
  const isReconfigured = ({ before, after }) => words(before.config) !== words(after.config);
  const points = changes.map(({ before, after, subject, ratio, tone }) => ({
    op: subject.op,
    ratio,
    colour: TONE_COLOURS[tone],
    search: after.search,
    text: hover(titleOf(subject), `${micros(before.us)} → ${micros(after.us)}`),
  }));
  const columns = [
    ...SUBJECT_COLUMNS,
    numberColumn("A, µs", (row) => row.before.us),
    numberColumn("B, µs", (row) => row.after.us),
    numberColumn(
      "Change in time",
      (row) => 1 / row.ratio - 1,
      signedPercent,
      (row) => row.tone,
    ),
    textColumn("Verdict", (row) => VERDICTS[row.tone], { tone: (row) => row.tone }),
    textColumn("Knobs that changed", changedKnobs, { className: "wide config" }),
  ];
  return [
    answer(
      `B runs at ${times(geometricMean(changes.map((change) => change.ratio)))} A's speed, over ${counted(changes.length, "shared problem")}.`,
    ),
    block(
      "tiles",
      tile(whole(count("good")), "faster", "beyond the noise", count("good") ? "good" : ""),
      tile(whole(count("bad")), "slower", "beyond the noise", count("bad") ? "bad" : ""),
      tile(whole(count("")), "the same", "within the noise"),
      tile(
        whole(changes.filter(isReconfigured).length),
        "with another config",
        `${whole(A.timings.size - shared.length)} only in A, ${whole(B.timings.size - shared.length)} only in B` +
          (shared.length > changes.length ? `, ${whole(shared.length - changes.length)} timed differently` : ""),
      ),
    ),
    card(
      "Change by operator",
      null,
      legend(
        ["●", COLOURS.blue, "B is faster"],
        ["●", COLOURS.grey, "within the noise"],
        ["●", COLOURS.vermilion, "B is slower"],
        ["┃", COLOURS.ink, "geometric mean"],
      ),
      ratioChart([{ title: "B's speed over A's", points }]),
    ),
    card(
      "Every shared problem, slow-downs first",
      null,
      table(columns, changes, { opener: (row) => opener(row.after.search) }),
    ),
  ];
}

function changedKnobs({ before, after }) {
  const knobs = before.config.variant === after.config.variant ? Object.keys(after.config) : ["variant"];
  const changed = knobs.filter((knob) => before.config[knob] !== after.config[knob]);
  return changed.map((knob) => `${knob} ${before.config[knob] ?? "unset"}→${after.config[knob]}`).join(", ") || null;
}
