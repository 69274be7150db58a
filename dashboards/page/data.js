"use strict";
// The report's data, with positions turned back into what they refer to.

const DATA = JSON.parse(document.getElementById("data").textContent);

DATA.subjects.forEach((subject, index) => (subject.index = index));

for (const row of [...DATA.timings, ...DATA.searches, ...DATA.needs]) {
  row.device = DATA.devices[row.device];
  row.subject = DATA.subjects[row.subject];
  row.run = DATA.runs[row.run];
}

DATA.searches.forEach((search, index) => {
  search.index = index;
  search.finalists = search.finalists.map(([config, us, spread]) => ({ config: DATA.configs[config], us, spread }));
  search.default = DATA.configs[search.default];
  search.launched = DATA.configs[search.launched];
  search.config = search.finalists[0]?.config;
  search.us = search.finalists[0]?.us;
  search.gain = search.heuristic && search.us ? search.heuristic / search.us : null;
});

for (const model of DATA.models) {
  model.device = DATA.devices[model.device];
  for (const step of model.steps) {
    step.parts = step.parts.map(([layer, position, count, source, peer, us, limit, peerUs]) => {
      return { layer, subject: DATA.subjects[position], count, source, peer: peer || null, us, limit, peerUs };
    });
  }
}

const raceKey = ({ device, subject }) => `${device.id} ${subject.key}`;
const problemKey = (timing) => `${timing.subject.op} ${timing.subject.key} ${timing.ordinal}`;
const ALIASES = groupBy(DATA.subjects, (subject) => subject.key);
const SEARCHES = groupBy(DATA.searches, raceKey);
/** The race that launches of a problem on a device go by. */
const decidingRace = (row) =>
  SEARCHES.get(raceKey(row))?.find(({ state }) => !["superseded", "failed"].includes(state));

for (const timing of DATA.timings) {
  const [bytes, flops, unit] = timing.cost;
  Object.assign(timing, { bytes, flops, unit, config: DATA.configs[timing.config] });
  timing.peers = timing.peers.map(([maker, title, us, recorded]) => ({
    maker,
    us,
    recorded,
    title: recorded ? `${title}, timed earlier` : title,
  }));
  timing.gain = timing.heuristic ? timing.heuristic / timing.us : null;
  timing.peer = timing.peers[0];
  timing.lead = timing.peer ? timing.peer.us / timing.us : null;
  timing.share = timing.limit ? timing.limit / timing.us : null;
}

/**
 * The row under an operator whose name passes `test`, if it has one.
 * A benchmark is of one operator, while a race serves all that share its kernel.
 */
function underName(row, test) {
  if (test(row.subject.op)) return row;
  const subject = row.run?.kind !== "bench" && !row.layer && ALIASES.get(row.subject.key).find(({ op }) => test(op));
  return subject ? { ...row, subject } : null;
}

/** The rows that are an operator's, under its name. Without an operator, all of them. */
const ofOperator = (op, rows) => (op ? rows.flatMap((row) => underName(row, (name) => name === op) ?? []) : rows);

/** Timings are oldest first, so the last of each problem stays. */
const latest = (timings) => new Map(timings.map((timing) => [problemKey(timing), timing]));

/**
 * One device's latest benchmarks, and the winners that no benchmark has timed since. None is of a config passed over.
 * A benchmark from before a problem's winner `isOutdated`: it stays only for the alternatives that it timed.
 */
function standing(timings) {
  const launchable = timings.filter((timing) => {
    const launched = decidingRace(timing)?.launched;
    return !launched || sameConfig(launched, timing.config);
  });
  const benchmarks = new Set(latest(launchable.filter((timing) => timing.run.kind === "bench")).values());
  const current = launchable.filter((timing) => timing.won || benchmarks.has(timing));
  return [...groupBy(current, raceKey).values()].flatMap((alike) => {
    const newest = alike.at(-1);
    const timed = alike.filter((timing) => !timing.won);
    if (!newest.won) return timed;
    return [...timed.filter((timing) => timing.peer).map((timing) => ({ ...timing, isOutdated: true })), newest];
  });
}

const upToDate = (timings) => timings.filter((timing) => !timing.isOutdated);

/** Whether our time is under or over another by more than `margin` µs. */
function toneAgainst(timing, otherUs, margin) {
  if (Math.abs(otherUs - timing.us) <= margin) return "";
  return otherUs > timing.us ? "good" : "bad";
}

let unpacking;

async function trialsOf(search) {
  unpacking ??= (() => {
    const packed = new Blob([Uint8Array.from(atob(DATA.trials), (letter) => letter.charCodeAt(0))]);
    return new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
  })();
  const { searches, configs } = await unpacking;
  return searches[search.index].map(([number, config, status, us, reason]) => ({
    number,
    config: configs[config],
    status,
    us,
    reason,
  }));
}
