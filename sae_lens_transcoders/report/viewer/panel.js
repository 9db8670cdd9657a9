// The panel: what is selected, its card and its strongest edges, and the controls that annotate it.

const N_EDGES = 6;

const action = (text, act) => html("button", { onclick: () => (act(), changed()) }, text);

// Typing redraws all but the panel, which would lose the cursor.
function titleField(value, rename) {
  const oninput = (event) => (rename(event.target.value.trim()), changed(drawPictures));
  return html("input", { class: "name", value, "aria-label": "Name", title: "Edit to rename", oninput });
}

function nodeList(title, entries) {
  const rows = entries.map(([node, weight]) =>
    html(
      "button",
      { class: "row", onclick: (event) => clickNode(node, event) },
      html("b", { class: direction(weight) }, signed(weight)),
      html("span", {}, labelOf(node), " ", html("small", {}, placeOf(node))),
    ),
  );
  return rows.length ? html("div", { class: "list" }, html("h3", {}, title), rows) : null;
}

const edgeLists = (members) => [
  nodeList("Strongest inputs", neighbours(members, "inputs").slice(0, N_EDGES)),
  nodeList("Strongest outputs", neighbours(members, "outputs").slice(0, N_EDGES)),
];

const cardOf = (node) => node.kind === "feature" && byId(`card-${node.layer}-${node.number}`)?.content.cloneNode(true);

function groupChooser(node) {
  const own = groupOf(node), names = ["No group", "New group", ...notes.groups.map((group) => clipped(group.name, 30))];
  const onchange = ({ target: { selectedIndex } }) => {
    if (selectedIndex === 1) newGroup([node]);
    else moveTo(notes.groups[selectedIndex - 2], [node]);
    changed();
  };
  const chosen = own ? notes.groups.indexOf(own) + 2 : 0;
  return html("select", { "aria-label": "Group", onchange }, names.map((name, i) => html("option", { selected: i === chosen }, name)));
}

function nodePanel(node) {
  const rename = (name) => (name && name !== node.label ? notes.names.set(node.id, name) : notes.names.delete(node.id));
  const size = { feature: "activation", target: "value" }[node.kind] ?? "norm";
  const facts = [placeOf(node), `${size} ${Number(node.activation.toPrecision(3))}`];
  if (node.kind !== "target") facts.push(`influence ${percent(node.influence)}`, `effect on the target ${signed(node.effect)}`);
  const pin = action(notes.pinned.has(node) ? "Unpin" : "Pin", () => togglePin(node));
  return [
    titleField(labelOf(node), rename),
    html("p", {}, facts.join(" · ")),
    html("div", { class: "buttons" }, pin, node.kind !== "target" && groupChooser(node)),
    cardOf(node),
    edgeLists([node]),
  ];
}

function groupPanel(group) {
  const rename = (name) => (group.name = freeName(name || "Group", group));
  const ungroup = () => (group.members.forEach((node) => notes.pinned.add(node)), moveTo(null, group.members));
  const remove = () => (group.members.forEach((node) => notes.pinned.delete(node)), moveTo(null, group.members), select([]));
  const card = cardOf(group.members[0]);
  return [
    titleField(group.name, rename),
    html("div", { class: "buttons" }, action("Ungroup", ungroup), action("Remove", remove)),
    nodeList("Members, with their effects on the target", group.members.map((node) => [node, node.effect])),
    card && [html("h3", {}, "The first member's card"), card],
    edgeLists(group.members),
  ];
}

function selectionPanel(selected) {
  const members = selected.filter((node) => node.kind !== "target");
  return [
    html("h2", {}, `${counted(selected.length, "node")} selected`),
    members.length && html("div", { class: "buttons" }, action("Group", () => newGroup(members))),
    nodeList("With their effects on the target", members.map((node) => [node, node.effect])),
  ];
}

function drawPanel() {
  const { selected, group } = view, panel = byId("panel");
  const close = html("button", { class: "close", "aria-label": "Close", onclick: () => (select([]), drawAll()) }, "×");
  let parts = [byId("help").content.cloneNode(true)];
  if (group) parts = [close, ...groupPanel(group)];
  else if (selected.length) parts = [close, ...(selected.length > 1 ? selectionPanel(selected) : nodePanel(selected[0]))];
  panel.replaceChildren();
  filled(panel, { class: selected.length ? "open" : "" }, parts).scrollTop = 0;
}
