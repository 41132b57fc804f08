import ctypes

import numpy as np
import pytest

from fusile.backends.cpu import llvm, runtime
from fusile.passes.target import NAMED_TARGETS
from tests.backends.cpu.programs import run_python


def argsort(keys):
    n, guard = len(keys), 32
    work, order = np.full(2 * n + guard, 77, keys.dtype), np.full(2 * n + guard, 77, np.int64)
    work[:n] = keys
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    signature(runtime.address(f"fusile_argsort{8 * keys.itemsize}"))(work.ctypes.data, order.ctypes.data, n)
    assert (work[2 * n :] == 77).all() and (order[2 * n :] == 77).all()
    return order[:n]


def distributions(n, dtype):
    rng, top = np.random.default_rng(n), np.iinfo(dtype).max
    uniform = rng.integers(0, top, n, dtype, endpoint=True)
    yield uniform
    yield np.sort(uniform)
    yield np.sort(uniform)[::-1]
    yield np.sort(uniform % 50)[::-1]
    yield uniform % 3
    yield np.full(n, top, dtype)
    yield rng.choice(np.array([0, 1, top - 1, top], dtype), n)
    yield uniform >> rng.integers(0, 8 * uniform.itemsize, n, dtype)
    yield rng.standard_normal(n).astype(f"f{uniform.itemsize}").view(dtype)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_the_order_is_numpys_stable_one(dtype):
    for n in [*range(70), 127, 128, 1000, 4097, 100_000]:
        for keys in distributions(n, dtype):
            assert np.array_equal(argsort(keys), np.argsort(keys, kind="stable")), n


@pytest.mark.parametrize("target", NAMED_TARGETS.values(), ids=NAMED_TARGETS)
def test_the_runtime_compiles_for_each_target_without_python(target):
    for source in (runtime.core_source(target), runtime.sort_source(32), runtime.sort_source(64)):
        code = llvm.to_object(source, target, 0)
        assert b"fusile_" in code and b"Py_" not in code


def test_a_sort_loads_only_for_code_that_calls_it():
    script = """
        from fusile.backends.cpu import runtime
        from tests.backends.cpu.programs import NOTHING, program
        program(NOTHING)
        print(runtime._sort.cache_info().currsize)
        call = "call void @fusile_argsort64(ptr null, ptr null, i64 0) ret"
        program(NOTHING.replace("ret", call) + "declare void @fusile_argsort64(ptr, ptr, i64)").launch()
        print(runtime._sort.cache_info().currsize)
    """
    assert run_python(script).split() == ["0", "1"]
