"""The interpreter means what compiled code means, and refuses what a device would do wrong in silence."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton.runtime.interpreter import run_plan
from fusile.backends.triton.runtime.plan import Array, Check, Config, Kernel, Launch, Place, Plan
from fusile.dialects.sizes import ceil_divide, symbol
from fusile.errors import CheckFailed
from tests.backends.triton.one_kernel import OneKernel
from tests.oracle import bfloat16, sample

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error")


def run(body, programs=1, **parameters):
    OneKernel("i = tl.arange(0, 4)\n" + body, **parameters).run(programs)
    return parameters.get("out")


def value_of(text, dtype, **blocks):
    """An expression of blocks of four elements."""
    loads = "".join(f"{name} = tl.load(in_{name} + i)\n" for name in blocks)
    inputs = {f"in_{name}": block for name, block in blocks.items()}
    return run(f"{loads}tl.store(out + i, {text})", out=np.zeros(4, dtype), **inputs)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("tl.load(in0 + i + 1)", "load touches bytes 4 to 20 of buffer 0, which has 0 to 16"),
        ("tl.load(in0 + i - 1, i < 2)", "load touches bytes -4 to 4 of buffer 0"),
        ("tl.load(out - 1)", "load touches bytes -4 to 0 of buffer 1"),
        ("tl.store(in0 + 4, 1)", "store touches bytes 16 to 20 of buffer 0"),
        ("tl.store(out + i[:, None] + i[None, :], 1)", "store touches bytes 0 to 28 of buffer 1"),
        ("tl.atomic_add(out + 4, 1)", "atomic touches bytes 16 to 20 of buffer 1"),
        ("tl.load(out + 2**60)", "far outside every buffer"),
        ("tl.store(in0 + i, 1, i == 2)", "store changes buffer 0, which the kernel may only read"),
        ("tl.atomic_max(in0, 1)", "atomic changes buffer 0"),
    ],
)
def test_a_pointer_reaches_only_its_own_buffer(statement, message):
    memory = np.zeros(8, np.int32)
    with pytest.raises(fs.Error, match=f"kernel0 .*{message}") as caught:
        run(statement, in0=memory[:4], out=memory[4:])
    assert statement.partition("(")[0] in str(caught.value) and not memory.any()


def test_lanes_that_are_off_may_point_anywhere():
    body = "tl.store(out + i * 1000, tl.load(in0 - i * 1000, i == 0), i == 0)\ntl.store(in0 + 9, 1, False)"
    assert run(body, in0=np.array([7]), out=np.array([0])) == 7


def test_misalignment_is_refused():
    with pytest.raises(fs.Error, match="not aligned to 4 bytes"):
        run("tl.load(in0)", in0=np.zeros(17, np.uint8)[1:].view(np.float32))
    kernel = OneKernel("pass", N=17)
    kernel.variant = dataclasses.replace(kernel.variant, aligned=(True,))
    with pytest.raises(fs.Error, match="multiple of 16"):
        kernel.run()


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.float16, bfloat16, np.float64])
def test_lanes_that_are_off_load_junk_or_other(dtype):
    ones = np.ones(4, dtype)
    assert not {0, 1} & {*value_of("tl.load(in_x + i, i < 0)", dtype, x=ones).tolist()}
    assert value_of("tl.load(in_x + i, i < 2, 3)", dtype, x=ones).tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize("text", ["i // 0", "i % 0", "i << 32", "i >> 32", "i >> -1", "(i + 3e9).to(tl.int32)"])
def test_what_is_undefined_is_junk(text):
    assert not {0, -1, -(2**31), 2**31 - 1} & {*value_of(text, np.int32).tolist()}


def test_integers_truncate_wrap_and_keep_their_sign():
    assert value_of("(i - 3) // 2", np.int32).tolist() == [-1, -1, 0, 0]
    assert value_of("(i - 3) % 2", np.int32).tolist() == [-1, 0, -1, 0]
    assert value_of("i * 2**30", np.int64).tolist() == [0, 2**30, -(2**31), -(2**30)]
    assert value_of("(-i).to(tl.uint8) // 2", np.int64).tolist() == [0, 127, 127, 126]
    assert value_of("(i > 0) + (i > 1)", np.int32).tolist() == [0, 1, 0, 0]


def test_a_slash_is_approximate_in_float32():
    x = np.array([5, 7, 10, 14], np.float32)
    assert (value_of("x / 3", np.float32, x=x) != x / 3).any()
    assert (value_of("tl.div_rn(x, 3.0)", np.float32, x=x) == x / 3).all()


@pytest.mark.parametrize("dtype, digits", [(np.float32, 13), (np.float64, 30)])
def test_fma_rounds_once(dtype, digits):
    x = np.full(4, 1 + 2.0**-digits, dtype)
    assert value_of("tl.fma(x, x, -(x * x))", dtype, x=x)[0] == 4.0**-digits


def test_bfloat16_is_a_float_that_rounds_to_even():
    x = np.array([1.5, -3, 256, 258], bfloat16)
    assert value_of("x + 1.0", np.float32, x=x).tolist() == [2.5, -2, 256, 260]
    assert value_of("(i + 256).to(tl.float32)", bfloat16).tolist() == [256, 256, 258, 260]


def product(a, b, precision):
    body = f"""j = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
