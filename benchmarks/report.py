"""A run's figures as tables, in plain text or Markdown."""

from __future__ import annotations

import importlib.metadata
import statistics
from collections.abc import Iterator, Sequence

from benchmarks import neuralscript
from benchmarks.measure import OP_COUNTS, ROUNDS, Row, Run
from benchmarks.published.cases import CASES as PUBLISHED
from benchmarks.published.runners import LOADERS
from benchmarks.scaling import LENGTHS
from benchmarks.scientific import cases
from benchmarks.training import CASES, LOOPS, MEMORY_STEPS
from benchmarks.transforms import STEP_COUNTS
from benchmarks.workloads import GROUPS
from fusile.backends.cpu import host
from fusile.tools.tables import duration, table

_MIB = 1 << 20
_APART = ("fft", "experts")
_COMPILERS = ("fusile", "jax.jit")

_Table = tuple[Sequence[str], Sequence[Sequence[str]]]
"""Its columns and its rows."""


def show(run: Run, markdown: bool) -> None:
    sections = [_machine, _groups, _overall, _programs, _published, _starts, _exports, _library]
    sections += [_first_calls, _compile_times, _transforms, _scaling, _training]
    for part in (part for section in sections for part in section(run)):
        print(part if isinstance(part, str) else table(*part, markdown=markdown), end="\n\n")
    for failure in run.failures:
        print("Failed:", failure.splitlines()[0])


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)


def _machine(run: Run) -> Iterator[str]:
    packages = sorted({name.partition(".")[0] for name in run.start_up} | {"numpy"})
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    small, large = (max(run.bandwidth(size * _MIB) for _ in range(ROUNDS)) / 1e9 for size in (8, 256))
    yield (
        f"{host.usable_cpus()} cores of {host.host_target().cpu}; {versions}. "
        f"Other work took {statistics.mean(run.other_work):.0%} of the CPUs.\n"
        f"Measured FMA peak: {run.fma_peak / 1e9:.0f} GFLOP/s in float32. "
        f"Bandwidth: {small:.0f} GB/s over 8 MiB, {large:.0f} GB/s over 256 MiB.\n"
        "Score is the fastest peer's time ÷ fusile's. A workload's limit is the FMA peak, or the bandwidth over as\n"
        "many bytes as it must move, whichever binds. Extra is what fusile allocates in a call besides the results."
    )


def _groups(run: Run) -> Iterator[_Table | str]:
    for group in GROUPS:
        rows = [row for row in run.rows if row.workload.group == group]
        if rows:
            columns = [group, "sizes", *run.start_up, "score", "of the limit", "extra"]
            yield (columns, [_cells(row, run) for row in rows])
        if scores := {row.workload.name: row.score for row in rows if row.score}:
            worst, missing = min(scores, key=scores.__getitem__), len(rows) - len(scores)
            yield (
                f"{group}: geometric mean {statistics.geometric_mean(scores.values()):.2f}, "
                f"worst {scores[worst]:.2f} ({worst})" + f", leaving out {missing} that failed" * bool(missing) + "."
            )


def _overall(run: Run) -> Iterator[str]:
    """Some groups stand apart, as the scientific programs do, so that the mean stays one over the same work."""
    if scores := {row.workload.name: row.score for row in run.rows if row.score and row.workload.group not in _APART}:
        worst = min(scores, key=scores.__getitem__)
        mean = statistics.geometric_mean(scores.values())
        yield f"All {len(scores)} main workloads: geometric mean {mean:.2f}, worst {scores[worst]:.2f} ({worst})."


def _programs(run: Run) -> Iterator[_Table | str]:
    times, columns = run.programs, ("numpy", "fusile", "first call")
    gains = {name: found["numpy"] / found["fusile"] for name, found in times.items() if len(found) == len(columns)}
    rows = [
        [name, "×".join(map(str, cases.CASES[name].sizes)), *(_duration(found.get(column)) for column in columns)]
        + [f"{gains[name]:.1f}" if name in gains else "-"]
        for name, found in times.items()
    ]
    if rows:
        yield (["scientific", "sizes", *columns, "speed-up"], rows)
    if gains:
        mean, worst = statistics.geometric_mean(gains.values()), min(gains, key=gains.__getitem__)
        yield f"{len(gains)} programs against NumPy: geometric mean {mean:.2f}, worst {gains[worst]:.2f} ({worst})."


def _published(run: Run) -> Iterator[_Table | str]:
    peers = [library for library in LOADERS if "fusile" not in library]
    rows = [
        [name, "×".join(map(str, PUBLISHED[name].shape)), *(_duration(found.get(library)) for library in LOADERS)]
        + [f"{found[peer] / found['fusile']:.2f}" if peer in found else "-" for peer in peers]
        for name, found in run.published.items()
    ]
    if rows:
        yield (["published", "input", *LOADERS, *(f"× {peer}" for peer in peers)], rows)
        yield "Decoding is timed for each token. The peers' weights are float32 in every row."


def _starts(run: Run) -> Iterator[_Table]:
    rows = [
        [name.partition("/")[2], _duration(found.cold_seconds), _duration(found.warm_seconds)]
        + [f"{size / _MIB:.0f} MiB" for size in (found.weight_bytes, found.import_bytes)]
        + [f"{peak / _MIB:.0f} MiB, {peak / found.weight_bytes:.2f}×" for peak in (found.cold_bytes, found.warm_bytes)]
        for name, found in run.starts.items()
    ]
    if rows:
        yield (["first token", "empty cache", "warm cache", "weights", "the import", "peak, empty", "peak, warm"], rows)


