// Start the page, and wire up its slider and its files.

function drawPictures() {
  drawSummary();
  drawMap();
}

function drawAll() {
  drawPictures();
  drawPanel();
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function savePage(blank) {
  const saved = JSON.stringify({ ...data, nShown: view.nShown, annotations: writtenAnnotations() });
  blank.querySelector("#graph-data").textContent = saved.replaceAll("<", "\\u003c");
  download("report.html", "text/html", `<!doctype html>\n${blank.outerHTML}`);
}

async function loadAnnotations(input) {
  const message = byId("message"), [file] = input.files;
  try {
    const saved = JSON.parse(await file.text());
    if (saved.graph !== data.graph) throw new Error("it holds no annotations for this prompt and target");
    if (saved.format_version > data.format_version) throw new Error("it is from a later version");
    readAnnotations(saved);
    message.hidden = true;
    changed();
  } catch (error) {
    Object.assign(message, { textContent: `Cannot load ${file.name}: ${error.message}.`, hidden: false });
  }
  input.value = "";
}

// What a reset replaced can be had back until the next edit.
function resetOrUndo() {
  const [current, wanted] = [writtenAnnotations(), view.beforeReset];
  readAnnotations(wanted ?? data.annotations);
  changed();
  setBeforeReset(wanted ? null : current);
}

function start() {
  const blank = document.documentElement.cloneNode(true); // before anything is drawn in it
  const scrollToEnd = () => (byId("scroller").scrollLeft = byId("scroller").scrollWidth);
  Object.assign(byId("prune"), { max: ranked.length, value: view.nShown });
  byId("prune").oninput = (event) => ((view.nShown = event.target.valueAsNumber), drawMap(), scrollToEnd());
  byId("save").onclick = () => download("annotations.json", "application/json", JSON.stringify(writtenAnnotations(), null, 1));
  byId("save-page").onclick = () => savePage(blank);
  byId("load").onclick = () => byId("file").click();
  byId("file").onchange = (event) => loadAnnotations(event.target);
  byId("reset").onclick = resetOrUndo;
  addEventListener("keydown", (event) => event.key === "Escape" && (select([]), drawAll()));
  addEventListener("resize", drawPictures);
  restoreAnnotations();
  drawAll();
  scrollToEnd();
}

document.addEventListener("readystatechange", start, { once: true });