tl.store(out + j, tl.dot(tl.load(in0 + j), tl.load(in1 + j), tl.load(out + j), input_precision="{precision}"))"""
    return run(body, in0=a, in1=b, out=np.ones((16, 16), np.float32))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_product_of_halves_accumulates_in_float32(dtype):
    a, b = (sample((16, 16), dtype, seed) * dtype(256) for seed in (0, 1))
    np.testing.assert_array_equal(product(a, b, "ieee"), a.astype(float) @ b.astype(float) + 1)


def test_tf32_keeps_ten_bits():
    a, b = np.full((16, 16), 1 + 2**-10 + 2**-12, np.float32), np.eye(16, dtype=np.float32)
    assert (product(a, b, "ieee") == a + 1).all() and (product(a, b, "tf32") == 2 + 2**-10).all()


@pytest.mark.parametrize(
    "name, function, dtypes",
    [
        ("add", np.add, ["int32", "uint64", "float16", bfloat16, "float32", "float64"]),
        ("max", np.maximum, ["int32", "uint32", "int64", "float32"]),
        ("min", np.minimum, ["int32", "uint64", "float64"]),
        ("and", np.bitwise_and, ["int32", "uint64"]),
        ("or", np.bitwise_or, ["int64"]),
        ("xor", np.bitwise_xor, ["uint32"]),
    ],
)
def test_atomics_apply_every_lane_that_is_on(name, function, dtypes):
    for dtype in dtypes:
        values, start = np.array([-6, 13, -3, 40]).astype(dtype), np.array([7, -5]).astype(dtype)
        expected = start.copy()
        function.at(expected, [0, 0, 1] * 3, np.tile(values[:3], 3))
        body = f'tl.atomic_{name}(out + i // 2, tl.load(in0 + i), i < 3, sem="relaxed")'
        np.testing.assert_array_equal(run(body, 3, in0=values, out=start), expected)


def test_an_atomic_returns_what_each_lane_found():
    tickets = run("tl.store(out + i, tl.atomic_add(count + 0 * i, 1))", count=np.array([5]), out=np.zeros(4, int))
    assert sorted(tickets) == [5, 6, 7, 8]


def test_the_last_store_to_an_address_need_not_win():
    assert run("tl.store(out + 0 * i, i)", out=np.array([9])) != 3
    assert run("tl.store(out, tl.program_id(0))", 4, out=np.array([9])) != 3


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_loop_counts_in_the_type_of_its_bounds(is_wide):
    body = "for step in tl.range(1, N, 2, num_stages=2):\n    tl.store(out + step, step * 2**30)"
    out = run(body, out=np.zeros(4, int), N=4, is_wide=is_wide)
    assert out.tolist() == [0, 2**30, 0, 3 * 2**30 if is_wide else -(2**30)]


@pytest.mark.parametrize(
    "body, message",
    [
        ("total = 0\nfor step in range(2):\n    total += i", "total changes from int32"),
        ("for step in range(2):\n    last = step\nlast + 1", "last is not defined"),
        ("tl.arange(0, 3)", "power of 2"),
        ("libdevice.cbrt(i.to(tl.float32))", "cbrt"),
    ],
)
def test_what_does_not_compile_does_not_run(body, message):
    with pytest.raises(fs.Error, match=message):
        run(body)
    with pytest.raises(fs.Error):
        OneKernel("i = tl.arange(0, 4)\n" + body).check_source("rocm:gfx942")


def test_tritons_own_functions_run():
    body = "row, column = tl.swizzle2d(i // 2, i % 2, 2, 2, 2)\ntl.store(out + i, 10 * row + column + tl.cdiv(N, 4))"
    assert run(body, out=np.zeros(4, int), N=5).tolist() == [2, 12, 3, 13]
    assert value_of("tl.max(x, keep_dims=True)", np.int32, x=np.array([1, 9, 9, 2])).tolist() == [9] * 4
    assert value_of("tl.cumsum(i, 0, reverse=True)", np.int32).tolist() == [6, 6, 5, 3]


def test_the_language_is_not_patched_even_while_a_kernel_runs(monkeypatch):
    from fusile.backends.triton.runtime.interpreter_ops import Builder

    def language():
        return [dict(vars(holder)) for holder in (triton.language, triton.language.tensor, triton.language.dtype)]

    before, during = language(), []
    monkeypatch.setattr(Builder, "create_iabs", lambda self, x: during.append(language()) or x)
    run("tl.abs(i.to(tl.int16)[None, :, None])")
    assert during == [before]


B = symbol("B")
SOURCE = """import triton
import triton.language as tl


