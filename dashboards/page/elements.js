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

function command(text) {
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

function offer(select, items, nameOf, chosen, onChoice) {
  fill(
    select,
    items.map((item) => element("option", { selected: item === chosen }, nameOf(item))),
  );
  select.onchange = () => onChoice(items[select.selectedIndex]);
  return select;
}

/** A filter and a pager over `items()`. `show` gets those of the page at hand; `refresh` goes back to the first. */
function pager({ items, textOf, size, show }) {
  let page = 0;
  const filter = element("input", {
    type: "search",
    placeholder: "Filter by words or key=value",
    ariaLabel: "Filter",
  });
  const position = note("");
  const previous = element("button", { ariaLabel: "Previous page", onclick: () => turnTo(page - 1) }, "‹");
  const next = element("button", { ariaLabel: "Next page", onclick: () => turnTo(page + 1) }, "›");

  function turnTo(number) {
    // A `key=value` word matches whole, or m=16 would find m=1600 too.
    const typed = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const wanted = typed.map((word) => (/=\d+$/.test(word) ? ` ${word} ` : word));
    const matches = (item) => wanted.every((word) => ` ${textOf(item).toLowerCase()} `.includes(word));
    const kept = items().filter(matches);
    const [start, end] = [number * size, Math.min((number + 1) * size, kept.length)];
    page = number;
    previous.disabled = page === 0;
    next.disabled = end === kept.length;
    position.textContent = kept.length
      ? `${whole(start + 1)}–${whole(end)} of ${whole(kept.length)}`
      : "Nothing matches";
    show(kept.slice(start, end));
  }

  filter.oninput = () => turnTo(0);
  return { controls: block("controls", filter, position, previous, next), refresh: () => turnTo(0) };
}
