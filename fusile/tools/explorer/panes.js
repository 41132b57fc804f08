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
