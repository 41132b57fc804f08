"""Programs that once differed from NumPy."""

import numpy as np
import pytest

from fusile.dialects.context import DEFINITIONS
from tests import oracle
from tests.fuzz.arguments import Array
from tests.fuzz.case import Case
from tests.oracle import bfloat16


def check(target, source, *calls, transform=""):
    """The result is the last statement's. Each call is a list of arguments."""
    named = [{f"a{n}": Array(x) if isinstance(x, np.ndarray) else x for n, x in enumerate(call)} for call in calls]
    last = source.strip().splitlines()[-1].split()[0]
    Case(source, [last] if last[0] == "v" and last[1:].isdigit() else [], named, transform).check(target)


def test_a_load_that_leaves_an_empty_loop_stays_in_its_buffer(target):
    source = "v0 = np.maximum.accumulate(a0)[:40].sum()"
    check(target, source, [np.arange(50)], [np.arange(0)], transform="dynamic")


def test_a_running_total_stays_inside_a_loop_that_its_operand_ignores(target):
    rows = Array(np.ones((3, 3, 33), int), order=(1, 2, 0), steps=(-1, 0, -1))
    check(target, "v0 = np.bitwise_xor.accumulate(a0 + 1, 2).copy()", [rows])


def test_contiguity_follows_symbolic_sizes():
    calls = ([np.ones(shape)] for shape in [(3, 4), (0, 4), (1, 4), (3, 1), (5, 2)])
    check("cpu", "v0 = np.asarray([np.isfortran(a0.T), a0.flags.f_contiguous])", *calls, transform="dynamic")


def test_partition_checks_nothing_if_a_symbolic_size_is_zero(target):
    check(target, "v0 = np.partition(a0, 2, 1)", [np.ones((1, 3))], [np.ones((0, 1))], transform="dynamic")


@pytest.mark.parametrize(
    ("source", "argument"),
    [
        ("v0 = np.nanvar(a0, 0)", np.array(1.0)),
        ("v0 = np.gradient(a0, edge_order=2)", np.arange(4).astype(bfloat16)),
        ("v0 = np.isin(a0.T, a0)", np.ones((2, 3))),
        ("v0 = np.median(a0[a0 != 1])", np.ones(2, complex)),
        ("v0 = scipy.fft.rfft(a0)", np.ones(2, bfloat16)),
        ("v0 = scipy.fft.irfft2(a0)", np.ones((2, 1))),
        ("v0 = scipy.fft.fftn(a0[0])", np.ones(2)),
        ("v0 = np.linalg.pinv(a0)", np.ones((2, 0), int)),
        ("v0 = np.iscomplex(a0.T)", np.ones((2, 3))),
        ("v0 = np.apply_over_axes(np.max, a0, [0, -1])", np.array(1)),
        ("v1 = np.iscomplex(a0)\nv1[0] = a0[0]\nv0 = v1", np.ones(2)),
        ("v0 = np.fft.fftn(a0[0])", np.ones(2)),
        ("v0 = np.insert(a0[0], 0, 1, 0)", np.ones(2)),
        ("v0 = np.delete(a0[0], 0, 0)", np.ones(2)),
        ("v0 = np.searchsorted(a0, a0.astype('u2'))", np.arange(2).astype(bfloat16)),
        ("v1 = a0.astype(int)\nnp.place(v1, a0, a0)\nv0 = v1", np.ones(2)),
        ("v0 = np.fft.fftshift(a0[0])", np.ones(2)),
        ("v0 = np.percentile(a0, 25, -1)", np.ones(1, bfloat16)),
        ("v0 = np.nanmedian(a0[0], (), keepdims=True)", np.ones(2)),
        ("v0 = np.var(a0, 2)", Array(np.ones((2, 2, 1, 1), int), steps=(0, -1, -3, 0))),
        ("v0 = np.lexsort([a0, a0])", np.array(1)),
        ("v0 = np.linalg.multi_dot([a0, a0, a0[0]])", np.ones((2, 2), bfloat16)),
        ("v0 = np.linalg.multi_dot([a0, a0, a0])", np.ones((2, 2, 2))),
        ("v0 = np.median(a0[:0][a0[:0] > 1][1:])", np.ones(2)),
    ],
)
def test_odd_operands(source, argument):
    check("cpu", source, [argument])


def test_the_interpreter_takes_a_window_that_has_no_place():
    assert DEFINITIONS["fusile.window"].evaluate(np.ones((2, 0)), axis=1, length=1).shape == (2, 0, 1)


@pytest.mark.parametrize("source", ["v0 = a0 ^ a0", "v0 = a0 + len(range(a0.strides[0]))"])
def test_tracing_ends_for_named_sizes_with_gaps(source):
    """An error, or a use of the stride, made it start again for ever."""
    check("cpu", source, [Array(np.ones((3, 3)), steps=(2, -3))], transform="dynamic")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_padding_of_a_short_quotient_stays_out_of_its_sum(dtype):
    def quotients(pairs):
        return [((a / b).sum(), (a / b).max(), np.append(a, 0) / np.append(b, 0)) for a, b in pairs]

    pairs = [(np.full(n, 3, dtype), np.full(n, 2, dtype)) for n in (1, 2, 3, 5, 6, 7, 9, 11, 13, 15, 17)]
    oracle.check(quotients, pairs)
