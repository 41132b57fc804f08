"""Small plans written by hand, and moving arrays for them."""

import numpy as np

from fusile.backends.triton.runtime.plan import Array, Config, Kernel, Launch, Place, Plan
from fusile.dialects.sizes import ceil_divide, symbol

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def add(x, step, out, N, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    i = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < N) + tl.load(step), i < N)

@triton.jit
def bump(x, N, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    i = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(x + i, 1, i < N)

@triton.jit
def negative(x, failed, detail):
    value = tl.load(x)
    tl.store(failed, (value < 0).to(tl.int8))
    tl.store(detail, value.to(tl.int64))
"""

N = symbol("N")
VECTOR, SCALAR = Array("int32", (N,), (1,)), Array("int32", (), ())
X, STEP, OUT = Place("argument", 0), Place("argument", 1), Place("result", 0)


def configs(*blocks):
    return tuple(Config((("BLOCK", block),), 4, 1) for block in blocks)


def plan(steps, arguments=(VECTOR, SCALAR), results=(VECTOR,), temporaries=(), blocks=(64,), source=SOURCE):
    programs = ceil_divide(N, symbol("BLOCK"))
    kernels = [
        Kernel("add", ("int32",) * 3, (2,), ("N",), programs, N + max(blocks), configs(*blocks)),
        Kernel("bump", ("int32",), (0,), ("N",), programs, N + max(blocks), configs(*blocks)),
        Kernel("negative", ("int32", "bool", "int64"), (1, 2), (), 1, None, (Config((), 1, 1),)),
    ]
    by_name = {kernel.name: kernel for kernel in kernels}
    return Plan(source, (("N", 64),), tuple(arguments), tuple(results), tuple(temporaries), by_name, tuple(steps))


def chain(count, **options):
    """`x + count * step`, by way of two temporaries."""
    places = [X, *(Place("temporary", number % 2) for number in range(count - 1)), OUT]
    steps = [Launch("add", (source, STEP, to)) for source, to in zip(places, places[1:])]
    return plan(steps, temporaries=[4 * N] * min(2, count - 1), **options)


def int32(value):
    return np.int32(value).tobytes()


def put(device, values):
    array = np.array(values, np.int32)
    allocation = device.allocate(array.nbytes)
    device.upload(allocation.address, array.ctypes.data, array.nbytes)
    return allocation


def get(device, allocation):
    array = np.empty(allocation.nbytes // 4, np.int32)
    device.download(array.ctypes.data, allocation.address, array.nbytes)
    return array.tolist()


def count(gpu, *endings):
    return sum(call.removesuffix("_v2").endswith(endings) for call in gpu.calls)
