// The graph by token and layer. A folded span is one column, and so is a run of tokens without nodes.

const SHORT_PROMPT = 40, MAX_DRAWN_EDGES = 250, MAX_LABELS = 30;
const ROW = 42, STEP = 13, MAX_COLUMN = 260, TOP = 34, TOKENS_HEIGHT = 84, CHARACTER = 6.1;

const hasSpans = data.spans.length > 1;
if (data.tokens.length > SHORT_PROMPT) data.spans.slice(0, -2).forEach((span) => view.folded.add(span));

const levelOf = (node) => (node.kind === "input" ? -1 : node.layer);
const levels = [...new Set(ranked.map(levelOf))].sort((a, b) => b - a);
const rowY = (level) => TOP + ROW * (levels.indexOf(level) + 1.3);

function shownNodes() {
  const annotated = [...notes.pinned, ...view.selected];
  return [...new Set([...ranked.slice(0, view.nShown), ...annotated])].filter((node) => node.kind !== "target");
}

function columnsOf(span, occupied) {
  if (view.folded.has(span)) return [{ ...span, span, text: "" }];
  const columns = [];
  for (let at = span.start; at < span.end; at++) {
    const isGap = data.tokens.length > SHORT_PROMPT && ![at - 1, at, at + 1].some((near) => occupied.has(near));
    const last = columns.at(-1);
    if (isGap && last?.isGap) Object.assign(last, { end: at + 1, text: `… ${at + 1 - last.start} tokens` });
    else columns.push({ start: at, end: at + 1, span, isGap, text: tokenAt(at) });
  }
  return columns;
}

// Gives the columns, each with its place, and a map from node to point.
function layOut(shown, available) {
  const occupied = new Set(shown.map((node) => node.position));
  const columns = data.spans.flatMap((span) => columnsOf(span, occupied));
  for (const column of columns) {
    const own = shown.filter((node) => column.start <= node.position && node.position < column.end);
    column.cells = levels.map((level) => own.filter((node) => levelOf(node) === level));
    const crowd = Math.max(0, ...column.cells.map((cell) => cell.length));
    column.width = Math.max(view.folded.has(column.span) ? 96 : 18, Math.min(view.folded.has(column.span) ? MAX_COLUMN / 2 : MAX_COLUMN, STEP * crowd + 8));
  }
  const margin = 36, stretch = Math.max(1, (available - margin - 8) / sum(columns, (column) => column.width));
  const points = new Map();
  let x = margin;
  for (const column of columns) {
    Object.assign(column, { x, width: column.width * stretch });
    for (const cell of column.cells) {
      const step = Math.min(2 * STEP, (column.width - 8) / cell.length);
      cell.sort((a, b) => a.position - b.position).forEach((node, i) => {
        points.set(node, { x: x + column.width / 2 + step * (i - (cell.length - 1) / 2), y: rowY(levelOf(node)) });
      });
    }
    x += column.width;
  }
  const apart = Math.min(110, (x - 60) / targets.length);
  targets.forEach((node, i) => points.set(node, { x: x - 40 - apart * i, y: TOP }));
  return { columns, points, width: x + 8 };
}

const radiusOf = (node) => (node.kind === "target" ? 7 : 3 + 6 * Math.sqrt(node.influence / (ranked[0].influence || 1)));

function drawNode(node, { x, y }) {
  const r = radiusOf(node);
  const outline = {
    feature: `M${-r},0a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`,
    error: `M${-r},0L0,${-r}L${r},0L0,${r}Z`,
  }[node.kind] ?? `M${-r * 0.8},${-r * 0.8}h${r * 1.6}v${r * 1.6}h${-r * 1.6}Z`;
  const marks = [node.kind, direction(node.effect), view.selected.includes(node) && "selected"];
  return svg(
    "g",
    {
      class: ["node", ...marks, (notes.pinned.has(node) || groupOf(node)) && "pinned"].filter(Boolean).join(" "),
      transform: `translate(${x},${y})`,
      "data-node": node.id,
      onclick: (event) => clickNode(node, event),
    },
    svg("title", {}, `${labelOf(node)}\n${placeOf(node)}`),
    svg("circle", { r: 6.5 }),
    svg("path", { d: outline }),
  );
}

