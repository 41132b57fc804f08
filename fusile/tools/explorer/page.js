"use strict";
// Four panes share one selection, which is a set of the ids of source lines. Text only ever enters as text nodes.

const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const linesOf = (element) => (element.dataset.lines || "").split(" ").filter(Boolean).map(Number);
const data = JSON.parse(byId("data").textContent);

function make(tag, className, text) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  if (text !== undefined) element.textContent = text;
  return element;
}

/** Scroll `pane` so that `element` is in its middle, unless it can be seen already. */
function reveal(pane, element, across = false) {
  if (!element) return;
  const outer = pane.getBoundingClientRect();
  const inner = element.getBoundingClientRect();
  const height = Math.min(inner.height, outer.height - 60);
  if (inner.top < outer.top + 26 || inner.top + height > outer.bottom) {
    pane.scrollTop += inner.top + height / 2 - (outer.top + outer.height / 2);
  }
  if (across && (inner.left < outer.left || inner.right > outer.right)) {
    pane.scrollLeft += inner.left + inner.width / 2 - (outer.left + outer.width / 2);
  }
}

/** How far an arrow key, Home or End moves a cursor. */
function stepOf(event) {
  return { ArrowDown: 1, ArrowUp: -1, Home: -Infinity, End: Infinity }[event.key];
}

const selection = {
  lines: new Set(),
  /** The kernel that was chosen, as its row of the table, if that is how the lines were. */
  kernel: null,

  set(lines, origin, { adds = false, kernel = null } = {}) {
    this.lines = new Set([...(adds ? this.lines : []), ...lines]);
    this.kernel = kernel;
    for (const pane of [source, graph, listing, table]) pane.light(pane === origin);
  },

  touches(lines) {
    return lines.some((line) => this.lines.has(line));
  },
};

/** A pane of elements with `data-lines`, of which a click or the arrow keys choose one. */
class Chooser {
  constructor(pane) {
    this.pane = pane;
    this.cursor = null;
    pane.addEventListener("click", (event) => {
      const element = event.target.closest("[data-lines], [data-launch]");
      if (element) this.choose(element, event.shiftKey);
    });
    pane.addEventListener("keydown", (event) => {
      const step = stepOf(event);
      if (step === undefined || !this.items().length) return;
      event.preventDefault();
      const items = this.items();
      const at = items.indexOf(this.cursor ?? items.find((item) => item.classList.contains("lit")));
      this.choose(items[clamp(at + step, 0, items.length - 1)], event.shiftKey);
      this.reveal(this.cursor);
    });
  }

  items() {
    return all("[data-lines]", this.pane);
  }

  isLit(element) {
    return selection.touches(linesOf(element));
  }

  choose(element, adds) {
    this.moveCursor(element);
    selection.set(linesOf(element), this, { adds, kernel: table.rowOf(element.dataset.launch) });
  }

  moveCursor(element) {
    this.cursor?.classList.remove("cursor");
    element?.classList.add("cursor");
    this.cursor = element;
  }

  light(isOrigin) {
    if (!isOrigin) {
      const launch = selection.kernel?.dataset.launch;
      this.moveCursor(launch ? this.pane.querySelector(`[data-launch="${launch}"]`) : null);
    }
    for (const element of this.items()) element.classList.toggle("lit", this.isLit(element));
    if (!isOrigin) this.reveal(this.cursor ?? this.pane.querySelector(".op.lit") ?? this.pane.querySelector(".lit"));
  }

  reveal(element) {
    reveal(this.pane, element);
  }
}

class Source extends Chooser {
  /** A line that calls a helper stands for the helper's lines too, but is not lit by them. */
  isLit(element) {
    return element === this.cursor || selection.lines.has(Number(element.dataset.id));
  }

  light(isOrigin) {
    super.light(isOrigin);
    const items = this.items();
    items.forEach((item, number) => {
      item.id = `line-${number}`;
      item.setAttribute("aria-selected", item.classList.contains("lit"));
    });
    this.pane.setAttribute("aria-activedescendant", this.cursor?.id ?? "");
    const lit = all(".lit", this.pane);
    const others = lit.length > 1 ? ` and ${lit.length - 1} more` : "";
    const place = (this.cursor ?? lit[0])?.dataset.place;
    byId("status").textContent = place ? place + others : "Select a line to follow it through the compiler";
  }
}

class Graph extends Chooser {
  constructor(pane) {
    super(pane);
    this.drawings = {};
    for (const button of all("#graph-levels button")) button.onclick = () => this.show(button.dataset.level);
    byId("zoom-in").onclick = () => this.zoom(1.25);
    byId("zoom-out").onclick = () => this.zoom(0.8);
    byId("zoom-fit").onclick = () => this.fit(0);
    pane.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    pane.addEventListener("pointermove", (event) => this.drag(event));
  }