def _exports(run: Run) -> Iterator[_Table]:
    if times := run.exported_seconds:
        rows = [[name, *map(_duration, pair), f"{pair[1] / pair[0] - 1:+.1%}"] for name, pair in times.items()]
        yield (["export", "JIT", "library", "difference"], rows)
    rows = [
        [name, *map(str, neuralscript.CASES[name]), *(_duration(found.get(who)) for who in neuralscript.BUILDERS)]
        + [f"{found['torch'] / found['fusile']:.2f}" if len(found) > 1 else "-"]
        for name, found in run.step_seconds.items()
    ]
    if rows:
        yield (["training step", *neuralscript.Case._fields, "torch", "from C", "score"], rows)


def _library(run: Run) -> Iterator[_Table]:
    rows = []
    for name, found in run.library.items():
        peer, ours = min(found.keys() - {"fusile"}, key=found.__getitem__, default="-"), found.get("fusile")
        score = f"{found[peer] / ours:.2f}" if ours and peer in found else "-"
        rows.append([name.removeprefix("library/"), peer, _duration(found.get(peer)), _duration(ours), score])
    if rows:
        yield (["library", "peer", "its time", "fusile", "score"], rows)


def _cells(row: Row, run: Run) -> list[str]:
    share = "-"
    if row.bandwidth and "fusile" in row.seconds:
        least, bound = row.limit(run.fma_peak)
        share = f"{least / row.seconds['fusile']:.0%} {bound}"
    return [
        row.workload.name,
        "×".join(map(str, row.sizes)),
        *(_duration(row.seconds.get(name)) for name in run.start_up),
        f"{row.score:.2f}" if row.score else "-",
        share,
        "-" if row.extra_bytes is None else f"{row.extra_bytes / 1024:,.0f} KiB",
    ]


def _first_calls(run: Run) -> Iterator[_Table | str]:
    names = [name for name in _COMPILERS if name in run.start_up]
    rows = [row for row in run.rows if all(name in row.first_call for name in names)]
    if not names or not rows:
        return
    times = {row.workload.name: [row.first_call[name] for name in names] for row in rows}
    times["median"] = [statistics.median(column) for column in zip(*times.values())]
    for number, label in enumerate(["import, once", "start-up, once"]):
        times[label] = [run.start_up[name][number] for name in names]
    yield (["first call", *names], [[label, *map(_duration, row)] for label, row in times.items()])
    yield (
        "A first call traces, compiles and runs once, with no disk cache to draw on. Each process has already\n"
        "compiled one throwaway function, whose time is the start-up."
    )


def _compile_times(run: Run) -> Iterator[_Table]:
    if run.compile_seconds:
        rows = [[name, *map(_duration, seconds)] for name, seconds in run.compile_seconds.items()]
        yield (["compile time", *(f"{ops:,} ops" for ops in OP_COUNTS)], rows)


def _transforms(run: Run) -> Iterator[_Table | str]:
    if times := run.gradient_seconds:
        rows = [[name, *map(_duration, pair), f"{pair[1] / pair[0]:.1f}"] for name, pair in times.items()]
        yield (["gradient", "loss", "its gradient", "ratio"], rows)
    if run.scan_seconds:
        parts = (f"{_duration(seconds)} for {steps:,} steps" for steps, seconds in zip(STEP_COUNTS, run.scan_seconds))
        yield f"A scan compiles in {' and in '.join(parts)}."
    if run.donated_bytes:
        yield "An Adam update allocates {:,} bytes, and {:,} with its state donated.".format(*run.donated_bytes)


def _scaling(run: Run) -> Iterator[_Table]:
    if found := run.attention_bytes:
        rows = [[name, *("-" if n is None else f"{n / _MIB:.1f} MiB" for n in sizes)] for name, sizes in found.items()]
        yield (["allocated, one head", *(f"{length:,} positions" for length in LENGTHS)], rows)
    if times := run.autotuned_seconds:
        rows = [[name, *map(_duration, seconds)] for name, seconds in times.items()]
        yield (["autotuning", "default", "tuned", "time to tune"], rows)


def _training(run: Run) -> Iterator[_Table | str]:
    rows = []
    for name, found in run.epochs.items():
        later, fit = {label: epochs.later for label, epochs in found.items()}, found.get("fit")
        peers = [seconds for label, seconds in later.items() if label != "fit"]
        score = f"{min(peers) / fit.later:.2f}" if fit and peers else "-"
        case, times = CASES[name], [_duration(later.get(label)) for label in LOOPS]
        compiling = _duration(max(fit.first - fit.later, 0) if fit else None)
        rows.append([name, "-".join(map(str, case.sizes)), str(case.batch_size), *times, score, compiling])
    if rows:
        yield (["an epoch", "MLP", "batch", *LOOPS, "score", "compiling"], rows)
        yield "All train with AdamW. Compiling is what the first epoch of fit takes beyond a later one."
    if run.resident_bytes:
        columns = ["resident memory", *(f"{steps:,} steps" for steps in MEMORY_STEPS)]
        yield (columns, [["fit", *(f"{size / _MIB:.1f} MiB" for size in run.resident_bytes)]])
