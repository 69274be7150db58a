"use strict";
// What changed between two runs, devices or Triton releases.

const NO_SIDE = { id: "", name: "Choose…" };
const VERDICTS = { good: "faster", bad: "slower", "": "same" };

function changesView(scope) {
  const sides = comparableSides(scope.comparable);
  if (sides.length < 2) {
    return [
      answer("There is nothing to compare yet."),
      note("Run tilefit bench twice, or merge another device's results with tilefit db merge."),
    ];
  }
  const named = (name) => sides.find((side) => side.id === remembered(name).value);
  const first = firstPair(sides, scope.device);
  const pair = { A: named("A") ?? first?.A ?? NO_SIDE, B: named("B") ?? first?.B ?? NO_SIDE };
  const outcome = block("stack");
  const show = () => fill(outcome, changeDetails(pair.A, pair.B, scope.op));
  const chooser = (label, name) =>
    picker(label, first ? sides : [NO_SIDE, ...sides], pair[name], (side) => {
      pair[name] = side;
      amendAddress({ A: pair.A.id, B: pair.B.id, "changes.page": "" });
      show();
    });
  show();
  return [block("controls", chooser("From A", "A"), chooser("to B", "B")), outcome];
}

/** Each device under each Triton release, then single runs, the newest first. */
function comparableSides(timings) {
  const side = (id, name, own, isRun) => ({
    id,
    name: `${own[0].device.name}, ${name}`,
    isRun,
    device: own[0].device,
    timings: groupBy(own.toReversed(), problemKey), // The newest first.
  });
  const settings = [...groupBy(timings, ({ device, run }) => `${device.id} ${run.triton}`)].reverse();
  const runs = [...groupBy(timings, (timing) => timing.run)].reverse();
  return [
    ...(settings.length > 1
      ? settings.map(([id, own]) => side(id, `Triton ${own[0].run.triton}, latest results`, own, false))
      : []),
    ...runs.map(([run, own]) => side(run.id, `${run.kind} ${run.id.slice(0, 8)}, ${run.created}`, own, true)),
  ];
}

/** A problem's newest timings by one method on both sides: two benchmarks or two races, or failing that one of each. */
function counterparts(befores = [], afters) {
  const pairs = afters.flatMap((after) =>
    befores.map((before) => ({ before, after, isLike: before.run.kind === after.run.kind })),
  );
  const comparable = pairs.filter(({ before, after }) => before.run.timing === after.run.timing);
  return comparable.find((pair) => pair.isLike) ?? comparable[0];
}

/** The device's newest side against its own past, or else against another device, where like meets like. */
function firstPair(sides, device) {
  const meets = (A, B) =>
    A !== B &&
    A.isRun === B.isRun &&
    [...B.timings].some(([key, afters]) => counterparts(A.timings.get(key), afters)?.isLike);
  const own = sides.filter((side) => side.device === device);
  for (const B of own) {
    const A = own.find((side) => meets(side, B));
    if (A) return { A, B };
  }
  for (const A of own) {
    const B = sides.find((side) => meets(A, side));
    if (B) return { A, B };
  }
  return null;
}

function changeDetails(A, B, op) {
  if (A === NO_SIDE || B === NO_SIDE) {
    return [
      answer("No two runs have timed a problem in the same way."),
      note("Run tilefit bench twice, or choose A and B."),
    ];
  }
  const [ofA, ofB] = [A, B].map((side) => groupBy(ofOperator(op, [...side.timings.values()].flat()), problemKey));
  const shared = [...ofB].filter(([key]) => ofA.has(key));
  const pairs = shared.map(([key, afters]) => counterparts(ofA.get(key), afters)).filter(Boolean);
  // A winner's time is the least of several, so a benchmark of the same config tends to look slower.
  const isLike = pairs.some((pair) => pair.isLike);
  const changes = pairs
    .filter((pair) => pair.isLike === isLike)
    .map(({ before, after }) => ({
      ...after,
      before,
      after,
      ratio: before.us / after.us,
      tone: toneAgainst(after, before.us, before.noise + after.noise),
      text: hover(titleOf(after.subject), `${micros(before.us)} → ${micros(after.us)}`),
    }))
    .sort((a, b) => a.ratio - b.ratio);
  if (!shared.length) return answer(`A and B have no problem${op ? ` of ${op}` : ""} in common.`);
  if (!changes.length) return answer("A and B were timed by different methods, so their times cannot be compared.");
  const [nameOfA, nameOfB] = A.device === B.device ? ["A", "B"] : [A.device.name, B.device.name];
  const count = (tone) => changes.filter((change) => change.tone === tone).length;
  const isReconfigured = ({ before, after }) => !sameConfig(before.config, after.config);
  const uncompared = [
    [ofA.size - shared.length, "only in A"],
    [ofB.size - shared.length, "only in B"],
    [shared.length - changes.length, "timed differently"],
  ].flatMap(([number, reason]) => (number ? `${whole(number)} ${reason}` : []));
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
      `${nameOfB} runs ${times(geometricMean(changes.map((change) => change.ratio)))} as fast as ${nameOfA}, ` +
        `over ${counted(changes.length, "shared problem")}.`,
    ),
    !isLike &&
      notice(
        "One side is a tuning run and the other a benchmark. A race keeps the least of several times, so it tends to look faster.",
      ),
    block(
      "tiles",
      tile(whole(count("good")), "faster", "beyond the noise", count("good") ? "good" : ""),
      tile(whole(count("bad")), "slower", "beyond the noise", count("bad") ? "bad" : ""),
      tile(whole(count("")), "the same", "within the noise"),
      tile(whole(changes.filter(isReconfigured).length), "with another config", "in B than in A"),
    ),
    uncompared.length > 0 && note(`Not compared: ${uncompared.join(", ")}.`),
    card("Change by operator", null, ratioChart([{ title: "B's speed over A's", points: changes }], "B")),
    card("Every shared problem, slow-downs first", null, table(columns, changes, { name: "changes", opener })),
  ];
}

function changedKnobs({ before, after }) {
  const knobs = before.config.variant === after.config.variant ? Object.keys(after.config) : ["variant"];
  const changed = knobs.filter((knob) => before.config[knob] !== after.config[knob]);
  return changed.map((knob) => `${knob} ${before.config[knob] ?? "unset"}→${after.config[knob]}`).join(", ") || null;
}
