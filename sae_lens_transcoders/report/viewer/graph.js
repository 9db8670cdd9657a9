// The graph's data, and what the other scripts share. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("graph-data").textContent);
const nodes = data.nodes.map((node) => ({ ...node, inputs: [], outputs: [] }));
const nodeOf = new Map(nodes.map((node) => [node.id, node]));
const targets = nodes.filter((node) => node.kind === "target");
const ranked = nodes.filter((node) => node.kind !== "target").sort((a, b) => b.influence - a.influence);

// The most influential first.
const edges = data.edges[2].map((weight, i) => {
  const edge = { source: nodes[data.edges[0][i]], target: nodes[data.edges[1][i]], weight };
  edge.source.outputs.push(edge);
  edge.target.inputs.push(edge);
  return edge;
});

const view = { nShown: data.nShown ?? Math.min(ranked.length, 80), selected: [], group: null, folded: new Set() };

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const mean = (items, of) => sum(items, of) / items.length;
const signed = (value) => (value < 0 ? "−" : "+") + Number(Math.abs(value).toPrecision(Math.abs(value) < 0.1 ? 2 : 3));
const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;
const direction = (value) => (value < 0 ? "down" : "up");
const counted = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const tokenAt = (position) => data.tokens[position].replaceAll("\n", "↵").trim() || "␣";

function clipped(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function curve(from, to) {
  const middle = (from.y + to.y) / 2;
  return `M${from.x},${from.y}C${from.x},${middle} ${to.x},${middle} ${to.x},${to.y}`;
}

function placeOf(node) {
  if (node.kind === "target") return node.probability === undefined ? "target" : `p = ${percent(node.probability)}`;
  if (node.kind === "input") return `input at position ${node.position}`;
  const what = node.kind === "error" ? `layer ${node.layer}` : `${node.layer}:${node.number}`;
  return `${what} at “${clipped(tokenAt(node.position), 20)}” (${node.position})`;
}

// The summed edges between some nodes and each other node, the strongest first.
function neighbours(members, side) {
  const totals = new Map();
  for (const edge of members.flatMap((node) => node[side])) {
    const other = side === "inputs" ? edge.source : edge.target;
    if (!members.includes(other)) totals.set(other, (totals.get(other) ?? 0) + edge.weight);
  }
  return [...totals].sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
}
