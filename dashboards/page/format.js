"use strict";
// Numbers as text, and the few statistics that the views share.

const whole = (value) => Math.round(value).toLocaleString("en-US");
const figure = (value) => (value >= 100 ? whole(value) : value < 0.001 ? "<0.001" : value.toPrecision(3));
const micros = (us) => `${figure(us)} µs`;
const times = (ratio) => `${ratio < 0.1 ? ratio.toPrecision(2) : ratio.toFixed(ratio < 10 ? 2 : 1)}×`;
const percent = (share) => `${whole(share * 100)}%`;
const signedPercent = (share) => `${share < 0 ? "−" : "+"}${Math.abs(share * 100).toFixed(1)}%`;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const wordList = (fields) => Object.entries(fields).map(([key, value]) => `${key}=${value}`);
const words = (fields) => wordList(fields).join(" ");
const sameConfig = (a, b) => Boolean(a && b) && Object.keys({ ...a, ...b }).every((knob) => a[knob] === b[knob]);
const titleOf = (subject) => `${subject.op} ${subject.label}`;
const naturally = new Intl.Collator("en", { numeric: true }).compare;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const geometricMean = (values) => Math.exp(sum(values.map(Math.log)) / values.length);
const median = (values) => {
  const sorted = [...values].sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
};
const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
const leastBy = (items, measure) =>
  items.reduce((best, item) => (measure(item) < measure(best) ? item : best), items[0]);
const sortedBy = (items, measure) => items.toSorted((a, b) => measure(a) - measure(b));
const byTime = (rows) => sortedBy(rows, (row) => row.us ?? Number.MAX_VALUE);
const { groupBy } = Map;

const shellWord = (text) => (/^[\w.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
