"use strict";
// The filters, and the question that the address names.

const VIEWS = new Map([
  ["gains", ["What did tuning buy?", gainsView]],
  ["limits", ["How near is the limit?", limitsView]],
  ["coverage", ["What is untuned?", coverageView]],
  ["search", ["Why did this config win?", searchView]],
  ["changes", ["What changed?", changesView]],
]);

/** A GPU before the interpreter, the user's own before a shipped one, then the one with most peers' times. */
function firstDevice() {
  return leastBy(DATA.devices, (device) => {
    const own = DATA.timings.filter((timing) => timing.device === device);
    const isUsers = own.some((timing) => timing.run.source === "user");
    return -(!device.interprets * 1e9 + isUsers * 1e8 + sum(own.map((timing) => timing.peers.length + 1e-3)));
  });
}

const chosen = { device: firstDevice(), op: null, search: null };

function choose(changes) {
  Object.assign(chosen, changes);
  render();
}

/** What shows a search, if there is one. */
function opener(search) {
  if (!search) return null;
  return () => {
    Object.assign(chosen, { search, device: search.device });
    if (location.hash === "#search") render();
    else location.hash = "search";
    scrollTo(0, 0);
  };
}

function render() {
  const name = VIEWS.has(location.hash.slice(1)) ? location.hash.slice(1) : "gains";
  const links = [...VIEWS].map(([key, [question]]) => {
    const link = element("a", { href: `#${key}` }, question);
    link.setAttribute("aria-current", key === name ? "page" : "false");
    return link;
  });
  fill(document.getElementById("questions"), links);

  const ops = [...new Set(DATA.subjects.map((subject) => subject.op))].sort(naturally);
  offer(
    document.getElementById("device"),
    DATA.devices,
    (device) => device.name,
    chosen.device,
    (device) => choose({ device }),
  );
  offer(
    document.getElementById("operator"),
    [null, ...ops],
    (op) => op ?? "All",
    chosen.op,
    (op) => choose({ op }),
  );
  document.getElementById("interpreter").hidden = !chosen.device.interprets;

  // A benchmark is of one operator, while a race serves all that share its kernel.
  const ofOperator = (rows) =>
    rows.filter(
      ({ subject, run }) =>
        !chosen.op || subject.op === chosen.op || (run?.kind !== "bench" && subject.names.includes(chosen.op)),
    );
  const own = (rows) => ofOperator(rows).filter((row) => row.device === chosen.device);
  const scope = {
    ...chosen,
    timings: standing(own(DATA.timings)),
    searches: own(DATA.searches),
    needs: own(DATA.needs),
    comparable: ofOperator(DATA.timings).filter((timing) => timing.device.interprets === chosen.device.interprets),
  };
  fill(document.getElementById("view"), VIEWS.get(name)[1](scope));
}

addEventListener("hashchange", render);
render();
