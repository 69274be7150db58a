"use strict";
// What is untuned or stale, and the commands that fix it.

const STATUSES = new Map([
  ["failed", { colour: COLOURS.ink, tone: "bad", meaning: "no config passed" }],
  ["untuned", { colour: COLOURS.vermilion, tone: "bad", meaning: "running the default config" }],
  ["nearest", { colour: COLOURS.orange, meaning: "borrowing a neighbour's config" }],
  ["stale", { colour: COLOURS.sky, meaning: "tuned under other code, so due a recheck" }],
  ["tuned", { colour: COLOURS.blue, tone: "good", meaning: "with the installed code" }],
]);

const problemsIn = (needs) => sum(needs.map((need) => Math.max(need.batches.length, 1)));
const withStatus = (needs, ...statuses) => needs.filter((need) => statuses.includes(need.status));

/** A shape's batch sizes borrow from different neighbours, and the detail is that of its first. */
function detailOf({ status, batches, subject, detail }) {
  if (status === "untuned") return null;
  return status === "nearest" && batches.length > 1 ? `${subject.batch.join("=")} ${detail}` : detail;
}

function shapeOf({ subject, batches }) {
  const sizes = batches.length > 4 ? `${batches[0]}…${batches.at(-1)} (${batches.length} sizes)` : batches;
  return subject.batch ? `${subject.batch[0]}=${sizes} ${subject.shape}` : subject.shape;
}

const commandOf = (need) => need.commands[need.subject.op];

function coverageView(scope) {
  const { needs } = scope;
  if (!needs.length) return answer("No problem is asked of this device.");
  const stale = problemsIn(withStatus(needs, "stale"));
  const missing = problemsIn(withStatus(needs, "failed", "untuned", "nearest"));
  const total = counted(problemsIn(needs), "problem");
  return [
    answer(
      missing + stale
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
    remedies(scope, missing),
    card(
      "Every shape, those that need work first",
      "A shape is a problem at any batch size. One command covers its batch sizes.",
      table(
        [
          SUBJECT_COLUMNS[0],
          wideColumn("Problems", shapeOf),
          textColumn("Status", (row) => row.status, { tone: (row) => STATUSES.get(row.status).tone }),
          wideColumn("Detail", detailOf),
          wideColumn("Command", commandOf, { node: (row) => commandOf(row) && command(commandOf(row)) }),
        ],
        [...STATUSES.keys()].flatMap((status) => withStatus(needs, status)),
        { name: "coverage" },
      ),
    ),
    coverageChart(needs),
  ];
}

function remedies({ device, needs, op }, missing) {
  const selectors = selectorsBut();
  const step = (purpose, ...parts) => block("stack tight", element("p", {}, purpose), command(...parts));
  const tune = ["tilefit tune", op && shellWord(op), selectors];
  const stale = withStatus(needs, "stale").filter((need) => !need.subject.isAutotuned);
  const reasons = [...new Set(stale.map((need) => need.detail))].join("; ");
  const usual = device.interprets ? "" : ", and each operator's usual ones";
  const steps = [
    stale.length > 0 && step(`Recheck the stale ones: ${reasons}.`, ...tune, "--stale"),
    needs.some((need) => need.subject.isAutotuned && need.status !== "tuned") && element("p", {}, TUNING_IN_PLACE),
    missing > 0 && selectors && step("Tune the rest.", ...tune),
    !selectors &&
      step("See what a model needs, by its name or its config.json.", "tilefit report --model deepseek-v3 --tp 8"),
  ];
  return card(
    steps.some(Boolean) ? `What to run on ${device.name}` : "There is nothing to run",
    selectors ? `These are the problems of ${selectors}.` : `These are the problems that this device has met${usual}.`,
    block("columns", steps),
  );
}

function coverageChart(needs) {
  const byOp = [...groupBy(needs, (need) => need.subject.op)].sort(([a], [b]) => naturally(a, b));
  const present = [...STATUSES].reverse().filter(([status]) => withStatus(needs, status).length);
  const traces = present.map(([status, { colour }]) => {
    const bars = byOp.map(([op, own]) => {
      const value = problemsIn(withStatus(own, status));
      return { value, text: hover(op, `${whole(value)} ${status}`) };
    });
    return rowBars(bars, colour, 0.65);
  });
  const layout = {
    barmode: "stack",
    xaxis: axis("Problems", { tickformat: "d" }),
    yaxis: { ...rowAxis(byOp.map(([op]) => op)), showgrid: false },
  };
  const entries = present.map(([status, { colour }]) => ["■", colour, status]);
  return card("By operator", null, legend(...entries), chart(traces, layout, byOp.length * 20 + 64));
}
