import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

from fusile.backends.cpu.launcher import Signature
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.context import workspace
from fusile.dialects.sizes import symbol
from fusile.dialects.types import BFLOAT16, ELEMENT_NAMES
from fusile.errors import CheckFailed, Error
from tests.backends.cpu.programs import COPY, NOTHING, program, tensor

N, M = symbol("N"), symbol("M")


def copier(type_, **options):
    """`launch(bytes, x, *symbols)` returns a copy of `x`."""
    return program(COPY.replace("LAST", "2"), [tensor("i8"), type_], [type_], **options).launch


def accepts(launch, *operands):
    return launch(*operands) is not None


@pytest.mark.parametrize("is_tiny", [False, True])
@pytest.mark.parametrize("dtype", ELEMENT_NAMES)
def test_an_array_of_its_own_dtype_and_no_other_goes_through(dtype, is_tiny):
    launch = copier(tensor(dtype, 2, 3), is_tiny=is_tiny)
    x = np.arange(6).reshape(2, 3).astype(dtype)
    for operand in (x, pickle.loads(pickle.dumps(x))):
        (result,) = launch(x.nbytes, operand)
        assert (type(result), result.dtype, result.tolist()) == (np.ndarray, dtype, x.tolist())
    others = [other for other in (*ELEMENT_NAMES, "V2", "S2", "M8[s]", "O", "c8", ">f4", ">i2") if other != dtype]
    assert not any(accepts(launch, 0, np.zeros((2, 3), other)) for other in others)


def test_equivalent_descriptors_match():
    assert copier(tensor("i8", 1))(8, np.array([7], np.longlong))[0].tolist() == [7]
    assert copier(tensor("i8"))(8, np.longlong(7))[0].tolist() == 7


def test_only_plain_and_mapped_arrays_match(tmp_path):
    launch = program(NOTHING, [tensor("f8", 2, 2)]).launch
    x = np.ones((2, 2))
    assert launch(x) == launch(np.memmap(tmp_path / "x", "f8", "w+", shape=(2, 2))) == ()
    for other in (np.ma.array(x), x.view(np.matrix), x.tolist(), None, 1.0, np.float64(1), x[0], x[None], x[:1], x.T):
        assert launch(other) is None
    assert launch() is launch(x, x) is None


