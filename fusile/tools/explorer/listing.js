// The pane of stages, which may have hundreds of thousands of rows.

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
