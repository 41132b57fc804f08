"""The library of Triton functions, and the preamble that carries them."""

import ast
import re

import numpy as np
import pytest

from fusile.backends.triton.library import RESERVED, preamble
from tests.backends.triton.one_kernel import OneKernel

pytest.importorskip("triton")

TARGETS = ["cuda:sm_90", "rocm:gfx942"]


def defined_by(source):
    return {statement.name for statement in ast.parse(source).body if isinstance(statement, ast.FunctionDef)}


def test_a_preamble_has_what_its_body_needs_and_no_more():
    assert preamble("v1 = tl.maximum(v0, 1)  # not gcd") == "import triton\nimport triton.language as tl\n\n\n"
    assert defined_by(preamble("v1 = remainder(v0, v0)")) == {
        "remainder",
        "fmod",
        "truncated_division",
        "rounded_up",
        "unsigned",
    }
    assert "import libdevice" in preamble("v1 = cbrt(v0)") and "libdevice" not in preamble("v1 = gcd(v0, v0)")


def test_reserved_names_are_those_of_the_whole_library():
    assert defined_by(preamble(" ".join(RESERVED))) == RESERVED - {"triton", "tl", "libdevice", "IS_OLD_TRITON"}


@pytest.mark.parametrize("is_wide", [False, True])
def test_floor_index_rounds_down(is_wide):
    out = np.zeros((4, 16), np.int64)
    body = """
        i = tl.arange(0, 16)
        tl.store(out + i, floor_index(i - N, 3))
        tl.store(out + 16 + i, floor_index(i - 8, N))
        tl.store(out + 32 + i, floor_index(-7, i + 1))
        tl.store(out + 48 + i, floor_index(-7, 2) + 100 * floor_index(-N, 2))
    """
    kernel = OneKernel(body, is_wide, out=out, N=5)
    kernel.run()
    i = np.arange(16)
    np.testing.assert_array_equal(out, [(i - 5) // 3, (i - 8) // 5, -7 // (i + 1), np.full(16, -304)])
    kernel.check_source(TARGETS[0])


def sorting(keys, block, length="N", is_wide=False):
    scratch = np.concatenate([keys, keys[::-1]])
    body = f"argsort(keys, order, {length}, {block})"
    return OneKernel(body, is_wide, keys=scratch, order=np.full(len(scratch), -1), N=len(keys))


@pytest.mark.parametrize("block", [1, 32, 256, 1024])
@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_argsort_is_stable(dtype, block):
    most = np.iinfo(dtype).max
    for length in [0, 1, 2, 3, 4, 5, 8, 9, 31, 32, 33, 64, 65, 100, 257, 1024, 2500]:
        if length <= 10 * block:
            keys = np.random.default_rng(length).choice(np.array([*range(20), most // 2 + 1, most], dtype), length)
            kernel = sorting(keys, block, length if length % 3 == 0 else "N", is_wide=length % 2 == 0)
            kernel.run()
            np.testing.assert_array_equal(kernel.arrays["order"][:length], np.argsort(keys, stable=True))


@pytest.mark.parametrize("target", TARGETS)
def test_argsort_compiles_with_barriers_that_order_global_memory(target):
    texts = sorting(np.zeros(100, np.uint32), 128).compile(target)
    assert len(re.findall(r"bar\.sync|s_barrier", texts.get("ptx") or texts["amdgcn"])) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", ["N", 0, 1, 100, 2**31 + 5])
@pytest.mark.parametrize("block", [1, 32, 1024])
def test_argsort_compiles_for_any_length(block, length, target):
    assert sorting(np.zeros(100, np.uint64), block, length, is_wide=True).compile(target)
