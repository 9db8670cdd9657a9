// Pins, groups and names. They are kept in the browser, and saved in the form that Python loads.

let notes;
// A page that was saved with other annotations starts from its own.
const storageKey = `sae_lens_transcoders ${data.graph} ${JSON.stringify(data.annotations)}`;

const labelOf = (node) => notes.names.get(node.id) ?? node.label;
const groupOf = (node) => notes.groups.find((group) => group.members.includes(node));

function readAnnotations(saved) {
  if (!(saved.pinned && saved.groups && saved.names)) throw new Error("it lacks its pins, groups or names");
  const find = (id) => {
    if (!nodeOf.has(id)) throw new Error(`this page has no node ${id}`);
    return nodeOf.get(id);
  };
  notes = {
    pinned: new Set(saved.pinned.map(find)),
    groups: saved.groups.map(([name, ids]) => ({ name: String(name), members: ids.map(find) })),
    names: new Map(Object.entries(saved.names).map(([id, name]) => [find(id).id, String(name)])),
  };
  select([]);
}

function writtenAnnotations() {
  return {
    format_version: data.format_version,
    graph: data.graph,
    pinned: [...notes.pinned].map((node) => node.id),
    groups: notes.groups.map((group) => [group.name, group.members.map((node) => node.id)]),
    names: Object.fromEntries(notes.names),
  };
}

function restoreAnnotations() {
  try {
    readAnnotations(JSON.parse(localStorage.getItem(storageKey)));
  } catch {
    readAnnotations(data.annotations); // nothing is stored, or a notebook's frame has no storage
  }
}

function setBeforeReset(annotations) {
  view.beforeReset = annotations;
  byId("reset").textContent = annotations ? "Undo reset" : "Reset";
}

function changed(parts = drawAll) {
  setBeforeReset(null);
  notes.groups = notes.groups.filter((group) => group.members.length);
  if (!notes.groups.includes(view.group)) view.group = null;
  try {
    localStorage.setItem(storageKey, JSON.stringify(writtenAnnotations()));
  } catch {
    // as above
  }
  parts();
}

function select(some, group = null) {
  Object.assign(view, { selected: some, group });
}

function togglePin(node) {
  if (!notes.pinned.delete(node)) notes.pinned.add(node);
}

// Python keeps groups by name, so no two have the same.
function freeName(wanted, own) {
  const isTaken = (name) => notes.groups.some((group) => group !== own && group.name === name);
  let name = wanted;
  for (let n = 2; isTaken(name); n++) name = `${wanted} (${n})`;
  return name;
}

function moveTo(group, members) {
  for (const other of notes.groups) other.members = other.members.filter((node) => !members.includes(node));
  group?.members.push(...members);
}

function newGroup(members) {
  const group = { name: "", members: [] };
  moveTo(group, members);
  notes.groups = [...notes.groups.filter((other) => other.members.length), group];
  group.name = freeName(labelOf(members[0]), group);
  select(group.members, group);
}

function clickNode(node, event) {
  const others = view.selected.filter((other) => other !== node);
  if (event.ctrlKey || event.metaKey) togglePin(node);
  else if (event.shiftKey) select(others.length < view.selected.length ? others : [...others, node]);
  else select([node]);
  (event.ctrlKey || event.metaKey ? changed : drawAll)();
}