  show(level) {
    this.drawings[level] ??= document.importNode(byId(`graph-${level}`).content.firstElementChild, true);
    this.svg = this.drawings[level];
    this.pane.dataset.level = level;
    this.pane.replaceChildren(this.svg);
    for (const button of all("#graph-levels button")) button.ariaPressed = button.dataset.level === level;
    this.fit(0.72);
    this.light(false);
  }

  toggle() {
    this.show(this.pane.dataset.level === "ops" ? "kernels" : "ops");
  }

  /** Show all of it, but at no less than the scale `least`, below which the text cannot be read. */
  fit(least) {
    const { width, height } = this.svg.viewBox.baseVal;
    const whole = Math.min((this.pane.clientWidth - 14) / width, (this.pane.clientHeight - 14) / height);
    this.resize(clamp(whole, Math.max(least, 0.005), 1.15));
    this.pane.scrollTo(0, 0);
    reveal(this.pane, this.svg.querySelector(".kernel"), true);
  }

  resize(scale) {
    const { width, height } = this.svg.viewBox.baseVal;
    this.scale = scale;
    this.svg.style.width = `${width * scale}px`;
    this.svg.style.height = `${height * scale}px`;
  }

  /** The point under `pointer`, or else in the middle, stays where it is. */
  zoom(factor, pointer) {
    const outer = this.pane.getBoundingClientRect();
    const x = pointer?.clientX ?? outer.left + outer.width / 2;
    const y = pointer?.clientY ?? outer.top + outer.height / 2;
    const before = this.svg.getBoundingClientRect();
    this.resize(clamp(this.scale * factor, 0.005, 3));
    const after = this.svg.getBoundingClientRect();
    this.pane.scrollBy(
      after.left + ((x - before.left) / before.width) * after.width - x,
      after.top + ((y - before.top) / before.height) * after.height - y,
    );
  }

  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    this.zoom(Math.exp(-clamp(event.deltaY, -40, 40) / 150), event);
  }

  /** A captured pointer sends the click that ends a drag to the pane, so it chooses nothing. */
  drag(event) {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    if (Math.hypot(event.movementX, event.movementY) > 2) this.pane.setPointerCapture(event.pointerId);
    if (this.pane.hasPointerCapture(event.pointerId)) this.pane.scrollBy(-event.movementX, -event.movementY);
  }

  reveal(element) {
    reveal(this.pane, element, true);
  }
}

class Table extends Chooser {
  constructor(pane) {
    super(pane);
    this.rows = all("tbody tr", pane);
    const isTimed = pane.querySelector("table").dataset.timed === "true";
    for (const heading of all(isTimed ? ".untimed" : ".timed", pane)) heading.remove();
    for (const heading of all("th", pane)) heading.firstElementChild.onclick = () => this.sort(heading);
    for (const button of all("#kernel-views button")) button.onclick = () => this.show(button.dataset.view);
  }

  rowOf(launch) {
    return this.rows[launch] ?? null;
  }

  show(view) {
    for (const button of all("#kernel-views button")) {
      button.ariaPressed = button.dataset.view === view;
      byId(button.dataset.view).hidden = button.dataset.view !== view;
    }
  }

  sort(heading) {
    const falls = heading.ariaSort ? heading.ariaSort === "ascending" : heading.classList.contains("figure");
    for (const other of all("th", this.pane)) other.ariaSort = null;
    heading.ariaSort = falls ? "descending" : "ascending";
    const compare = (a, b) =>
      "order" in a.dataset ? a.dataset.order - b.dataset.order : a.textContent.localeCompare(b.textContent);
    const column = heading.cellIndex;
    const sorted = [...this.rows].sort((a, b) => compare(a.cells[column], b.cells[column]) * (falls ? -1 : 1));
    this.pane.querySelector("tbody").append(...sorted);
  }
}

