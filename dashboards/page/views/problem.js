"use strict";
// One problem: the config that its launches get, its latest benchmark and its final race.

function problemView(scope) {
  const interest = (search) => (search.trials > 0) * 2e6 + (search.state !== "superseded") * 1e6 + (search.gain ?? 0);
  const searches = sortedBy(scope.searches, (search) => -interest(search));
  const { problem, run } = readAddress();
  const asked = DATA.subjects.find((subject) => titleOf(subject) === problem);
  const named = asked && ofOperator(scope.op, [{ subject: asked }])[0];
  const subject = (named ?? searches[0] ?? scope.timings[0])?.subject;
  if (!subject) return nothingTimed(scope);

  const place = { subject, device: scope.device };
  const history = SEARCHES.get(raceKey(place)) ?? [];
  const search = history.find((each) => each.run.id === run) ?? decidingRace(place) ?? history.at(-1);
  const isPast = search && search !== (decidingRace(place) ?? history.at(-1));
  const timings = isPast ? [] : timingsOf(place);
  const details = block("stack");
  if (search?.trials) trialsOf(search).then((trials) => fill(details, searchDetails(search, trials)));
  return [
    searches.length > 0 && problemPicker(searches),
    problemSummary(place, search, timings.at(-1)),
    search?.finalists.length > 0 && finalRace(search, incumbentOf(search, history)),
    timings.filter((timing) => timing.run.kind === "bench").map(contenders),
    details,
    search?.trials === 0 &&
      card("Trials", "This race's trials were not kept. Tuning the problem with --force records new ones."),
  ];
}

/** The times that the other views show for this very operator. Failing those, its race's. */
function timingsOf(place) {
  const alike = DATA.timings.filter((timing) => raceKey(timing) === raceKey(place));
  return standing(alike.filter((timing) => timing.run.kind !== "bench" || timing.subject === place.subject));
}

function problemPicker(searches) {
  const columns = [
    ...SUBJECT_COLUMNS,
    textColumn("Variant", (row) => row.config?.variant),
    numberColumn("Winner, µs", (row) => row.us),
    numberColumn("Over untuned", (row) => row.gain, times),
    numberColumn("Trials", (row) => row.trials, whole),
    numberColumn("Failed", (row) => row.failures, whole),
    textColumn("State", (row) => row.state, { tone: (row) => row.state === "failed" && "bad" }),
    textColumn("When, UTC", (row) => row.run.created),
  ];
  const isOpen = remembered("problems.open");
  const summary = element("summary", {}, `Choose a problem (${whole(searches.length)})`);
  summary.onclick = () => (isOpen.value = isOpen.value ? "" : "yes");
  return element(
    "details",
    { className: "card", open: Boolean(isOpen.value) },
    summary,
    table(columns, searches, { name: "problems", size: 10, opener }),
  );
}

const occasion = (run) =>
  `${run.source === "user" ? "your" : "shipped"} run ${run.id.slice(0, 8)}, ${run.created} UTC, Triton ${run.triton}`;

function problemSummary({ subject, device }, search, timing) {
  const speed = ({ us, gain }) => `${micros(us)}${gain ? `, ${times(gain)} as fast as tilefit untuned` : ""}`;
  function outcome() {
    if (timing) return `runs in ${speed(timing)}`;
    if (search?.launched) return "launches get a config that has not been timed";
    if (search)
      return search.finalists.length ? `won in ${speed(search)}, but another race decides now` : "no config passed";
    return `not tuned on ${device.name}`;
  }
  const config = timing?.config ?? search?.launched ?? search?.config;
  const others = ALIASES.get(subject.key).filter((each) => each !== subject);
  const need = DATA.needs.find((each) => each.device === device && each.subject === subject);
  return [
    answer(`${titleOf(subject)}: ${outcome()}.`),
    config &&
      block(
        "chips",
        wordList(config).map((word) => element("code", {}, word)),
      ),
    search &&
      note(
        `Tuned in ${occasion(search.run)}; ${search.launched ? "launches pass over its winner" : search.state}.` +
          (others.length ? ` The race also serves ${others.map(({ op }) => op).join(", ")}.` : ""),
      ),
    !search && need?.status === "nearest" && note(`It ${need.detail}.`),
    !search?.finalists.length && subject.command && card("To tune it", null, command(subject.command)),
  ];
}

