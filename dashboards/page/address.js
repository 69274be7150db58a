"use strict";
// The address holds all that the reader has chosen, as in #search?device=h200, so that Back, reload and links work.

function readAddress() {
  const [, view, query] = location.hash.match(/^#?([^?]*)\??(.*)/s);
  return { ...Object.fromEntries(new URLSearchParams(query)), view };
}

function addressWith(changes) {
  const { view, ...choices } = { ...readAddress(), ...changes };
  const query = String(new URLSearchParams(Object.entries(choices).filter(([, value]) => value)));
  return `#${view}${query && `?${query}`}`;
}

/** For a choice that is no step in the history, and whose control redraws what it must. */
const amendAddress = (changes) => history.replaceState(null, "", addressWith(changes));

/** One part of the address, as a `value` to read and set. */
function remembered(key) {
  let value = readAddress()[key] ?? "";
  return {
    get value() {
      return value;
    },
    set value(changed) {
      if (changed !== value) amendAddress({ [key]: (value = changed) });
    },
  };
}

/** Tables keep their filter and order, but their rows may be others now, so they start at their first page. */
function go(changes) {
  const pages = Object.keys(readAddress()).filter((key) => key.endsWith(".page"));
  history.pushState(null, "", addressWith({ ...Object.fromEntries(pages.map((key) => [key, ""])), ...changes }));
  render();
  if (changes.view) scrollTo(0, 0);
}

/** What shows a row's problem, if it has one. A row that is itself a search names its run. */
function opener({ subject, device = chosenDevice(), finalists, run }) {
  if (!subject || subject.isModel) return null;
  const problem = { problem: titleOf(subject), run: finalists && run.id, "problems.open": "", "trials.filter": "" };
  return () => go({ view: "search", device: device.id, ...problem });
}
