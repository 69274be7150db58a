"use strict";
// What is untuned or stale, and the commands that fix it.

const STATUSES = new Map([
  ["failed", { colour: COLOURS.ink, tone: "bad", meaning: "no config passed" }],
  ["untuned", { colour: COLOURS.vermilion, tone: "bad", meaning: "left to the heuristic" }],
  ["nearest", { colour: COLOURS.orange, meaning: "borrowing a neighbour's config" }],
  ["stale", { colour: COLOURS.sky, meaning: "in use, but due a recheck" }],
  ["tuned", { colour: COLOURS.blue, tone: "good", meaning: "raced with the installed code" }],
]);

const problemsIn = (needs) => sum(needs.map((need) => Math.max(need.batches.length, 1)));
const withStatus = (needs, ...statuses) => needs.filter((need) => statuses.includes(need.status));

/** A shape's batch sizes borrow from different neighbours, and the detail is that of its first. */
const detailOf = ({ status, batches, subject, detail }) =>
  status === "nearest" && batches.length > 1 ? `${subject.batch.join("=")} ${detail}` : detail;

function coverageView(scope) {
  const { needs } = scope;
  if (!needs.length) return answer("No problem is asked of this device.");
  const stale = problemsIn(withStatus(needs, "stale"));
  const missing = problemsIn(withStatus(needs, "failed", "untuned", "nearest"));
  const total = counted(problemsIn(needs), "problem");
  const open = [...STATUSES.keys()].slice(0, -1).flatMap((status) => withStatus(needs, status));
  return [
    answer(
      open.length
        ? `Of ${total}, ${whole(missing)} still to tune and ${whole(stale)} stale.`
        : `Nothing is untuned or stale, of ${total}.`,
    ),
    block(
      "tiles",
      [...STATUSES].reverse().map(([status, { meaning, tone }]) => {
        const count = problemsIn(withStatus(needs, status));
        return tile(whole(count), status, meaning, count ? tone : "");
      }),
    ),
    remedies(scope, stale, missing),
    coverageChart(needs),
    open.length > 0 &&
      card(
        "Shapes that need work",
        "One command covers a shape's batch sizes.",
        table(
          [
            textColumn("Status", (row) => row.status, { tone: (row) => STATUSES.get(row.status).tone }),
            wideColumn("Detail", detailOf),
            numberColumn("Problems", (row) => problemsIn([row]), whole),
            wideColumn("Command", (row) => row.command, { node: (row) => row.command && command(row.command) }),
          ],
          open,
        ),
      ),
  ];
}

function remedies({ device, needs, op }, stale, missing) {
  const tune = (...more) => ["tilefit tune", op && shellWord(op), ...more, DATA.selectors].filter(Boolean).join(" ");
  const step = (purpose, text) => block("stack tight", element("p", {}, purpose), command(text));
  const reasons = [...new Set(withStatus(needs, "stale").map((need) => need.detail))].join("; ");
  const usual = device.interprets ? "" : ", and each operator's usual ones";
  const steps = [
    stale > 0 && step(`Recheck the stale ones: ${reasons}.`, tune("--stale")),
    missing > 0 && DATA.selectors && step("Tune those that have no race.", tune()),
    !DATA.selectors && step("See what a model needs.", "tilefit report --model path/to/config.json --tp 8"),
  ];
  return card(
    steps.some(Boolean) ? `What to run on ${device.name}` : "There is nothing to run",
    [
      DATA.selectors
        ? `These are the problems of ${DATA.selectors}.`
        : `These are the problems that this device has met${usual}.`,
      stale + missing > 0 ? "The table below has a command for each shape." : "",
    ].join(" "),
    block("columns", steps),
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
  const layout = {
    barmode: "stack",
    xaxis: axis("Problems", { tickformat: "d" }),
    yaxis: { ...rowAxis(byOp.map(([op]) => op)), showgrid: false },
  };
  const entries = present.map(([status, { colour }]) => ["■", colour, status]);
  return card("By operator", null, legend(...entries), chart(traces, layout, byOp.length * 20 + 64));
}
