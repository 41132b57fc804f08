"""Kernels that write what they read. The interpreter runs all lanes in step, so no race shows in an answer."""

import collections

import numpy as np
import pytest

from fusile.backends.triton.runtime import interpreter
from tests.backends.triton.test_kernels import run
from tests.oracle import sample

pytest.importorskip("triton")


@pytest.fixture
def rereads(monkeypatch):
    """Counts the loads of an address that the same launch stores to, by what keeps the two in order."""
    from fusile.backends.triton.runtime import interpreter_ops, interpreter_tapes

    builder, run_kernel, reach = interpreter_ops.Builder, interpreter.run_kernel, interpreter_ops.Builder._reach
    loads, stores, barriers, counts = set(), collections.defaultdict(set), [], collections.Counter()

    def note(self, pointer, addresses, access):
        when = self.grid_idx[0], len(barriers)
        for address in (addresses.ravel() % (1 << interpreter_ops._TAG)).tolist():
            if access == "load":
                loads.add((address, when))
            else:
                stores[address].add(when)
        return reach(self, pointer, addresses, access)

    def launch(*arguments):
        loads.clear()
        stores.clear()
        run_kernel(*arguments)
        counts.update(
            "barrier" if loaded[0] == stored[0] and loaded != stored else "nothing"
            for address, loaded in loads
            for stored in stores.get(address, ())
        )

    monkeypatch.setattr(interpreter_tapes, "_tapes", {})  # They hold the builder's methods.
    monkeypatch.setattr(builder, "create_barrier", lambda self: barriers.append(None))
    monkeypatch.setattr(builder, "_reach", note)
    monkeypatch.setattr(interpreter, "run_kernel", launch)
    return counts


def scale(x, y):
    x *= y[:, None]


def sums_and_double(x, _):
    sums = x.sum(1)
    x *= 2
    return sums


def transposed_copy(x, _):
    old = x.T * 2
    x += 1
    return old


def exchange(x, y):
    old = x[:, 0].copy()
    x += y[:, None]
    y[...] = old


def sort(x, _):
    x.sort(1)


def multiply_at(x, y):
    np.multiply.at(x, np.arange(len(y)) % 3, y[:, None])


@pytest.mark.parametrize("dynamic", [None, {0: {1: "N"}}], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("function", [scale, sums_and_double, transposed_copy, exchange, sort, multiply_at])
def test_a_barrier_of_one_program_lies_between_a_load_and_a_store_of_one_address(function, dynamic, rereads):
    run(function, sample((6, 1100), "f4"), sample(6, "f4", 1), dynamic=dynamic)
    assert list(rereads) == ["barrier"]
