"""Times fusile beside NumPy, PyTorch, torch.compile and jax.jit, each in a process of its own."""

from __future__ import annotations

import argparse
import fnmatch
import math
import sys
from pathlib import Path

from benchmarks import chart, measure, report
from benchmarks.contenders import CONTENDERS
from benchmarks.library.timing import CASES as LIBRARY
from benchmarks.published.cases import CASES as PUBLISHED
from benchmarks.scientific.cases import CASES
from benchmarks.workloads import GROUPS, WORKLOADS
from fusile.tools.tables import duration

_EXTRAS = {
    "compile": "compile time",
    "transforms": "the cost of gradients, scans and donation",
    "memory": "attention's memory",
    "autotune": "what autotuning gains",
    "training": "epochs of fit",
    "exports": "exported libraries beside the JIT",
    "neuralscript": "a transformer's training step through the C interface",
    "first_token": "the start and the memory of fusile generate",
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"Workloads: {', '.join(WORKLOADS)}. Scientific programs, which have one size: {', '.join(CASES)}. "
        f"Published models, which have one size and their own peers, and download 1.1 GB: {', '.join(PUBLISHED)}.",
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"a group ({', '.join(GROUPS)}, scientific, published, library), a workload, "
        + "a pattern such as 'softmax*', or "
        + ", ".join(f"{name!r} for {subject}" for name, subject in _EXTRAS.items())
        + " (default: all)",
    )
    parser.add_argument(
        "--only", type=lambda text: text.split(","), default=list(CONTENDERS), help=f"some of {','.join(CONTENDERS)}"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiply the work of each workload by this")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the scores in this SVG or PNG file")
    options = parser.parse_args()

    if unknown := set(options.only) - set(CONTENDERS):
        parser.error(f"there is no contender {unknown.pop()!r}")
    if not 0 < options.scale < math.inf:
        parser.error("--scale must be above 0")
    chosen: list[str] = []
    suites = {"scientific": list(CASES), "published": list(PUBLISHED), "library": list(LIBRARY)}
    for name in options.names or [*GROUPS, *suites, *_EXTRAS]:
        members = [workload.name for workload in WORKLOADS.values() if workload.group == name]
        members = (
            members or suites.get(name) or fnmatch.filter([*WORKLOADS, *CASES, *PUBLISHED, *LIBRARY, *_EXTRAS], name)
        )
        chosen += members or parser.error(f"nothing is named {name!r}")

    with measure.running([name for name in CONTENDERS if name in options.only], options.scale) as run:
        for workload in (workload for workload in WORKLOADS.values() if workload.name in chosen):
            _note(workload.name, run.measure(workload).seconds)
        for name in (name for name in CASES if name in chosen):
            _note(name, run.measure_program(name))
        for name in (name for name in PUBLISHED if name in chosen):
            _note(name, run.measure_published(name))
        for name in (name for name in LIBRARY if name in chosen):
            _note(name, run.measure_library(name))
        if "first_token" in chosen:
            run.measure_first_token()
        if "compile" in chosen and "fusile" in run.start_up:
            run.measure_compile_time()
        if "transforms" in chosen and "fusile" in run.start_up:
            run.measure_transforms()
        if "memory" in chosen and "fusile" in run.start_up:
            run.measure_attention_memory()
        if "autotune" in chosen and "fusile" in run.start_up:
            run.measure_autotuning()
        if "exports" in chosen and "fusile" in run.start_up:
            run.measure_exports()
        if "neuralscript" in chosen:
            run.measure_neuralscript()
        if "training" in chosen:
            run.measure_training()
        report.show(run, options.markdown)
    if options.chart:
        chart.draw(run.rows, options.chart)
    return 1 if run.failures else 0


def _note(subject: str, times: dict[str, float]) -> None:
    print(f"{subject}: {', '.join(f'{name} {duration(seconds)}' for name, seconds in times.items())}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
