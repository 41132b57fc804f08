"""A graph as a table."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fusile.nn.graph.nodes import Node, kind_of
from fusile.nn.module import Array
from fusile.nn.paths import arrays, parameters


def summarise(layers: Sequence[Any], nodes: Sequence[Node]) -> str:
    kinds = ["Input" if node.layer is None else kind_of(layers[node.layer]) for node in nodes]
    names = [f"{kind.lower()}_{position}" for position, kind in enumerate(kinds)]
    rows, seen = [], set()
    for node, name, kind in zip(nodes, names, kinds):
        layer, count = "", "0"
        if node.layer is not None:
            layer, count = (
                str(node.layer),
                "shared" if node.layer in seen else f"{_count(arrays(layers[node.layer])):,}",
            )
            seen.add(node.layer)
        rows.append([name, kind, layer, str(node.shape), count, ", ".join(names[read] for read in node.reads)])
    total, trainable = _count(arrays(layers)), _count(parameters(layers))
    totals = f"Total parameters: {total:,}\nTrainable: {trainable:,}\nNot trainable: {total - trainable:,}"
    return f"{_table(rows)}\n\n{totals}"


def _count(found: Mapping[str, Array]) -> int:
    return sum(math.prod(getattr(array, "shape", ())) for array in found.values())


def _table(rows: list[list[str]]) -> str:
    from rich import box, console, table  # Slow to import, and most programs never print a summary.

    drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("Node", "Type", "Layer", "Output shape", "Parameters", "Reads"):
        drawn.add_column(title, justify="right" if title in ("Layer", "Parameters") else "left")
    for row in rows:
        drawn.add_row(*row)
    text = io.StringIO()
    width = 100 + sum(max(map(len, column)) for column in zip(*rows))
    console.Console(file=text, width=width, color_system=None, markup=False, force_jupyter=False).print(drawn)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
