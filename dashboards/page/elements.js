"use strict";
// The page's building blocks. Strings only ever become text nodes, so nothing from a database is read as HTML.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  fill(made, ...children);
  return made;
}

/** Children may be nested in arrays, and those that are missing or false are left out. */
function fill(parent, ...children) {
  for (const drawn of parent.querySelectorAll(".js-plotly-plot")) Plotly.purge(drawn);
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

const block = (className, ...children) => element("div", { className }, ...children);
const answer = (text) => element("h2", {}, text);
const note = (text) => element("p", { className: "note" }, text);
const notice = (...children) => block("notice", ...children);
const toned = (text, tone) => element("span", { className: tone ?? "" }, text);
const card = (title, explanation, ...children) =>
  element("section", { className: "card" }, element("h3", {}, title), explanation && note(explanation), ...children);
const tile = (value, meaning, detail, tone) =>
  block("tile", element("b", { className: tone ?? "" }, value), block("", meaning), detail && note(detail));

/** Each entry is a sign, its colour and what it means. */
const legend = (...entries) =>
  block(
    "legend note",
    entries
      .filter(Boolean)
      .map(([sign, colour, meaning]) =>
        element("span", {}, element("span", { style: `color: ${colour}` }, sign), meaning),
      ),
  );

/** A command to copy, with the `--db` and `--import` that the report was made with. */
function command(...parts) {
  const text = [...parts, DATA.flags].filter(Boolean).join(" ");
  const code = element("code", {}, text);
  const button = element("button", {}, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // The browser keeps its clipboard from this page.
    }
  };
  return block("command", code, button);
}

/** Fills a select with items that have an `id` and a `name`. */
function offer(select, items, chosen, onChoice) {
  fill(
    select,
    items.map((item) => element("option", { value: item.id, selected: item === chosen }, item.name)),
  );
  select.onchange = () => onChoice(items[select.selectedIndex]);
  return select;
}

const picker = (label, ...offered) => element("label", {}, label, offer(element("select"), ...offered));
