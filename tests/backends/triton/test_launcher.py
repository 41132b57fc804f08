"""NumPy operands, on the interpreter and on a simulated device."""

import contextlib

import numpy as np
import pytest

import fusile as fs
from fusile.dialects.types import BFLOAT16
from tests.backends.cpu.test_launcher import NUMBERS
from tests.backends.triton.simulated import VENDORS, simulated

pytest.importorskip("triton")


@pytest.fixture(params=["triton-interpreter", *VENDORS])
def target(request):
    with simulated(request.param, compiles=False) if ":" in request.param else contextlib.nullcontext():
        yield request.param


def launcher(function, *args, target):
    return fs.jit(function).compile(*args, target=target)._launch


def increment(x):
    x += 1
    return x * 2


def misaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "u8", "f2", BFLOAT16, "f4"])
def test_numbers_convert_as_on_the_cpu(dtype):
    spec = fs.Spec((), dtype)
    ours, theirs = (launcher(np.copy, spec, target=target) for target in ("triton-interpreter", "cpu"))
    for number in [*NUMBERS, spec.dtype.type(1), np.int16(1), "1", None, [1], np.ones((), dtype), np.ones(1, dtype)]:
        assert repr(ours(number)) == repr(theirs(number)), number


def test_operands_that_do_not_fit_are_declined_untouched(target):
    launch = launcher(increment, fs.Spec(("N", 2), "f4"), target=target)
    x, frozen = np.zeros((2, 2), "f4"), np.zeros((2, 2), "f4")
    frozen.flags.writeable = False
    for other in (x.astype("f8"), x.astype(">f4"), x.T, x[:1], x[0], frozen, np.ma.array(x), x.tolist(), 1.0):
        assert launch(other, 2) is None
    assert launch(x) is launch(x, 2, 2) is launch(x, 2.0) is launch(x, -2) is launch(x, 2**64 + 2) is None
    assert not x.any()
    (result,) = launch(x, np.int64(2))
    assert (x == 1).all() and (result == 2).all() and launch(x[:0], 0)[0].shape == (0, 2)


@pytest.mark.parametrize("dtype", ["?", BFLOAT16])
def test_results_are_ordinary_arrays(target, dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    (result,) = launcher(lambda x: x[::-1].copy(), x, target=target)(x)
    assert (type(result), result.dtype, result.tolist()) == (np.ndarray, x.dtype, x[::-1].tolist())
    assert result.flags.owndata and result.flags.writeable and result.flags.c_contiguous


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, ::-1], np.s_[::-2, 1::2], np.s_[1, 2, ...], np.s_[:0]])
def test_writes_reach_the_elements_of_any_layout_and_nothing_else(target, index, tmp_path):
    mapped, jitted = np.memmap(tmp_path / "x", "f4", "w+", shape=(4, 6)), fs.jit(increment, target=target)
    mapped[:] = np.arange(24).reshape(4, 6)
    for base in (np.array(mapped), misaligned(mapped), mapped, np.array(mapped, order="F")):
        expected = np.array(base)
        assert jitted(base[index]).tolist() == increment(expected[index]).tolist()
        assert base.tolist() == expected.tolist()


def test_a_broadcast_is_read(target):
    x = np.broadcast_to(misaligned(np.arange(3.0))[::-1], (4, 3))
    assert fs.jit(np.negative, target=target)(x).tolist() == (-x).tolist()


def test_an_index_out_of_range_raises(target):
    take = fs.jit(lambda x, index: x[index], target=target)
    assert take(np.arange(3.0), np.array([-1, 0])).tolist() == [2, 0]
    with pytest.raises(IndexError, match="7") as caught:
        take(np.arange(3.0), np.array([0, 7]))
    assert isinstance(caught.value, fs.Error)


@pytest.mark.parametrize("size", [2**24, 2**32, 2**62])
def test_a_result_too_large_is_a_memory_error(target, size):
    launch = launcher(lambda x: np.ones((len(x), len(x))), fs.Spec(("N", 0), "?"), target=target)
    with pytest.raises(MemoryError) as caught:
        launch(np.empty((size, 0), "?"), size)
    assert isinstance(caught.value, fs.Error)


def test_the_gaps_of_a_sparse_view_stay_on_the_host():
    base = np.zeros((64, 1 << 14), "f4")
    with simulated(memory=base.nbytes // 8, compiles=False):
        assert fs.jit(increment, target="cuda")(base[:, 3]).tolist() == [2] * 64
    assert base.sum() == base[:, 3].sum() == 64


def test_a_programs_own_table_is_sent_once_and_a_callers_array_each_time():
    weights = np.arange(3.0)
    weights.flags.writeable = False
    jitted = fs.jit(lambda: weights * np.array([5.0, 3.0, 8.0]), target="cuda")
    with simulated(compiles=False) as gpu:
        jitted()
        weights.flags.writeable = True
        weights += 1
        weights.flags.writeable = False
        gpu.calls.clear()
        assert jitted().tolist() == [5, 6, 24]
        assert sum("HtoD" in call for call in gpu.calls) == 1


def test_only_a_launch_touches_the_device_and_it_must_be_the_right_one():
    with simulated("cuda:sm_80", compiles=False) as gpu:
        program = fs.jit(increment).compile(np.zeros(3), target="cuda:sm_90")
        assert "def kernel" in program.stages["triton"] and not gpu.calls
        with pytest.raises(fs.Error, match="compiled for cuda:sm_90, but the GPU .* is cuda:sm_80"):
            program(np.zeros(3))


def test_a_profile_has_a_time_for_each_launch_on_a_device_only():
    x = np.zeros(3)
    with simulated(compiles=False):
        profile = fs.jit(increment, target="cuda").compile(x)._compiled.profile
        assert profile(x) == pytest.approx([1e-3]) and x.tolist() == [1, 1, 1]
        with pytest.raises(TypeError, match=r"float64\[3\]"):
            profile(x[1:])
    with pytest.raises(fs.Error, match="interpreter"):
        fs.jit(increment, target="triton-interpreter").compile(x)._compiled.profile(x)
