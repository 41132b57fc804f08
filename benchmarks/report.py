"""A run's figures as tables, in plain text or Markdown."""

from __future__ import annotations

import importlib.metadata
import statistics
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.measure import OP_COUNTS, Row, Run
from benchmarks.workloads import GROUPS
from fusile.backends.cpu import host

_MIB = 1 << 20
_COMPILERS = ("fusile", "jax.jit")


def show(run: Run, markdown: bool) -> None:
    console = Console(width=200, markup=False, highlight=False, emoji=False)
    for part in (*_machine(run), *_groups(run), *_first_calls(run), *_compile_times(run)):
        if isinstance(part, Table):
            part.box, part.show_edge = (box.MARKDOWN, True) if markdown else (box.SIMPLE_HEAD, False)
        with console.capture() as capture:
            console.print(part, soft_wrap=isinstance(part, str))
        print("\n".join(line.rstrip() for line in capture.get().splitlines() if line.strip()), end="\n\n")
    for failure in run.failures:
        print("Failed:", failure.splitlines()[0])


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(columns[0])
    for column in columns[1:]:
        table.add_column(column, justify="right")
    for row in rows:
        table.add_row(*row)
    return table


def _machine(run: Run) -> Iterator[str]:
    packages = sorted({name.partition(".")[0] for name in run.start_up} | {"numpy"})
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    small, large = (run.bandwidth(size * _MIB) / 1e9 for size in (8, 256))
    yield (
        f"{host.usable_cpus()} cores of {host.host_target().cpu}; {versions}.\n"
        f"Measured FMA peak: {run.fma_peak / 1e9:.0f} GFLOP/s in float32. "
        f"Bandwidth: {small:.0f} GB/s over 8 MiB, {large:.0f} GB/s over 256 MiB.\n"
        "Score is the fastest peer's time ÷ fusile's. A workload's limit is the FMA peak, or the bandwidth over as\n"
        "many bytes as it must move, whichever binds. Extra is what fusile allocates in a call besides the results."
    )


def _groups(run: Run) -> Iterator[Table | str]:
    for group in GROUPS:
        rows = [row for row in run.rows if row.workload.group == group]
        if rows:
            columns = [group, "sizes", *run.start_up, "score", "of the limit", "extra"]
            yield _table(columns, [_cells(row, list(run.start_up)) for row in rows])
        if scores := {row.workload.name: row.score for row in rows if row.score}:
            worst, missing = min(scores, key=scores.__getitem__), len(rows) - len(scores)
            yield (
                f"{group}: geometric mean {statistics.geometric_mean(scores.values()):.2f}, "
                f"worst {scores[worst]:.2f} ({worst})" + f", leaving out {missing} that failed" * bool(missing) + "."
            )


def _cells(row: Row, contenders: Sequence[str]) -> list[str]:
    ours = row.seconds.get("fusile")
    return [
        row.workload.name,
        "×".join(map(str, row.sizes)),
        *(duration(row.seconds.get(name)) for name in contenders),
        f"{row.score:.2f}" if row.score else "-",
        f"{row.limit[0] / ours:.0%} {row.limit[1]}" if row.limit and ours else "-",
        "-" if row.extra_bytes is None else f"{row.extra_bytes / 1024:,.0f} KiB",
    ]


def _first_calls(run: Run) -> Iterator[Table | str]:
    names = [name for name in _COMPILERS if name in run.start_up]
    rows = [row for row in run.rows if all(name in row.first_call for name in names)]
    if not names or not rows:
        return
    times = {row.workload.name: [row.first_call[name] for name in names] for row in rows}
    times["median"] = [statistics.median(column) for column in zip(*times.values())]
    for number, label in enumerate(["import, once", "start-up, once"]):
        times[label] = [run.start_up[name][number] for name in names]
    yield _table(["first call", *names], [[label, *map(duration, row)] for label, row in times.items()])
    yield (
        "A first call traces, compiles and runs once, with no disk cache to draw on. Each process has already\n"
        "compiled one throwaway function, whose time is the start-up."
    )


def _compile_times(run: Run) -> Iterator[Table]:
    if run.compile_seconds:
        rows = [[name, *map(duration, seconds)] for name, seconds in run.compile_seconds.items()]
        yield _table(["compile time", *(f"{ops:,} ops" for ops in OP_COUNTS)], rows)
