// The summary: a box for each group and pinned node, with the summed edges between them.

const BOX = { width: 168, height: 56, gapX: 14, gapY: 34 };

function boxesOf() {
  const alone = [...notes.pinned].filter((node) => !groupOf(node));
  const boxes = [
    ...notes.groups.map((group) => ({ group, name: group.name, members: group.members })),
    ...alone.map((node) => ({ name: labelOf(node), members: [node] })),
  ];
  const height = (node) => (node.kind === "target" ? 1e6 : levelOf(node));
  for (const box of boxes) {
    const kinds = new Set(box.members.map((node) => node.kind));
    box.kind = kinds.size === 1 ? [...kinds][0] : "node";
    box.level = mean(box.members, height);
    box.position = mean(box.members, (node) => node.position);
  }
  return boxes.sort((a, b) => a.level - b.level);
}

// Each box's few strongest inputs, and its strongest output.
function linksOf(boxes) {
  const all = boxes.flatMap((to) => {
    const inputs = neighbours(to.members, "inputs");
    return boxes.filter((from) => from !== to).flatMap((from) => {
      const weight = sum(inputs.filter(([node]) => from.members.includes(node)), ([, one]) => one);
      const size = sum(to.members, (node) => sum(node.inputs, (edge) => Math.abs(edge.weight)));
      return weight ? [{ from, to, weight, share: Math.abs(weight) / size }] : [];
    });
  });
  all.sort((a, b) => b.share - a.share);
  const strongest = boxes.flatMap((box) => [
    ...all.filter((link) => link.to === box).slice(0, box.kind === "target" ? 4 : 2),
    ...all.filter((link) => link.from === box).slice(0, 1),
  ]);
  return [...new Set(strongest)];
}

// From the bottom up, a box takes the first row with room that is above the boxes that feed it.
function rowsOf(boxes, links, perRow) {
  const rows = [];
  for (const box of boxes) {
    const feeders = links.filter((link) => link.to === box && link.from.row !== undefined);
    const band = (one) => ({ input: 0, target: 2 })[one.kind] ?? 1;
    const isClosed = (row) => row && (row.length >= perRow || band(row[0]) !== band(box));
    box.row = Math.max(0, ...feeders.map((link) => link.from.row + 1));
    while (isClosed(rows[box.row])) box.row++;
    (rows[box.row] ??= []).push(box);
  }
  return rows.reverse().map((row) => row.sort((a, b) => a.position - b.position));
}

function captionOf({ kind, members }) {
  if (members.length === 1) return placeOf(members[0]);
  const layers = members.map((node) => node.layer), low = Math.min(...layers), high = Math.max(...layers);
  const places = new Set(members.map((node) => node.position));
  const where = places.size === 1 ? `“${tokenAt(members[0].position)}”` : counted(places.size, "token");
  return `${counted(members.length, kind)}, L${low}${high > low ? `–${high}` : ""}, at ${where}`;
}

const isSelected = (box) => (box.group ? box.group === view.group : view.selected.includes(box.members[0]));

function drawBox(box, width) {
  const selectGroup = (event) => {
    if (event.shiftKey) select([...new Set([...view.selected, ...box.members])]);
    else select(box.members, box.group);
    drawAll();
  };
  return html(
    "button",
    {
      class: `box ${box.kind} ${direction(sum(box.members, (node) => node.effect))}${isSelected(box) ? " selected" : ""}`,
      style: `left:${box.x - width / 2}px;top:${box.y}px;width:${width}px;height:${BOX.height}px`,
      title: `${box.name}\n${captionOf(box)}`,
      onclick: box.group ? selectGroup : (event) => clickNode(box.members[0], event),
    },
    html("b", {}, box.name),
    html("small", {}, captionOf(box)),
  );
}

function drawSummary() {
  const place = byId("summary"), available = place.clientWidth, boxes = boxesOf(), links = linksOf(boxes);
  const perRow = Math.max(2, Math.floor(available / (BOX.width + BOX.gapX)));
  const rows = rowsOf(boxes, links, perRow), width = Math.min(BOX.width + 24, available / perRow - BOX.gapX);
  rows.forEach((row, i) =>
    row.forEach((box, j) => Object.assign(box, { x: (available * (j + 0.5)) / row.length, y: i * (BOX.height + BOX.gapY) })),
  );
  const height = Math.max(0, rows.length * (BOX.height + BOX.gapY) - BOX.gapY), largest = Math.max(...links.map((link) => link.share));
  const chosen = boxes.filter(isSelected); // only their edges stand out, since others pass behind boxes
  const lines = links.map(({ from, to, weight, share }) =>
    svg(
      "path",
      {
        class: `edge ${direction(weight)}`,
        d: from.y > to.y ? curve(from, { x: to.x, y: to.y + BOX.height }) : curve({ x: from.x, y: from.y + BOX.height }, to),
        "stroke-width": 1 + 4 * Math.sqrt(share / largest),
        "stroke-dasharray": from.y > to.y ? false : "6 4",
        opacity: !chosen.length ? 0.45 : chosen.includes(from) || chosen.includes(to) ? 0.85 : 0.06,
      },
      svg("title", {}, `${from.name} ⇒ ${to.name}: ${signed(weight)}`),
    ),
  );
  place.replaceChildren(svg("svg", { width: available, height }, lines), ...boxes.map((box) => drawBox(box, width)));
}
