"""The page of `Program.report` and `fusile explore`: one file, which needs no network."""

from __future__ import annotations

import base64
import gzip
import json
import math
import os
import secrets
import string
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fusile.backends.compile import INTERPRETER
from fusile.errors import make_error
from fusile.frontend.program import Program
from fusile.passes.report import Kernel, short_lines, traffic
from fusile.tools.explorer import drawing
from fusile.tools.explorer.debug_info import Listing
from fusile.tools.explorer.listings import listings
from fusile.tools.explorer.marks import Marks
from fusile.tools.explorer.markup import as_script, asset, escaped
from fusile.tools.explorer.sources import Sources
from fusile.tools.explorer.timing import Timing, time_program
from fusile.tools.tables import duration, figure

_MOST_PLAIN_BYTES = 1 << 18
"""A longer stage is compressed, and the browser unpacks it when it is first shown."""


def write_report(program: Program, path: str | os.PathLike[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Path:
    if not isinstance(path, str | os.PathLike):
        cause = f"report takes the path of the page first, not a {type(path).__name__}."
        raise make_error(cause, 'call it as program.report("page.html", *arguments).', TypeError)
    destination = Path(path).expanduser()
    real = Path(os.path.realpath(destination))  # A link stays a link.
    draft = real.parent / f".fusile-draft-{secrets.token_hex(8)}"
    try:
        if real.exists() and not real.is_file():
            raise OSError("it is not a regular file")
        with draft.open("x", encoding="utf-8") as file:  # Before the work, so that a bad path is refused at once.
            file.write(_page(program, args, kwargs))
        os.replace(draft, real)
    except OSError as error:
        cause = f"{destination} cannot be written: {error.strerror or error}."
        raise make_error(cause, "name a file in a folder that exists, and that you can write.", type(error)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
    return destination


def _page(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    timing, marks, compiled = time_program(program, args, kwargs), Marks(), program._compiled
    stages = listings(compiled, marks)
    notes = [_time(timed.seconds) for timed in timing.times]
    graphs = drawing.drawings(program, [True, False], marks, notes)
    kernels = "".join(_kernel_rows(program.kernels, timing, marks))
    sources, ops, count = Sources(program._function, marks), drawing.count_ops(program), len(program.kernels)
    facts = [
        INTERPRETER if getattr(compiled.target, "is_interpreted", False) else compiled.target.name,
        f"{ops:,} op{'s' * (ops != 1)} in {count:,} kernel{'s' * (count != 1)}",
        *([duration(sum(timed.seconds for timed in timing.times))] if timing.times else []),
    ]
    data = {
        "marks": list(map(sorted, marks.lines)),
        "stages": [_stage(name, listing) for name, listing in stages.items()],
        "graph": "ops" if ops <= drawing.FEW_OPS else "kernels",
    }
    return string.Template(asset("page.html")).substitute(
        name=escaped(program._name),
        signature=escaped(", ".join(f"{path}: {type_}" for _, path, type_, _ in program._expected)),
        facts="".join(f"<li>{escaped(fact)}</li>" for fact in facts),
        source=sources.html(),
        graph_of_ops=graphs[0],
        graph_of_kernels=graphs[1],
        is_timed=str(bool(timing.times)).lower(),
        timing=escaped(timing.note),
        kernels=kernels,
        explanation=escaped(program.explain()),
        data=as_script(data),
        style=asset("page.css") + asset("graph.css"),
        script="\n".join(map(asset, ["panes.js", "listing.js", "page.js"])),
    )


def _stage(name: str, listing: Listing) -> Mapping[str, Any]:
    body = {"text": "\n".join(listing.rows), "marks": listing.marks}
    stage = {"name": name, "counts": Counter(filter(None, listing.marks))}
    if len(body["text"]) <= _MOST_PLAIN_BYTES:
        return stage | {"body": body}
    packed = gzip.compress(json.dumps(body, separators=(",", ":")).encode(), 4, mtime=0)
    return stage | {"packed": base64.b64encode(packed).decode()}


def _kernel_rows(kernels: list[Kernel], timing: Timing, marks: Marks) -> Iterator[str]:
    longest = max((timed.seconds for timed in timing.times), default=0)
    for launch, kernel in enumerate(kernels):
        lines = [(file, int(line)) for file, _, line in (line.rpartition(":") for line in kernel.lines)]
        moved, operations = traffic(kernel, timing.symbols)
        cells = [
            _cell(kernel.name, launch, "name"),
            _cell(kernel.kind, style=f"kind {kernel.kind}"),
            _cell(short_lines(kernel.lines), style="clipped"),
        ]
        if timing.times:
            timed, limit = timing.times[launch], timing.limits[launch]
            cells.append(_cell(_time(timed.seconds), timed.seconds, "figure", timed.seconds / (longest or 1)))
            if limit and timed.seconds:
                share, unit = limit.seconds / timed.seconds, "GB/s" if limit.name == "bandwidth" else "GFLOP/s"
                cells.append(_cell(f"{share:.0%}", share, "figure limit", share))
                cells.append(_cell(f"{limit.name}, {figure(limit.rate / 1e9)} {unit}"))
            else:
                cells += [_cell("–", 0, "figure"), _cell("the data decides its turns" * (not moved))]
            rates = [timed.gb_per_second, timed.gflop_per_second]
            cells += [_cell("–", 0, "figure") if math.isnan(x) else _cell(figure(x), x, "figure") for x in rates]
        else:
            cells += [_cell(f"{amount:,}" if moved else "–", amount, "figure") for amount in (moved, operations)]
        cells.append(_cell(kernel._reason + f" (in {kernel._within})" * bool(kernel._within), style="clipped wide"))
        ids = " ".join(str(marks.id_of(line)) for line in lines)
        yield f'<tr data-launch="{launch}" data-lines="{ids}">{"".join(cells)}</tr>'


def _time(seconds: float) -> str:
    return duration(seconds) if seconds else "did not run"


def _cell(text: str, order: float | None = None, style: str = "", bar: float | None = None) -> str:
    """`order` is what the column sorts by, if not the text, and `bar` a share to draw."""
    attributes = f' class="{style}"' * bool(style) + f' data-order="{order}"' * (order is not None)
    attributes += f' title="{escaped(text)}"' * ("clipped" in style)
    drawn = "" if bar is None else f'<span class="bar"><span style="width:{min(bar, 1):.1%}"></span></span>'
    return f"<td{attributes}>{escaped(text)}{drawn}</td>"