@triton.jit
def double(in0, out0, B, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    i = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out0 + i, tl.load(in0 + i, i < B) * 2 + BLOCK // 8, i < B)
"""


def plan_of(*steps, temporaries=(8 * B,)):
    configs = tuple(Config((("BLOCK", block),), 4, 1) for block in (4, 8))
    kernel = Kernel("double", ("int64", "int64"), (1,), ("B",), ceil_divide(B, symbol("BLOCK")), B, configs)
    vector = Array("int64", (B,), (1,))
    steps = tuple(step if isinstance(step, Check) else Launch("double", step) for step in steps)
    return Plan(SOURCE, (("B", 5),), (vector,), (vector,), temporaries, {"double": kernel}, steps)


ARGUMENT, TEMPORARY, RESULT = (Place(space, 0) for space in ("argument", "temporary", "result"))


@pytest.mark.parametrize("length", [0, 1, 9])
@pytest.mark.parametrize("pick, extra", [(0, 0), (1, 3), (2, 0)])
def test_a_plan_runs_its_steps_with_the_config_picked(length, pick, extra):
    (result,) = run_plan(plan_of((ARGUMENT, TEMPORARY), (TEMPORARY, RESULT)), [np.arange(length)], {"B": length}, pick)
    np.testing.assert_array_equal(result, 4 * np.arange(length) + extra, strict=True)


def test_fresh_memory_is_junk_and_each_temporary_has_its_own_bounds():
    assert run_plan(plan_of(), [np.arange(5)], {"B": 5})[0].all()
    assert run_plan(plan_of((TEMPORARY, RESULT)), [np.arange(5)], {"B": 5})[0].all()
    with pytest.raises(fs.Error, match="double .* store touches bytes"):
        run_plan(plan_of((ARGUMENT, Place("temporary", 0, 8)), temporaries=(40, 40)), [np.arange(5)], {"B": 5})


def test_a_check_stops_the_plan():
    plan = plan_of((ARGUMENT, TEMPORARY), Check(TEMPORARY, Place("temporary", 0, 8), 3))
    run_plan(plan, [np.array([0, -21])], {"B": 2})
    with pytest.raises(CheckFailed) as caught:
        run_plan(plan, [np.array([1, -21])], {"B": 2})
    assert (caught.value.number, caught.value.detail) == (3, -42)


@pytest.mark.slow
def test_it_needs_no_torch_and_ignores_tritons_own_switch():
    code = f"import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main([{__file__!r}, '-k', 'own_func']))"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)