def test_strides_must_match_where_they_matter():
    base = np.zeros((4, 6), "f4")
    views = [base[:2, :3], base[::-2, ::2], base.T[:2, :3], np.broadcast_to(base[0, :3], (2, 3)), base[:2, :3].copy()]
    for view in views:
        launch = program(NOTHING, [tensor("f4", 2, 3)], strides=[tuple(s // 4 for s in view.strides)]).launch
        assert [accepts(launch, other) for other in views] == [other is view for other in views]
    assert accepts(program(NOTHING, [tensor("f4", 1, 3)]).launch, base[::-1][:1, :3])
    assert accepts(program(NOTHING, [tensor("f4", 0, 3)]).launch, base[:0, ::2])


def test_a_written_argument_must_be_a_writeable_array():
    launch = program(COPY.replace("LAST", "2"), [tensor("i8"), tensor("f8"), tensor("f8")], written=[2]).launch
    out = np.zeros(())
    assert launch(8, 2.5, out) == () and out == 2.5
    out.flags.writeable = False
    assert launch(8, 1.0, out) is launch(8, 1.0, np.float64(0)) is launch(8, 1.0, 0.0) is None
    assert out == 2.5


NUMBERS = [True, False, 0, 1, -1, 127, 128, -129, 255, 256, 65504, 70000, 2**31, 2**63 - 1, 2**63, -(2**63), 2**64]
NUMBERS += [2**60 + 2**36 + 1, 10**400, 0.1, -0.0, 1e-50, 65519.0, 65520.0, 1e39, float("inf"), float("nan")]


@pytest.mark.parametrize("dtype", ELEMENT_NAMES)
def test_python_numbers_convert_as_in_numpy_unless_they_overflow(dtype):
    launch = copier(tensor(dtype))
    for number in NUMBERS:
        if dtype.kind in "biu":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            expected = dtype.type(number) if isinstance(number, int) and low <= number <= high else None
        elif number == 10**400:
            expected = None
        else:
            with np.errstate(over="ignore"):
                expected = dtype.type(float(number) if dtype == BFLOAT16 else number)
            expected = expected if np.isfinite(expected) == np.isfinite(float(number)) else None
        results = launch(dtype.itemsize, number)
        assert (results and results[0].tobytes()) == (None if expected is None else expected.tobytes()), number


@pytest.mark.parametrize("dtype", ELEMENT_NAMES)
def test_a_numpy_scalar_needs_the_same_dtype(dtype):
    launch = copier(tensor(dtype))
    (result,) = launch(dtype.itemsize, dtype.type(1))
    assert (type(result), result.shape, result.dtype, result.item()) == (np.ndarray, (), dtype, 1)
    assert not any(accepts(launch, 0, other.type(1)) for other in ELEMENT_NAMES if other != dtype)
    assert not any(accepts(launch, 0, other) for other in ("1", None, 1j, [1]))


def test_sizes_follow_the_symbols():
    launch = program(NOTHING, [tensor("f4", M, N + 1)], [tensor("i2", N * M, N // 2)], symbols=["M", "N"]).launch
    for m, n in [(3, 4), (0, 5), (1, 0), (3, 4), (np.int64(200), 300)]:
        assert launch(np.zeros((m, n + 1), "f4"), m, n)[0].shape == (n * m, n // 2)
    x = np.zeros((3, 5), "f4")
    assert not any(accepts(launch, x, *values) for values in [(4, 3), (3, 4.0), (3, -4), (3, 2**64 + 4), (3,)])


def test_main_gets_the_symbols_and_can_fail_a_check():
    source = """define i64 @main(ptr %call, ptr %buffers, ptr %symbols) {
      %status = load i64, ptr %symbols
      %place = getelementptr i64, ptr %symbols, i64 1
      %detail = load i64, ptr %place
      %negated = sub i64 0, %detail
      store i64 %negated, ptr %call
      ret i64 %status
    }"""
    launch = program(source, symbols=["M", "N"]).launch
    assert launch(0, 9) == ()
    with pytest.raises(CheckFailed) as caught:
        launch(3, 2**40)
    assert (caught.value.number, caught.value.detail) == (2, -(2**40))


@pytest.mark.parametrize("size", [2**24, 2**31, 2**32, 2**62])
def test_a_result_too_large_is_a_memory_error(size):
    launch = program(NOTHING, results=[tensor("f4", 3), tensor("f4", N, N)], symbols=["N"]).launch
    with pytest.raises(MemoryError) as caught:
        launch(size)
    assert isinstance(caught.value, Error)
    assert get_handler_name() == "default_allocator"


def test_a_runtime_failure_is_a_memory_error():
    with pytest.raises(MemoryError, match="not enough memory"):
        program(NOTHING.replace("i64 0", "i64 -1")).launch()


def test_large_results_are_ordinary_arrays_from_the_pool():
    launch = copier(tensor("f8", 10**6))
    x = np.arange(1e6)
    (first,) = launch(x.nbytes, x)
    assert first.flags.owndata and first.flags.writeable and first.flags.c_contiguous and first.ctypes.data % 64 == 0
    assert get_handler_name(first) == "fusile" and get_handler_name() == "default_allocator"
    view = first[5:]
    del first
    (second,) = launch(x.nbytes, -x)
    assert view[0] == 5 and not np.shares_memory(view, second)
    for size in (3 * 10**6, 10):
        second.resize(size, refcheck=False)
        assert second[:10].tolist() == (-x[:10]).tolist() and not second[10**6 :].any()


def test_a_thousand_operands():
    arguments = [tensor("i8"), *[tensor("f4", 3)] * 999]
    launch = program(COPY.replace("LAST", "1499"), arguments, [tensor("f4", 3)] * 500).launch
    results = launch(12, *np.arange(2997, dtype="f4").reshape(999, 3))
    assert len(results) == 500 and results[-1].tolist() == [0, 1, 2]


def test_calls_leak_nothing():
    x = np.zeros(10**4, "f4")
    launch = program(NOTHING, [tensor("f2"), tensor("f4", N)], [tensor("f4", N)] * 2, symbols=["N"]).launch
    fail = program(NOTHING.replace("i64 0", "i64 1"), results=[tensor("f4", 100)]).launch

    def exercise():
        for _ in range(300):
            assert launch(0.5, x, x.size) and not launch(1e9, x, x.size) and not launch(0.5, x, -1)
            with pytest.raises(CheckFailed):
                fail()
        # CPython's attribute cache holds on to a varying number of the names that NumPy looks up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        while gc.collect():  # What earlier tests left may take several rounds.
            pass
        return tracemalloc.get_traced_memory()[0], sys.getrefcount(x), sys.getrefcount(x.dtype)

    tracemalloc.start()
    try:
        before, after = exercise(), exercise()
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 2000 and after[1:] == before[1:]


def test_launch_outlives_its_launcher():
    launch = copier(tensor("f8"))
    gc.collect()
    assert launch(8, 1.5)[0] == 1.5


@pytest.mark.parametrize("size, is_tiny", [(8, True), (10**6, False), (N, False)])
def test_the_signature_is_read_from_the_ir(size, is_tiny):
    with workspace():
        module = new_module({"N": 4} if size is N else {})
        builder = Builder(module)
        x, y = builder.argument(tensor("f4", size), (2,)), builder.argument(tensor("f4", size))
        builder.finish([builder.op("add", x, y), builder.op("less", x, y)], writes={0: 1})
        signature = Signature.of(module)
    assert (signature.strides, signature.written, signature.is_tiny) == ([(2,), (1,)], {1}, is_tiny)
    assert signature.results == [tensor("?", size)]