/**
 * The config that launches got before a race, where the results prove it. A race does not store it.
 * It is a winner that kept a tie, or the previous race's winner, or with no race to borrow from, the default.
 */
function incumbentOf(search, history) {
  if (search.finalists.some(({ us }) => us < search.us)) return search.config;
  const earlier = history.filter((each) => each.index < search.index && each.config);
  if (earlier.length) return (earlier.findLast(({ run }) => run.source === "user") ?? earlier.at(-1)).config;
  return search.isFirst ? search.default : null;
}

/** Knobs that differ from the winner's are highlighted. Those of another variant mean other things. */
function configColumn(winner) {
  const differs = (config, knob) =>
    winner && config[knob] !== winner[knob] && (knob === "variant" || config.variant === winner.variant);
  const node = ({ config }) =>
    Object.entries(config ?? {}).map(([knob, value]) => [
      element(differs(config, knob) ? "mark" : "span", {}, `${knob}=${value}`),
      " ",
    ]);
  return textColumn("Config", (row) => row.config && words(row.config), { className: "wide config", node });
}

function finalRace(search, incumbent) {
  const [winner] = search.finalists;
  const rows = [...search.finalists];
  const isMissing = (config) => !rows.some((row) => sameConfig(row.config, config));
  const isDefaultStored = rows.some((row) => row.us === search.heuristic && sameConfig(row.config, search.default));
  if (search.heuristic && !isDefaultStored) {
    rows.push({ config: isMissing(search.default) ? search.default : undefined, us: search.heuristic });
  }
  for (const config of [incumbent, search.launched]) if (config && isMissing(config)) rows.push({ config });
  const untuned = rows.find(
    (row) => row.us === search.heuristic && (!row.config || sameConfig(row.config, search.default)),
  );
  const roles = (row) =>
    [
      row === winner && "winner",
      sameConfig(row.config, search.launched) && "runs now",
      sameConfig(row.config, incumbent) && "incumbent",
      row === untuned && "default",
    ].filter(Boolean);
  const columns = [
    textColumn("Role", (row) => roles(row).join(", ") || null, { tone: (row) => row === winner && "good" }),
    numberColumn("Time, µs", (row) => row.us),
    numberColumn(
      "Spread, ± µs",
      (row) => row.spread,
      (spread) => spread.toFixed(2),
    ),
    numberColumn(
      "Against the winner",
      (row) => (row !== winner && row.us && winner.us ? row.us / winner.us - 1 : null),
      signedPercent,
    ),
    configColumn(winner.config),
  ];
  const fastestFirst = byTime(rows);
  const explanations = [
    "The search's leaders were timed again, in turns. The default is what tilefit runs untuned.",
    incumbent && "The incumbent is what it ran before this race.",
    fastestFirst[0].us < winner.us && "It kept the win, since the faster config's lead was within the noise.",
    !isDefaultStored &&
      untuned?.config &&
      "The race stored only the default's time, so its knobs are those of the installed version.",
    "Knobs that differ from the winner's are highlighted.",
  ];
  return card("The final race, fastest first", explanations.filter(Boolean).join(" "), table(columns, fastestFirst));
}

function contenders(timing) {
  const rows = [
    { title: "tilefit", us: timing.us },
    { title: "tilefit untuned", us: timing.heuristic },
    ...timing.peers,
  ];
  const columns = [
    textColumn("Kernel", (row) => row.title),
    numberColumn("Time, µs", (row) => row.us),
    numberColumn("tilefit's speed over it", (row) => (row === rows[0] ? null : row.us / timing.us), times),
  ];
  const fastestFirst = byTime(rows.filter((row) => row.us));
  const origin = `From ${occasion(timing.run)}${timing.isOutdated ? ", before the race above" : ""}.`;
  return card("The latest benchmark", origin, table(columns, fastestFirst));
}
