"use strict";
// The report's data, with positions turned back into what they refer to.

const DATA = JSON.parse(document.getElementById("data").textContent);

for (const row of [...DATA.timings, ...DATA.searches, ...DATA.needs]) {
  row.device = DATA.devices[row.device];
  row.subject = DATA.subjects[row.subject];
  row.run = DATA.runs[row.run];
}

DATA.searches.forEach((search, index) => {
  search.index = index;
  search.finalists = search.finalists.map(([config, us, spread]) => ({ config: DATA.configs[config], us, spread }));
  search.us = search.finalists[0]?.us;
  search.gain = search.heuristic && search.us ? search.heuristic / search.us : null;
});

const raceKey = (row) => `${row.device.name} ${row.subject.key}`;
const problemKey = (timing) => `${timing.subject.op} ${timing.subject.key} ${timing.ordinal}`;
const DECIDING = new Map(
  DATA.searches
    .filter(({ state }) => state === "in use" || state === "stale")
    .map((search) => [raceKey(search), search]),
);

for (const timing of DATA.timings) {
  const [bytes, flops, unit] = timing.cost;
  Object.assign(timing, {
    bytes,
    flops,
    unit,
    config: DATA.configs[timing.config],
    search: DECIDING.get(raceKey(timing)),
  });
  timing.peers = timing.peers.map(([name, us, recorded]) => ({
    name,
    us,
    recorded,
    title: recorded ? `${name} (recorded)` : name,
  }));
  timing.gain = timing.heuristic ? timing.heuristic / timing.us : null;
  timing.peer = timing.peers[0];
  timing.lead = timing.peer ? timing.peer.us / timing.us : null;
  timing.share = timing.limit ? timing.limit / timing.us : null;
}

/** Timings are oldest first, so the last of each problem stays. */
const latest = (timings) => new Map(timings.map((timing) => [problemKey(timing), timing]));

/** One device's latest benchmarks, and the winners that no benchmark has timed since. */
function standing(timings) {
  const benchmarks = new Set(latest(timings.filter((timing) => timing.run.kind === "bench")).values());
  const current = timings.filter((timing) => timing.won || benchmarks.has(timing));
  return [...groupBy(current, raceKey).values()].flatMap((alike) =>
    alike.filter((timing, position) => !timing.won || position === alike.length - 1),
  );
}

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
