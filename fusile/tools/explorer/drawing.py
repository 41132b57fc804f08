"""A program's graph as SVG. It has no ids, and its styles are under one class, so any number may share a page."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence

from fusile.backends.stages import run_passes
from fusile.dialects import reading
from fusile.frontend.program import Program
from fusile.tools.explorer.graph import PADDING, ROW, TEXT_ROW, Grapher, Node
from fusile.tools.explorer.layout import Point, Wire
from fusile.tools.explorer.marks import Marks
from fusile.tools.explorer.markup import asset, escaped

FEW_OPS = 150
"""With more, the first picture to show is that of the kernels alone."""


def for_notebook(program: Program) -> str:
    (svg,) = drawings(program, [count_ops(program) <= FEW_OPS], Marks())
    return svg.replace("</title>", f"</title><style>{asset('graph.css')}</style>", 1)


def count_ops(program: Program) -> int:
    return sum(len(kernel.ops) for kernel in program.kernels)


def drawings(program: Program, show_ops: Sequence[bool], marks: Marks, notes: Sequence[str] = ()) -> list[str]:
    """One picture for each of `show_ops`."""
    compiled, kernels = program._compiled, program.kernels
    with compiled.stages._reopened() as traced:
        fused = next(module for name, module in run_passes(traced, compiled.target) if name == "fused")
        count = len(reading.functions(fused)["main"].arguments)
        names = {number: ", ".join(program._paths_of(number)) or "constant" for number in range(count)}
        roots = [Grapher(kernels, notes, shows_ops).main(fused, names) for shows_ops in show_ops]
    return [_svg(root, f"The kernels of {program._name}", marks) for root in roots]


def _svg(root: Node, title: str, marks: Marks) -> str:
    if not root.children:
        root.children, root.width = (
            [Node(240, ROW, 120, kind="argument", label="Nothing is computed at run time.")],
            260,
        )
        root.inset, root.height = (PADDING, PADDING), ROW + 2 * PADDING
    width, height = round(root.width), round(root.height)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" class="fusile-graph" role="img" {size}>'
    return "".join([opening, f"<title>{escaped(title)}</title>", *_inside(root, marks), "</svg>"])


def _inside(box: Node, marks: Marks) -> Iterator[str]:
    yield f'<g transform="translate({box.inset[0]:.0f} {box.inset[1]:.0f})">'
    if box.wires:
        yield f'<path class="wire" d="{"".join(_curve(stroke) for wire in box.wires for stroke in wire.strokes)}"/>'
    for child in box.children:
        yield from _node(child, marks) if child.kind != "port" else ()
    if heads := "".join(map(_arrowheads, box.wires)):
        yield f'<path class="head" d="{heads}"/>'
    yield "</g>"


def _node(node: Node, marks: Marks) -> Iterator[str]:
    width, height, is_box = node.width, node.height, node.height > ROW
    data = f' data-lines="{" ".join(str(marks.id_of(line)) for line in node.lines)}"' * bool(node.lines)
    data += f' data-launch="{node.launch}"' * (node.launch is not None)
    yield f'<g class="{node.kind}"{data} transform="translate({node.x - width / 2:.0f} {node.y:.0f})">'
    places = [f"{os.path.basename(file)}:{line}" for file, line in node.lines[:1] if node.launch is None]
    yield "<title>{}</title>".format(escaped("\n".join([node.tip or node.label, *places])))
    radius = ROW // 2 if node.kind in ("argument", "result") else 7 if is_box else 4
    yield f'<rect width="{width:.0f}" height="{height:.0f}" rx="{radius}"/>'
    if is_box:
        yield f'<path class="band" d="M0 {ROW}V7a7 7 0 0 1 7-7H{width - 7:.0f}a7 7 0 0 1 7 7V{ROW}z"/>'
    detail = f'<tspan class="detail"> {escaped(node.detail)}</tspan>' * bool(node.detail)
    yield f'<text class="label" x="{width / 2:.0f}" y="15">{escaped(node.label)}{detail}</text>'
    for number, row in enumerate(node.summary):
        place = f'x="{width / 2:.0f}" y="{ROW + 16 + TEXT_ROW * number}"'
        yield f'<text class="{"detail" * bool(number)}" {place}>{escaped(row)}</text>'
    if node.kind == "loop":
        right = width - 8
        yield f'<path class="again" d="M{right - 8:.0f} {height - 8:.0f}q8 0 8-8V{ROW + 8}m-4 6l4-6 4 6"/>'
    yield from _inside(node, marks) if node.children else ()
    yield "</g>"


def _curve(points: Sequence[Point]) -> str:
    parts = ["M{:.0f} {:.0f}".format(*points[0])]
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        if round(x0) != round(x1):
            middle = (y0 + y1) / 2
            parts.append(f"C{x0:.0f} {middle:.0f} {x1:.0f} {middle:.0f} {x1:.0f} {y1:.0f}")
        elif y1 > y0:
            parts[len(parts) - parts[-1].startswith("V") :] = [f"V{y1:.0f}"]
    return "".join(parts)


def _arrowheads(wire: Wire) -> str:
    return "".join(f"M{end.x:.0f} {end.shape.y:.0f}l-3-5h6z" for end in wire.targets if not end.shape.pin)