function drawEdges(points) {
  const isOwn = (edge) => view.selected.includes(edge.source) || view.selected.includes(edge.target);
  const visible = edges.filter((edge) => points.has(edge.source) && points.has(edge.target));
  const drawn = view.selected.length ? visible.filter(isOwn).slice(0, 40) : visible.slice(0, MAX_DRAWN_EDGES);
  // They are in the order of influence, so an edge's rank sets its look.
  return drawn.map((edge, rank) =>
    svg("path", {
      class: `edge ${direction(edge.weight)}`,
      d: curve(points.get(edge.source), points.get(edge.target)),
      "stroke-width": 0.5 + 2.5 / (1 + rank / 6),
      opacity: (view.selected.length ? 0.25 : 0.08) + 0.4 / (1 + rank / 12),
    }),
  );
}

// As many labels as fit, the most important first. They sit between the rows, clear of the nodes.
function drawLabels(shown, points, width) {
  const taken = [], labels = [];
  for (const node of new Set([...view.selected, ...targets, ...shown.filter((one) => one.kind === "feature")])) {
    const text = clipped(labelOf(node), 26), half = (CHARACTER * [...text].length) / 2 + 4, { y } = points.get(node);
    const x = Math.max(half, Math.min(width - half, points.get(node).x));
    if (labels.length >= MAX_LABELS) break;
    if (taken.some((other) => other.y === y && Math.abs(other.x - x) < other.half + half)) continue;
    taken.push({ x, y, half });
    labels.push(svg("text", { class: "label", x, y: y - radiusOf(node) - 4 }, text));
  }
  return labels;
}

function drawAxis(columns, top) {
  const parts = columns.flatMap((column, i) => [
    i % 2 && svg("rect", { class: "stripe", x: column.x, y: TOP + 16, width: column.width, height: top - TOP - 16 }),
    svg(
      "text",
      { class: column.isGap ? "token gap" : "token", transform: `translate(${column.x + column.width / 2 + 3},${top + 10}) rotate(-50)` },
      clipped(column.text, 14),
    ),
  ]);
  for (const span of hasSpans ? data.spans : []) {
    const own = columns.filter((column) => column.span === span), width = sum(own, (column) => column.width) - 2;
    const isFolded = view.folded.has(span), name = span.name.replace("schema of ", "");
    const toggle = () => (view.folded[isFolded ? "delete" : "add"](span), drawMap());
    parts.push(
      svg(
        "g",
        { class: "fold", transform: `translate(${own[0].x},${top + (isFolded ? 4 : TOKENS_HEIGHT)})`, onclick: toggle },
        svg("title", {}, `${span.name}, ${counted(span.end - span.start, "token")}. Click to ${isFolded ? "unfold" : "fold"}.`),
        svg("rect", { width, height: 20, rx: 4 }),
        svg("text", { x: 5, y: 14 }, clipped(`${isFolded ? "+" : "−"} ${name}`, Math.max(2, Math.floor((width - 6) / CHARACTER)))),
      ),
    );
  }
  return parts;
}

function drawMap() {
  const shown = shownNodes(), { columns, points, width } = layOut(shown, byId("scroller").clientWidth);
  const bottom = TOP + ROW * (levels.length + 0.8), height = bottom + TOKENS_HEIGHT + (hasSpans ? 24 : 0);
  const layers = [...drawAxis(columns, bottom), ...drawEdges(points), ...drawLabels(shown, points, width)];
  byId("map").replaceChildren();
  filled(byId("map"), { width, height }, [layers, [...points].reverse().map((pair) => drawNode(...pair))]);
  byId("layers").replaceChildren();
  const names = levels.map((level) => svg("text", { x: 32, y: rowY(level) + 4 }, level < 0 ? "input" : `L${level}`));
  filled(byId("layers"), { width: 36, height }, names);
  const share = sum(ranked.slice(0, view.nShown), (node) => node.influence);
  byId("shown").textContent = `${view.nShown} of ${ranked.length} nodes, ${Math.round(100 * share)}% of the influence`;
}
