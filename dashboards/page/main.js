"use strict";
// The filters, and the question that the address names.

const VIEWS = new Map([
  ["models", ["Where does a model's time go?", modelsView]],
  ["gains", ["What did tuning buy?", gainsView]],
  ["limits", ["How near is the limit?", limitsView]],
  ["coverage", ["What is untuned?", coverageView]],
  ["search", ["Why did this config win?", problemView]],
  ["changes", ["What changed?", changesView]],
]);

if (DATA.selectors["--workload"]) VIEWS.delete("models"); // A workload has no layers.

/** A GPU before the interpreter, the user's own before a shipped one, then the one with most peers' times. */
const FIRST_DEVICE = leastBy(DATA.devices, (device) => {
  const own = DATA.timings.filter((timing) => timing.device === device);
  const isUsers = own.some((timing) => timing.run.source === "user");
  return -(!device.interprets * 1e9 + isUsers * 1e8 + sum(own.map((timing) => timing.peers.length + 1e-3)));
});
const chosenDevice = () => DATA.devices.find(({ id }) => id === readAddress().device) ?? FIRST_DEVICE;

const operatorsOf = (rows) => rows.filter(({ subject }) => !subject.isModel).map(({ subject }) => subject.op);
const OPERATORS = ["", ...new Set(operatorsOf([...DATA.timings, ...DATA.searches, ...DATA.needs]))]
  .sort(naturally)
  .map((op) => ({ id: op, name: op || "All" }));

// The links are made once, so that the one in focus keeps it.
const LINKS = new Map(
  [...VIEWS].map(([view, [question]]) => {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      go({ view });
    };
    return [view, element("a", { onclick, onfocus: aim, onpointerenter: aim }, question)];
  }),
);

/** For opening a link in a new tab, with the choices made so far. */
function aim() {
  for (const [view, link] of LINKS) link.href = addressWith({ view });
}

function passedOverNotice(searches) {
  const count = searches.filter((search) => search.launched).length;
  if (!count) return null;
  return notice(
    `Under the tilefit and Triton ${DATA.triton} that made this report, launches pass over the winners of ` +
      `${counted(count, "problem")}. Times of single calls here are those of the configs that run instead, where those were timed.`,
    !DATA.isTritonTested && [
      " The fastest variants stay off until they have been checked under this Triton:",
      command("tilefit tune --suite --force"),
    ],
  );
}

function render() {
  const address = readAddress();
  const view = VIEWS.has(address.view) ? address.view : hasModels(FIRST_DEVICE) ? "models" : "gains";
  for (const [name, link] of LINKS) link.ariaCurrent = name === view ? "page" : "false";
  aim();

  const device = chosenDevice();
  const operator = OPERATORS.find(({ id }) => id === address.op) ?? OPERATORS[0];
  const op = operator.id;
  offer(document.getElementById("device"), DATA.devices, device, ({ id }) => go({ device: id, run: "" }));
  offer(document.getElementById("operator"), OPERATORS, operator, ({ id }) => go({ op: id }));
  document.getElementById("interpreter").hidden = !device.interprets;

  const isOwn = (row) => row.device === device && !row.subject.isModel;
  const own = (rows) => ofOperator(op, rows.filter(isOwn));
  const scope = {
    device,
    op,
    timings: standing(own(DATA.timings)),
    searches: own(DATA.searches),
    needs: own(DATA.needs),
    comparable: DATA.timings.filter((timing) => timing.device.interprets === device.interprets && !timing.standsIn),
  };
  const holder = document.getElementById("view");
  const hadFocus = holder.contains(document.activeElement);
  fill(holder, view !== "changes" && passedOverNotice(scope.searches), VIEWS.get(view)[1](scope));
  if (hadFocus) holder.focus({ preventScroll: true });
}

fill(document.getElementById("questions"), [...LINKS.values()]);
addEventListener("popstate", render);
render();
