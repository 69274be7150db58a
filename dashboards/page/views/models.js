"use strict";
// How much faster whole models run inside vLLM, and which layers make up a model's step.

const HEADLINE_STEPS = ["decode 1", "decode 16", "decode 64", "decode 256", "prefill 8192"];
const LAYER_COLOURS = [
  ...[COLOURS.sky, COLOURS.orange, COLOURS.green, COLOURS.purple, COLOURS.blue, COLOURS.vermilion],
  ...["#332288", "#ddcc77", "#882255", "#44aa99", "#999933", "#aa4499", "#661100", COLOURS.grey],
];

const millis = (us) => `${figure(us / 1000)} ms`;
const totalUs = (parts) => sum(parts.map((part) => part.us));
const isMeasured = (part) => part.source === "measured";
const modelBenchmarks = (device) => [
  ...latest(
    DATA.timings.filter((timing) => timing.device === device && timing.subject.isModel && timing.lead),
  ).values(),
];
const hasModels = (device) =>
  modelBenchmarks(device).length > 0 || DATA.models.some((model) => model.device === device);

function modelsView({ device, op }) {
  const benchmarks = modelBenchmarks(device);
  const benched = benchedModels(benchmarks);
  const charted = chartedModels(device, op, benched);
  const steps = stepsSection(charted, op);
  const others = DATA.devices.filter((each) => each !== device && modelBenchmarks(each).length).map(({ name }) => name);
  return [
    benchmarks.length > 0 && engineSection(benched, charted, device),
    steps,
    !benchmarks.length && !steps && answer(`No model has been timed on ${device.name}.`),
    DATA.benchCommand &&
      card(
        "Time a model inside vLLM, with and without tilefit",
        "It needs the GPU and vLLM, but no checkpoint. The next report opens on the result." +
          (!benchmarks.length && others.length ? ` This one has such times for ${others.join(" and ")}.` : ""),
        command(DATA.benchCommand),
      ),
  ];
}

const benchedName = ([{ subject }]) => String(subject.fields.model).replace(":", ", ");
const chartOf = ([{ subject }], charted) => charted.find(({ key }) => key === subject.modelKey);

/** Each model's timings inside vLLM, the user's own first. */
function benchedModels(benchmarks) {
  const models = [...groupBy(benchmarks, ({ subject }) => `${subject.fields.model} ${subject.fields.layers}`).values()];
  const isShipped = (model) => model.at(-1).run.source !== "user";
  return models.sort((a, b) => isShipped(a) - isShipped(b) || naturally(benchedName(a), benchedName(b)));
}

/** The models that have a chart. Those of the table above it come first, in its order and under its names. */
function chartedModels(device, op, benched) {
  const narrowed = (model) => {
    const steps = model.steps.map((step) => ({
      ...step,
      parts: step.parts.filter((part) => !op || part.subject.op === op),
    }));
    return { ...model, steps: steps.filter((step) => step.parts.length) };
  };
  const models = DATA.models
    .filter((model) => model.device === device)
    .map(narrowed)
    .filter((model) => model.steps.length);
  if (DATA.selectors["--model"]) return models; // Its own name says how it is split.
  const placed = models.map((model) => {
    const place = benched.findIndex((row) => chartOf(row, models) === model);
    return place < 0 ? { ...model, place: benched.length } : { ...model, place, name: benchedName(benched[place]) };
  });
  return sortedBy(placed, (model) => model.place);
}

