// Makes elements and their text. All that comes from the server is added as text, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clock = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");
const figure = (value) =>
  value?.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 }) ?? "–";
const duration = (ms) => (ms == null ? "–" : ms >= 1000 ? `${figure(ms / 1000)} s` : `${figure(ms)} ms`);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// What has not changed is left alone, so that it can be selected, and is not read aloud again.
function put(node, ...children) {
  const fresh = fill(node.cloneNode(), {}, children);
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

// Text in which `this` is code.
const prose = (text) => text.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));

function table(header, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, ...[cell].flat())));
  return html("table", {},
    html("thead", {}, ...(header ? [row("th", header)] : [])),
    html("tbody", {}, ...rows.map((cells) => row("td", cells))));
}

