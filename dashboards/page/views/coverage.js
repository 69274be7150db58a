"use strict";
// What is untuned or stale, and the commands that fix it.

const STATUSES = new Map([
  ["failed", { colour: COLOURS.ink, tone: "bad", meaning: "no config passed" }],
  ["untuned", { colour: COLOURS.vermilion, tone: "bad", meaning: "left to the heuristic" }],
  ["nearest", { colour: COLOURS.orange, meaning: "borrowing a neighbour's config" }],
  ["stale", { colour: COLOURS.sky, meaning: "in use, but due a recheck" }],
  ["tuned", { colour: COLOURS.blue, tone: "good", meaning: "raced with today's code" }],
]);

const problemsIn = (needs) => sum(needs.map((need) => Math.max(need.batches.length, 1)));
const withStatus = (needs, ...statuses) => needs.filter((need) => statuses.includes(need.status));

function coverageView(scope) {
  const { needs } = scope;
  if (!needs.length) return answer("No problem is asked of this device.");
  const stale = problemsIn(withStatus(needs, "stale"));
  const missing = problemsIn(withStatus(needs, "failed", "untuned", "nearest"));
  const total = counted(problemsIn(needs), "problem");
  const open = [...STATUSES.keys()].slice(0, -1).flatMap((status) => withStatus(needs, status));
  return [
    answer(open.length ? `Of ${total}, ${whole(missing)} still to tune and ${whole(stale)} stale.` : `Nothing is untuned or stale, of ${total}.`),
    block(
      "tiles",
      [...STATUSES].reverse().map(([status, { meaning, tone }]) => {
        const count = problemsIn(withStatus(needs, status));
        return tile(whole(count), status, meaning, count ? tone : "");
      }),
    ),
    block("columns", coverageChart(needs), remedies(scope, stale, missing)),
    open.length > 0 &&
      card(
        "Shapes that need work",
        "One command covers a shape's batch sizes.",
        table(
          [
            textColumn("Status", (row) => row.status, { tone: (row) => STATUSES.get(row.status).tone }),
            wideColumn("Why", (row) => row.detail),
            numberColumn("Problems", (row) => problemsIn([row]), whole),
            wideColumn("Command", (row) => row.command, { node: (row) => command(row.command) }),
          ],
          open,
        ),
      ),
  ];
}

function remedies({ device, needs, op }, stale, missing) {
  const tune = (...more) => command(["tilefit tune", op && shellWord(op), ...more].filter(Boolean).join(" "));
  const reasons = [...new Set(withStatus(needs, "stale").map((need) => need.detail))].join("; ");
  const lacking = [...new Set(withStatus(needs, "untuned", "nearest").map((need) => need.subject.op))];
  const scopeNote = DATA.selectors
    ? `These are the problems of ${DATA.selectors}.`
    : `These are the problems that this device has met${device.interprets ? "" : ", and each operator's usual ones"}.`;
  return card(
    `What to run on ${device.name}`,
    scopeNote,
    stale > 0 && [element("p", {}, `Race the stale problems' finalists again (${reasons}):`), tune("--stale", DATA.selectors)],
    missing > 0 && DATA.selectors && [element("p", {}, "Tune the rest:"), tune(DATA.selectors)],
    lacking.length > 0 && !DATA.selectors && element("p", {}, "The table below has a command for each shape that is still to tune."),
    !DATA.selectors && [element("p", {}, "See what a model needs:"), command("tilefit report --model path/to/config.json --tp 8")],
  );
}

function coverageChart(needs) {
  const byOp = [...groupBy(needs, (need) => need.subject.op)].sort(([a], [b]) => naturally(a, b));
  const present = [...STATUSES].reverse().filter(([status]) => withStatus(needs, status).length);
  const traces = present.map(([status, { colour }]) => {
    const counts = byOp.map(([, own]) => problemsIn(withStatus(own, status)));
    return {
      type: "bar",
      orientation: "h",
      x: counts,
      y: byOp.map((_, row) => row),
      width: 0.65,
      marker: { color: colour },
      hovertext: byOp.map(([op], row) => hover(op, `${whole(counts[row])} ${status}`)),
      hoverinfo: "text",
    };
  });
  const layout = { barmode: "stack", xaxis: axis("Problems", { tickformat: "d" }), yaxis: { ...rowAxis(byOp.map(([op]) => op)), showgrid: false } };
  const entries = present.map(([status, { colour }]) => ["■", colour, status]);
  return card("By operator", null, legend(...entries), chart(traces, layout, byOp.length * 20 + 64));
}
