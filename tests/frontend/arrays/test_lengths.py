"""A symbolic slice selects what Python's does, at every size."""

import itertools

import pytest

from fusile.dialects.context import workspace
from fusile.dialects.sizes import evaluate, is_nonnegative, symbol
from fusile.frontend.arrays.lengths import resolve_slice
from fusile.frontend.trace import Trace, mode

N = symbol("N")
BOUNDS = (None, -4, -1, 0, 1, 3)


@pytest.fixture(autouse=True)
def trace():
    """It has no value for N, so a guard would raise."""
    with workspace(), mode(Trace()):
        yield


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize(
    "outer", [slice(None, None, 1), slice(1, -1, 1), slice(None, 5, 2), slice(-6, None, -1)], ids=str
)
def test_slices_of_slices(outer, step):
    _, size = resolve_slice(outer.start, outer.stop, outer.step, N)
    for start, stop in itertools.product(BOUNDS, repeat=2):
        first, length = resolve_slice(start, stop, step, size)
        assert is_nonnegative(length)
        for n in range(12):
            found = [evaluate(first + step * k, {"N": n}) for k in range(evaluate(length, {"N": n}))]
            assert found == list(range(len(range(n)[outer]))[start:stop:step]), (start, stop, n)


def test_equal_lengths_are_spelled_alike():
    def length(*slices):
        size = N
        for start, stop in slices:
            _, size = resolve_slice(start, stop, 1, size)
        return str(size)

    assert (
        length((2, None)) == length((1, -1)) == length((None, -2)) == length((1, None), (None, -1)) == "max(0, N - 2)"
    )
    assert length((None, 3)) == length((-3, None)) == length((None, 5), (-3, None)) == "min(3, N)"
