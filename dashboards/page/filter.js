"use strict";
// Filtering by words and by key=value, and paging through what is left.

const queryWords = (query) =>
  query
    .toLowerCase()
    .replace(/\s*([=,])\s*/g, "$1")
    .split(/\s+/)
    .filter(Boolean);

/** The `key=value` facts of a row's problem and config, shown or not. A row may stand for several `batches`. */
function factsOf({ subject, batches = [], config = {} }) {
  if (!subject) return wordList(config);
  const { op, kernel, fields, batch } = subject;
  return [
    ...wordList({ op, operator: op, kernel, ...fields }),
    ...batches.map((size) => `${batch[0]}=${size}`),
    ...wordList(config),
  ];
}

/** Lists races under the operator that the query names, where they are that operator's too. */
function underNamesIn(query, rows) {
  const tests = queryWords(query).map((word) => {
    const name = word.replace(/^op(erator)?=/, "");
    return (op) => op.toLowerCase().includes(name);
  });
  return rows.map((row) => (row.subject ? tests.reduce((named, test) => underName(named, test) ?? named, row) : row));
}

/**
 * The items that have every word of the query. `describe(item)` gives its `text` and its `facts`.
 * A value must match whole, or m=16 would find m=1600, but one that is no number may be left unfinished.
 */
function matching(items, query, describe) {
  if (!query.trim()) return items;
  const described = items.map((item) => {
    const { text, facts } = describe(item);
    return { item, text: text.toLowerCase(), facts: facts.map((fact) => fact.toLowerCase().replaceAll(",", "")) };
  });
  const tests = queryWords(query).map((word) => {
    const [, key, values] = word.match(/^([^=]+)=(.*)/) ?? [];
    if (!key) return ({ text }) => text.includes(word);
    const wanted = values
      .split(",")
      .filter((value, position) => value || !position)
      .map((value) => `${key}=${value}`);
    const isWhole = ({ facts }) => wanted.some((fact) => facts.includes(fact));
    if (/^[\d,]+$/.test(values) || described.some(isWhole)) return isWhole;
    return ({ facts }) => facts.some((fact) => wanted.some((start) => fact.startsWith(start)));
  });
  return described.filter((each) => tests.every((test) => test(each))).map(({ item }) => item);
}

/** A filter and a pager, kept in the address under `name`. `show` gets a page of what `find(query)` gives. */
function pager({ name, size, find, show }) {
  const [query, page] = ["filter", "page"].map((key) => (name ? remembered(`${name}.${key}`) : { value: "" }));
  const filter = element("input", {
    type: "search",
    placeholder: "Filter by words or key=value",
    ariaLabel: "Filter",
    value: query.value,
  });
  const position = note("");
  const previous = element("button", { ariaLabel: "Previous page" }, "‹");
  const next = element("button", { ariaLabel: "Next page" }, "›");

  function turnTo(wanted) {
    const found = find(query.value);
    const number = Math.max(Math.min(wanted, Math.ceil(found.length / size) - 1), 0);
    const start = number && number * size;
    const shown = found.slice(start, start + size);
    page.value = number ? String(number + 1) : "";
    Object.assign(previous, { disabled: number === 0, onclick: () => turnTo(number - 1) });
    Object.assign(next, { disabled: start + size >= found.length, onclick: () => turnTo(number + 1) });
    position.textContent = found.length
      ? `${whole(start + 1)}–${whole(start + shown.length)} of ${whole(found.length)}`
      : "Nothing matches";
    show(shown);
  }

  filter.oninput = () => {
    query.value = filter.value;
    turnTo(0);
  };
  turnTo((parseInt(page.value) || 1) - 1);
  return { controls: block("controls", filter, position, previous, next), turnTo };
}