function engineSection(models, charted, device) {
  const benchmarks = models.flat();
  const stepOf = ({ subject }) => `${subject.fields.phase} ${subject.fields.m}`;
  const counting = (timings) => timings.filter((timing) => HEADLINE_STEPS.includes(stepOf(timing)));
  const meanOf = (timings) =>
    counting(timings).length ? geometricMean(counting(timings).map(({ lead }) => lead)) : null;
  const steps = [...new Set(benchmarks.map(stepOf))].sort(naturally);

  function stepColumn(step) {
    const timingIn = (model) => model.find((timing) => stepOf(timing) === step);
    const node = (model) => {
      const timing = timingIn(model);
      if (!timing) return null;
      // A small loss is not rounded to a tie.
      const text = timing.lead < 1 && timing.lead >= 0.995 ? `${timing.lead.toFixed(3)}×` : times(timing.lead);
      const ratio = element("b", { className: leadTone(timing) }, text);
      const perLayer = (us) => figure(us / timing.subject.fields.layers);
      return element(
        "div",
        { title: `vLLM's fastest: ${timing.peer.title}` },
        ratio,
        note(`${perLayer(timing.peer.us)} → ${perLayer(timing.us)}`),
      );
    };
    const title = `${step[0].toUpperCase()}${step.slice(1)}${HEADLINE_STEPS.includes(step) ? "" : " *"}`;
    return { ...numberColumn(title, (model) => timingIn(model)?.lead), node };
  }
  const origin = (model) => {
    const { run, subject } = model.at(-1);
    return `${subject.fields.layers} layers, ${run.source === "user" ? "your" : "shipped"} run, vLLM ${run.vllm}, Triton ${run.triton}`;
  };
  const columns = [
    wideColumn("Model", benchedName, { node: (model) => [benchedName(model), note(origin(model))] }),
    ...steps.map(stepColumn),
    numberColumn("Mean", meanOf, times),
  ];
  const mean = meanOf(benchmarks);
  function chartOpener(model) {
    const { id } = chartOf(model, charted) ?? {};
    if (!id) return null;
    return () => {
      go({ model: id });
      document.querySelector("section:has(.chart)").scrollIntoView({ block: "nearest" });
    };
  }
  const remarks = [
    "Whole layers, attention included, against vLLM's fastest backend. A step is one forward pass, and its number is " +
      "its tokens. Blue is a gain and orange a loss beyond the noise.",
    `The headline is the geometric mean of ${counted(counting(benchmarks).length, "step")}` +
      (counting(benchmarks).length < benchmarks.length ? ", without those marked *." : "."),
    charted.length > 1 && models.some(chartOpener) && "Click a model to see where its time goes.",
  ];
  return [
    mean && answer(`Inside vLLM on ${device.name}, layers run ${times(mean)} as fast with tilefit.`),
    card(
      "Stock vLLM → with tilefit, in µs of GPU time for one layer",
      remarks.filter(Boolean).join(" "),
      table(columns, models, { opener: chartOpener }),
    ),
  ];
}

function stepsSection(models, op) {
  if (!models.length) return null;
  const [heading, details] = [answer(""), block("stack")];
  function show(model) {
    const { tokens, phase, parts } = model.steps[0];
    const [layer, own] = leastBy([...groupBy(parts, (part) => part.layer)], ([, each]) => -totalUs(each));
    heading.textContent =
      `A ${phase} step of ${counted(tokens, "token")} spends ${parts.every(isMeasured) ? "" : "about "}${millis(totalUs(parts))} ` +
      `in ${op || DATA.op || "tilefit's operators"}, ${percent(totalUs(own) / totalUs(parts))} of it in ${layer}.`;
    fill(details, stepCharts(model), layerTable(model));
  }
  return [block("controls", rememberedPicker("Model", "model", models, show), heading), details];
}

function stepCharts({ steps, leftOut, id }) {
  const parts = steps.flatMap((step) => step.parts);
  const byLayer = groupBy(parts, (part) => part.layer);
  const layers = sortedBy([...byLayer.keys()], (layer) => -totalUs(byLayer.get(layer)));
  const colourOf = (layer) => LAYER_COLOURS[layers.indexOf(layer) % LAYER_COLOURS.length];
  const isGuessed = !parts.every(isMeasured);
  return card(
    "One GPU's time for a step, by layer",
    `It adds up single calls over the whole model, and leaves out ${leftOut.join("; ")}. ` +
      "Click a layer to open its slowest problem.",
    legend(
      ...layers.map((layer) => ["■", colourOf(layer), layer]),
      parts.every((part) => part.limit) && ["—", COLOURS.ink, "the least that the hardware allows"],
      isGuessed && ["▨", COLOURS.ink, "borrowed or estimated, not measured"],
    ),
    block(
      "columns",
      [...groupBy(steps, (step) => step.phase)].map(([phase, own]) => stackedChart(phase, own, layers, colourOf)),
    ),
    isGuessed && [note("To measure the rest:"), command("tilefit tune", id)],
  );
}