const NUMBER = /(?<![\w.$])-?(?:0[xf][\dA-Fa-f]+|\d+(?:\.\d*)?(?:e[+-]?\d+)?)\b/;
const STRING = /"(?:[^"\\]|\\.)*"/;
/** By class. The first that matches wins. */
const IR_TOKENS = {
  comment: /\/\/.*|(?:^|(?<=\s))[;#] .*|^#.*/,
  keyword: /"(?:fusile|tile)\.\w+"|\b(?:func|scf|cf|arith|math|vector|llvm|ub|ttn?g?|amdg|gpu)\.[\w.]+|^\t[a-z][\w.]*|(?<=^ +(?:%\S+ = )?)[a-z]+\b|^de(?:fine|clare)/,
  string: STRING,
  value: /%[\w.#]+|\b[vsa](?:\d+\b|\[\d+:\d+\])/,
  symbol: /@[\w.]+|^[\w.$]+:|\^\w+/,
  type: /\b(?:tensor|vector|memref)<[^>]*>+|<\d+ x \w+>|![a-z][\w.]+|\b(?:u?i\d+|b?f\d+|index|ptr|float|double)\b/,
  number: NUMBER,
};
const PYTHON_TOKENS = {
  comment: /#.*/,
  string: STRING,
  keyword: /\b(?:def|for|in|if|else|elif|while|return|import|from|as|and|or|not)\b/,
  type: /\btl\.\w+|@[\w.]+/,
  symbol: /(?<=def )\w+/,
  number: NUMBER,
};

function colourer(tokens) {
  const classes = Object.keys(tokens);
  const pattern = new RegExp(Object.values(tokens).map((token) => `(${token.source})`).join("|"), "g");
  return (text) => {
    const code = make("code");
    let end = 0;
    for (const match of text.matchAll(pattern)) {
      const number = match.findIndex((group, at) => at > 0 && group !== undefined) - 1;
      code.append(text.slice(end, match.index), make("span", classes[number], match[0]));
      end = match.index + match[0].length;
    }
    code.append(text.slice(end));
    return code;
  };
}

const ROW_HEIGHT = 18;
/** A stage with more rows has only those near the window in the document. */
const FEW_ROWS = 400;
const SPARE_ROWS = 40;

/** The text of one stage. Rows go by their number in the stage, and places by their number among those shown. */
class Listing {
  constructor(pane) {
    Object.assign(this, { pane, rows: [], marks: [], shown: [], litMarks: [], cursor: -1, isFiltered: false });
    this.tabs = data.stages.map((stage, number) => {
      const tab = make("button", "", stage.name);
      Object.assign(tab, { id: `stage-${stage.name}`, role: "tab", onclick: () => this.show(number) });
      tab.append(make("small"));
      return tab;
    });
    byId("stages").append(...this.tabs);
    byId("stages").addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) this.turn(step).focus();
    });
    byId("next").onclick = () => this.jump(1);
    byId("previous").onclick = () => this.jump(-1);
    byId("only-lit").onclick = () => this.filter();
    byId("find").oninput = () => this.find(0);
    byId("find").addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.find(event.shiftKey ? -1 : 1);
    });
    byId("map").onclick = (event) => this.centre((event.offsetY / event.target.clientHeight) * this.shown.length);
    pane.addEventListener("scroll", () => this.draw(false));
    pane.addEventListener("click", (event) => {
      const line = event.target.closest("[data-lines]");
      if (line && (event.shiftKey || getSelection().isCollapsed)) this.choose(Number(line.dataset.row), event.shiftKey);
    });
    pane.addEventListener("keydown", (event) => this.move(event));
    new ResizeObserver(() => this.draw(false)).observe(pane);
  }

  async show(number) {
    const stage = data.stages[(this.number = number)];
    this.tabs.forEach((tab, at) => Object.assign(tab, { ariaSelected: at === number, tabIndex: at === number ? 0 : -1 }));
    this.pane.ariaBusy = true;
    stage.body ??= await unpack(stage.packed);
    if (this.number !== number) return;
    stage.rows ??= stage.body.text.split("\n");
    Object.assign(this, { rows: stage.rows, marks: stage.body.marks, cursor: -1 });
    this.colour = colourer(stage.name === "triton" ? PYTHON_TOKENS : IR_TOKENS);
    this.pane.setAttribute("aria-labelledby", this.tabs[number].id);
    this.pane.style.setProperty("--digits", String(this.rows.length).length);
    this.pane.scrollTo(0, 0);
    this.light(false);
    this.pane.ariaBusy = false;
  }

  /** Show the stage before or after, and give its tab. */
  turn(step) {
    this.show(clamp(this.number + step, 0, this.tabs.length - 1));
    return this.tabs[this.number];
  }

  isLit(row) {
    return this.litMarks[this.marks[row]] ?? false;
  }

  light(isOrigin) {
    this.litMarks = data.marks.map((lines) => selection.touches(lines));
    data.stages.forEach((stage, number) => {
      const counts = Object.entries(stage.counts).filter(([mark]) => !selection.lines.size || this.litMarks[mark]);
      const total = counts.reduce((sum, [, count]) => sum + count, 0);
      const badge = this.tabs[number].lastChild;
      badge.textContent = total.toLocaleString("en");
      badge.className = selection.lines.size && total ? "lit" : "";
    });
    const rows = [...this.rows.keys()];
    const lit = rows.filter((row) => this.isLit(row));
    this.shown = this.isFiltered && selection.lines.size ? lit : rows;
    byId("extent").style.height = `${(this.shown.length + 1) * ROW_HEIGHT}px`;
    const counted = `${lit.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows lit`;
    const none = "No row: it was folded away, or merged with an equal op";
    this.summary = !selection.lines.size ? `${rows.length.toLocaleString("en")} rows` : lit.length ? counted : none;
    byId("position").textContent = this.summary;
    if (!isOrigin) {
      this.cursor = -1;
      this.reveal(this.firstLit(lit));
    } else if (this.isFiltered) this.reveal(this.cursor);
    this.draw(true);
    this.drawMap();
  }

  /** In the chosen kernel's own function, if one was chosen. The launch plan has few of a line's rows, so comes last. */
  firstLit(lit) {
    const name = selection.kernel?.cells[0].textContent ?? "kernel\\d+";
    const opening = new RegExp(`(?:func|^def|^define|\\.entry) .*\\b${name}\\w*?(?<!${name}\\d+)\\(|^${name}:`);
    const start = lit.length ? this.rows.findIndex((row) => opening.test(row)) : 0;
    return lit.find((row) => row > start) ?? lit[0] ?? -1;
  }

  draw(hasChanged) {
    const { scrollTop, clientHeight } = this.pane;
    const spare = this.shown.length <= FEW_ROWS ? FEW_ROWS : SPARE_ROWS;
    const top = Math.floor(scrollTop / ROW_HEIGHT);
    const bottom = Math.min(Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT), this.shown.length);
    if (!hasChanged && this.first <= top && bottom <= this.last) return;
    [this.first, this.last] = [Math.max(top - spare, 0), bottom + spare];
    byId("rows").style.top = `${this.first * ROW_HEIGHT}px`;
    byId("rows").replaceChildren(...this.shown.slice(this.first, this.last).map((row) => this.element(row)));
  }

  element(row) {
    const line = make("div", `line${this.isLit(row) ? " lit" : ""}${row === this.cursor ? " cursor" : ""}`);
    line.dataset.row = row;
    if (this.marks[row]) line.dataset.lines = data.marks[this.marks[row]].join(" ");
    line.append(make("b", "", row + 1), this.colour(this.rows[row]));
    return line;
  }

  drawMap() {
    const map = byId("map");
    map.height = map.clientHeight;
    const pen = map.getContext("2d");
    const scale = Math.min(map.height / this.shown.length, ROW_HEIGHT);
    const tops = new Set();
    this.shown.forEach((row, place) => this.isLit(row) && tops.add(Math.floor(place * scale)));
    pen.fillStyle = getComputedStyle(map).color;
    for (const top of tops) pen.fillRect(0, top, 1, Math.max(Math.ceil(scale), 2));
  }

  centre(place) {
    this.pane.scrollTop = place * ROW_HEIGHT - this.pane.clientHeight / 3;
  }

  reveal(row) {
    const place = this.shown.indexOf(row);
    const top = place * ROW_HEIGHT - this.pane.scrollTop;
    if (place >= 0 && (top < 0 || top > this.pane.clientHeight - 3 * ROW_HEIGHT)) this.centre(place);
  }

  choose(row, adds) {
    this.cursor = row;
    selection.set(data.marks[this.marks[row]], this, { adds });
  }

  /** The first shown row that passes `test`, going round from the cursor, or else from the top of the window. */
  search(step, test) {
    const count = this.shown.length;
    const at = this.shown.indexOf(this.cursor);
    const start = at >= 0 ? at + step : Math.floor(this.pane.scrollTop / ROW_HEIGHT);
    for (let tried = 0; tried < count; tried++) {
      const row = this.shown[(start + count + tried * (step || 1)) % count];
      if (test(row)) return row;
    }
    return -1;
  }

  go(row) {
    if (row < 0) return;
    this.cursor = row;
    this.reveal(row);
    this.draw(true);
  }

  move(event) {
    const step = stepOf(event);
    if (step === undefined) return;
    event.preventDefault();
    const hasLine = (row) => this.marks[row] > 0;
    const end = () => (step < 0 ? this.shown.find(hasLine) : this.shown.findLast(hasLine)) ?? -1;
    const row = Number.isFinite(step) ? this.search(step, hasLine) : end();
    if (row < 0) return;
    this.choose(row, event.shiftKey);
    this.go(row);
  }

  jump(step) {
    this.go(this.search(step, (row) => this.isLit(row) && !this.isLit(row - 1)));
  }

  find(step) {
    const text = byId("find").value.toLowerCase();
    const row = text ? this.search(step, (row) => this.rows[row].toLowerCase().includes(text)) : -1;
    byId("position").textContent = text && row < 0 ? "Not found" : this.summary;
    this.go(row);
  }

  filter() {
    byId("only-lit").ariaPressed = this.isFiltered = !this.isFiltered;
    this.light(false);
  }
}

async function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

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
