"use strict";
// A table that sorts, filters and pages.
// A column has a `title` and a `value`, and may have a `text` and a `tone` for that value, a `node` and a `className`.

const textColumn = (title, value, more) => ({ title, value, className: "", ...more });
const wideColumn = (title, value, more) => textColumn(title, value, { className: "wide", ...more });
const numberColumn = (title, value, text = figure, tone) => ({ title, value, text, tone, className: "number" });
const configColumn = (title, configOf) =>
  textColumn(title, (row) => words(configOf(row)), { className: "wide config" });
const SUBJECT_COLUMNS = [
  textColumn("Operator", (row) => row.subject.op),
  wideColumn("Problem", (row) => row.subject.label),
];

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

/** `rows` come in their first order. `opener(row)` gives what a click on that row does, if anything. */
function table(columns, rows, { size = 12, filters = true, opener = () => null } = {}) {
  let sorted = rows;
  const body = element("tbody");
  const { controls, refresh } = pager({
    items: () => sorted,
    textOf: (row) => columns.map((column) => cellText(column, row)).join(" "),
    size,
    show: (shown) =>
      fill(
        body,
        shown.map((row) => tableRow(columns, row, opener(row))),
      ),
  });

  const headers = columns.map((column) => {
    const header = element("th", { className: column.className }, element("button", {}, column.title));
    header.onclick = () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((each) => each.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      sorted = [...rows].sort((first, second) => {
        const [a, b] = [column.value(first), column.value(second)];
        if (a == null || b == null) return (a == null) - (b == null);
        return sign * (typeof a === "number" ? a - b : naturally(a, b));
      });
      refresh();
    };
    return header;
  });

  refresh();
  const grid = element("table", {}, element("thead", {}, element("tr", {}, headers)), body);
  return [filters && controls, block("scroll", grid)];
}