function stackedChart(phase, steps, layers, colourOf) {
  const x = steps.map((_, position) => position);
  const bars = layers.map((layer) => {
    const stacks = steps.map((step) => step.parts.filter((part) => part.layer === layer));
    const described = (parts, position) =>
      hover(
        `${layer}: ${millis(totalUs(parts))}, ${percent(totalUs(parts) / totalUs(steps[position].parts))} of the step`,
        parts.map((part) => `${whole(part.count)} × ${titleOf(part.subject)}: ${millis(part.us)}, ${part.source}`),
      );
    return {
      type: "bar",
      x,
      y: stacks.map((parts) => (parts.length ? totalUs(parts) / 1000 : null)),
      customdata: stacks.map((parts) => leastBy(parts, (part) => -part.us)?.subject.index ?? -1),
      hovertext: stacks.map(described),
      hoverinfo: "text",
      marker: {
        color: colourOf(layer),
        pattern: {
          shape: stacks.map((parts) => (parts.every(isMeasured) ? "" : "/")),
          fillmode: "overlay",
          fgcolor: "#fff",
        },
      },
    };
  });
  const totals = steps.map(({ parts }) => totalUs(parts) / 1000);
  const limits = steps.map(({ parts }) =>
    parts.every((part) => part.limit) ? sum(parts.map((part) => part.limit)) / 1000 : null,
  );
  const layout = {
    barmode: "stack",
    xaxis: axis(`Tokens in a ${plain(phase)} step`, {
      tickvals: x,
      ticktext: steps.map(({ tokens }) => whole(tokens)),
      showgrid: false,
    }),
    yaxis: axis("ms", { range: [0, 1.1 * Math.max(...totals)] }),
    annotations: totals.map((y, x) => ({ x, y, text: figure(y), showarrow: false, yanchor: "bottom" })),
    shapes: limits.flatMap((y, x) =>
      y ? { type: "line", x0: x - 0.45, x1: x + 0.45, y0: y, y1: y, line: { color: COLOURS.ink, width: 2 } } : [],
    ),
  };
  return chart(bars, layout, 320);
}

function layerTable({ steps }) {
  const sizes = steps.map((step) => ({ id: String(step.tokens), name: `${whole(step.tokens)} (${step.phase})`, step }));
  const holder = block("");
  function show({ step: { parts } }) {
    const columns = [
      textColumn("Layer", (row) => row.layer),
      ...SUBJECT_COLUMNS,
      numberColumn("Calls", (row) => row.count, whole),
      numberColumn("All calls, µs", (row) => row.us),
      numberColumn("Of step", (row) => row.us / totalUs(parts), percent),
      numberColumn("Of limit", (row) => row.limit && row.limit / row.us, percent),
      parts.some((part) => part.peer) &&
        wideColumn("Alternative", (row) => row.peer && `${row.peer}: ${micros(row.peerUs)}`),
      textColumn("Source", (row) => row.source, { tone: (row) => !isMeasured(row) && "bad" }),
    ];
    const slowestFirst = sortedBy(parts, (part) => -part.us);
    fill(holder, table(columns.filter(Boolean), slowestFirst, { name: "layers", opener }));
  }
  return card("A step's calls, slowest first", null, rememberedPicker("Tokens", "tokens", sizes, show), holder);
}

/** Keeps its choice in the address under `key`. It calls `show` with the chosen item now, and at each change. */
function rememberedPicker(label, key, items, show) {
  const chosen = remembered(key);
  const first = items.find(({ id }) => id === chosen.value) ?? items[0];
  show(first);
  return picker(label, items, first, (item) => {
    chosen.value = item.id;
    show(item);
  });
}
