"""Run the node test cases of the `onnx` package: `python -m tests.onnx.nodes --help`.

A case passes, is refused with an `fs.Error` that names one of its operators, or is wrong.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import pickle
import re
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
import platformdirs

import fusile as fs

LEAST_PASSED = 1000


@functools.cache
def cases():
    """By name. Making them takes seconds, so they are kept in the user's cache folder."""
    path = Path(platformdirs.user_cache_dir("fusile-tests")) / f"onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    if path.exists():
        return pickle.loads(path.read_bytes())
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        found = {case.name: case for case in collect_testcases()}
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(found))
        draft.replace(path)
    return found


def operators_of(graph):
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return {node.op_type for node in graph.node}.union(*map(operators_of, inner))


def _value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(_value, value))
    return None if value is None else np.asarray(value)


def _compare(actual, expected, case):
    assert type(actual) is type(expected), f"a {type(actual).__name__}, not a {type(expected).__name__}"
    if isinstance(expected, list):
        assert len(actual) == len(expected), f"{len(actual)} values, not {len(expected)}"
        for pair in zip(actual, expected):
            _compare(*pair, case)
    elif expected is not None:
        found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        assert found == wanted, f"{found}, not {wanted}"
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        elif expected.dtype.name == "bfloat16":  # The package's own runner allows two of its steps, too.
            wide = (x.astype(np.float32) for x in (actual, expected))
            np.testing.assert_allclose(*wide, rtol=max(case.rtol, 2**-6), atol=case.atol)
        else:
            np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)


def check(case, target="cpu"):
    """Raise unless the case passes."""
    model = fs.onnx.load(case.model, target=target)
    for inputs, outputs in case.data_sets:
        _compare(model(*map(_value, inputs)), list(map(_value, outputs)), case)


def verdict(name, options):
    case, start = cases()[name], time.process_time()
    try:
        with fs.eager() if options.eager else contextlib.nullcontext():
            check(case, options.target)
        outcome, detail = "passed", ""
    except Exception as error:
        is_named = any(op in str(error) for op in operators_of(case.model.graph))
        outcome = "refused" if isinstance(error, fs.Error) and is_named else "WRONG"
        detail = traceback.format_exc() if options.traceback else " ".join(f"{type(error).__name__}: {error}".split())
    return outcome, detail if options.traceback else detail[:300], time.process_time() - start


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.onnx.nodes", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression, to search the cases' names for")
    parser.add_argument("--op", help="only the cases whose nodes are all among these operators, as in Add,Mul")
    parser.add_argument("--eager", action="store_true", help="run on NumPy, and compile nothing")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--quiet", action="store_true", help="do not list the cases that are refused")
    parser.add_argument("--traceback", action="store_true", help="show where each error came from")
    options = parser.parse_args()

    names = [name for name in cases() if re.search(options.pattern, name)]
    if options.op:
        wanted = {"Constant", *options.op.split(",")}
        names = [name for name in names if {node.op_type for node in cases()[name].model.graph.node} <= wanted]
    counts = collections.Counter()
    with contextlib.ExitStack() as stack:
        spread = map
        if options.processes > 1:
            pool = concurrent.futures.ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"))
            spread = stack.enter_context(pool).map
        for name, (outcome, detail, seconds) in zip(names, spread(functools.partial(verdict, options=options), names)):
            counts[outcome] += 1
            if outcome == "WRONG" or outcome == "refused" and not options.quiet or seconds > 5:
                print(f"{outcome} {name} ({seconds:.1f} s) {detail}", flush=True)
    outcomes = "passed", "refused", "WRONG"
    print(f"Of {len(names)} cases: {', '.join(f'{counts[outcome]} {outcome.lower()}' for outcome in outcomes)}")
    is_whole = len(names) == len(cases())
    return 1 if counts["WRONG"] or is_whole and counts["passed"] < LEAST_PASSED else 0


if __name__ == "__main__":
    sys.exit(main())
