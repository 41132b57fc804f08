// Makes the panes, and gives the keys their meanings. It follows panes.js and listing.js in one script.

function widen(section) {
  for (const other of all("main > section")) {
    const isOpen = other.classList.toggle("wide-open", other === section && !other.classList.contains("wide-open"));
    other.querySelector(".widen").ariaPressed = isOpen;
  }
  section?.querySelector(".body:not([hidden])").focus();
  graph.fit(0.72);
  for (const pane of [graph, listing]) pane.light(false);
}

function switchTheme() {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
  listing.drawMap();
}

const source = new Source(byId("source"));
const graph = new Graph(byId("graph"));
const table = new Table(byId("kernels"));
const listing = new Listing(byId("listing"));

const KEYS = {
  "[": () => listing.turn(-1),
  "]": () => listing.turn(1),
  n: () => listing.jump(1),
  p: () => listing.jump(-1),
  o: () => listing.filter(),
  "/": () => byId("find").select(),
  g: () => graph.toggle(),
  "+": () => graph.zoom(1.25),
  "=": () => graph.zoom(1.25),
  "-": () => graph.zoom(0.8),
  0: () => graph.fit(0),
  e: () => table.show(byId("kernels").hidden ? "kernels" : "explanation"),
  t: switchTheme,
  "?": () => byId("help").showModal(),
  Escape: () => (document.querySelector(".wide-open") ? widen(null) : selection.set([], null)),
};
all("main > section").forEach((section, number) => {
  section.querySelector(".widen").onclick = KEYS[number + 1] = () => widen(section);
});
byId("theme").onclick = switchTheme;
byId("help-button").onclick = KEYS["?"];
document.addEventListener("keydown", (event) => {
  if (event.target === byId("find")) {
    if (event.key === "Escape") listing.pane.focus();
  } else if (Object.hasOwn(KEYS, event.key) && !event.metaKey && event.ctrlKey === event.altKey && !byId("help").open) {
    event.preventDefault();
    KEYS[event.key]();
  }
});

graph.show(data.graph);
listing.show(data.stages.findIndex((stage) => stage.name === "fused"));
source.light(false);
