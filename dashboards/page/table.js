"use strict";
// A table that sorts, filters and pages.
// A column has a `title` and a `value`, and may have a `text` and a `tone` for that value, a `node` and a `className`.
// Its `key`, by default the first word of its title, names it in a filter.

const textColumn = (title, value, more) => ({ title, value, className: "", ...more });
const wideColumn = (title, value, more) => textColumn(title, value, { className: "wide", ...more });
const numberColumn = (title, value, text = figure, tone) => ({ title, value, text, tone, className: "number" });
const SUBJECT_COLUMNS = [
  textColumn("Operator", (row) => row.subject.op),
  wideColumn("Problem", (row) => row.subject.label),
];

const keyOf = (column) => column.key ?? column.title.toLowerCase().match(/\w+/)[0];

function cellText(column, row) {
  const value = column.value(row);
  return value == null ? "–" : (column.text ?? String)(value);
}

function tableRow(columns, row, onOpen) {
  const cells = columns.map((column) => {
    const content =
      column.node?.(row) ?? toned(cellText(column, row), (column.value(row) != null && column.tone?.(row)) || "");
    return element("td", { className: column.className }, content);
  });
  if (!onOpen) return element("tr", {}, cells);
  const onkeydown = (event) => event.key === "Enter" && onOpen(row);
  return element("tr", { className: "link", tabIndex: 0, onclick: () => onOpen(row), onkeydown }, cells);
}

/**
 * `rows` come in their first order. `opener(row)` gives what a click on that row does, if anything.
 * A table with a `name` can be filtered, and keeps its filter, order and page in the address under that name.
 */
function table(columns, rows, { name, size = name ? 12 : Infinity, opener = () => null } = {}) {
  const order = name ? remembered(`${name}.sort`) : { value: "" };
  const titleToSortBy = () => order.value.replace(/^-/, "");
  const body = element("tbody");
  const headers = columns.map((column) => {
    const onclick = () => {
      order.value = order.value === column.title ? `-${column.title}` : column.title;
      turnTo(0);
    };
    return element("th", { className: column.className, onclick }, element("button", {}, column.title));
  });

  function sorted(found) {
    const column = columns.find((each) => each.title === titleToSortBy());
    const sign = order.value.startsWith("-") ? -1 : 1;
    headers.forEach((header, position) => {
      header.ariaSort = columns[position] !== column ? null : sign > 0 ? "ascending" : "descending";
    });
    if (!column) return found;
    return [...found].sort((first, second) => {
      const [a, b] = [column.value(first), column.value(second)];
      if (a == null || b == null) return (a == null) - (b == null);
      return sign * (typeof a === "number" ? a - b : naturally(a, b));
    });
  }

  const described = (row) => ({
    text: columns.map((column) => cellText(column, row)).join(" "),
    facts: [...columns.map((column) => `${keyOf(column)}=${cellText(column, row)}`), ...factsOf(row)],
  });
  const { controls, turnTo } = pager({
    name,
    size,
    find: (query) => sorted(matching(underNamesIn(query, rows), query, described)),
    show: (shown) =>
      fill(
        body,
        shown.map((row) => tableRow(columns, row, opener(row))),
      ),
  });
  const grid = element("table", {}, element("thead", {}, element("tr", {}, headers)), body);
  return [name && controls, block("scroll", grid)];
}
