"""The producer and the consumer, over host memory, where NumPy, PyTorch and JAX can be the other side."""

import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest

import fusile as fs
from fusile.backends import strided
from fusile.backends.triton import dlpack
from fusile.dialects.types import BFLOAT16, DTYPES
from tests.backends.cpu.programs import run_python

needs_versions = pytest.mark.skipif(not dlpack._NUMPY_HAS_VERSIONS, reason="NumPy 2.0 makes only legacy capsules")
VERSIONS = [None, pytest.param((1, 3), marks=needs_versions)]


class Lent:
    def __init__(self, array, version=(1, 0), edit=lambda managed: None):
        self.array, self.version, self.edit = array, version, edit

    def __dlpack_device__(self):
        return dlpack.HOST, 0

    def __dlpack__(self, *, max_version=None, **options):
        capsule = dlpack.lend(self.array, (dlpack.HOST, 0), max_version and self.version, is_copy=False)
        self.edit(dlpack._opened(capsule))
        return capsule


def borrowed(producer):
    loan = dlpack.Loan(producer, stream=None)
    return strided.at(loan.address, loan, loan.writeable, loan)


def offsets(structure):
    return {name: getattr(structure, name).offset for name, _ in structure._fields_}, ctypes.sizeof(structure)


def test_the_structures_are_laid_out_as_in_the_header():
    tensor = dict(data=0, device_type=8, device_id=12, ndim=16, code=20, bits=21, lanes=22)
    assert offsets(dlpack._Tensor) == (dict(tensor, shape=24, strides=32, byte_offset=40), 48)
    assert offsets(dlpack._Legacy) == (dict(tensor=0, context=48, deleter=56), 64)
    assert offsets(dlpack._Versioned) == (dict(major=0, minor=4, context=8, deleter=16, flags=24, tensor=32), 80)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout_comes_back_with_no_copy(dtype, version):
    base = np.arange(24).reshape(4, 6).astype(dtype)
    for x in (base, base.T, base[::-2, 1::2], base[1, 2, ...]):
        y = borrowed(Lent(x, version))
        assert (y.dtype, y.shape, y.strides, y.ctypes.data) == (x.dtype, x.shape, x.strides, x.ctypes.data)
        assert y.tobytes() == x.tobytes()


def test_an_offset_and_absent_strides_are_read():
    def edit(managed):
        managed.tensor.data -= 256
        managed.tensor.byte_offset, managed.tensor.strides = 256, None

    x = np.arange(6.0).reshape(2, 3)
    assert borrowed(Lent(x, edit=edit)).tolist() == x.tolist()


@needs_versions
def test_only_what_is_said_to_be_writeable_is():
    x = np.zeros(3)
    assert borrowed(Lent(x)).flags.writeable and not borrowed(Lent(x, None)).flags.writeable
    for read_only in (False, True):
        producer = Lent(x, None)
        producer.__cuda_array_interface__ = {"data": (0, read_only)}
        assert borrowed(producer).flags.writeable is not read_only
    x.flags.writeable = False
    assert not borrowed(Lent(x)).flags.writeable and not np.from_dlpack(Lent(x)).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        Lent(x).__dlpack__()


def test_a_producer_that_knows_no_versions_is_asked_again():
    class Old:
        def __dlpack__(self, stream):
            return np.arange(3).__dlpack__()

    assert borrowed(Old()).tolist() == [0, 1, 2]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("take", [borrowed, lambda producer: producer.__dlpack__(max_version=(1, 0))])
def test_memory_lives_as_long_as_its_loan_or_its_unused_capsule(take, version):
    x = np.zeros(3)
    alive, held = weakref.ref(x), [take(Lent(x, version))]
    del x
    assert alive() is not None
    held.clear()
    assert alive() is None


def test_a_capsule_is_used_once():
    class Same:
        capsule = np.zeros(3).__dlpack__()

        def __dlpack__(self, **options):
            return self.capsule

    borrowed(Same())
    with pytest.raises(BufferError, match="used_dltensor"):
        borrowed(Same())


@needs_versions
@pytest.mark.parametrize(
    "edit, kind",
    [
        (lambda managed: setattr(managed, "major", 2), BufferError),
        (lambda managed: setattr(managed.tensor, "code", 3), TypeError),
        (lambda managed: setattr(managed.tensor, "lanes", 4), TypeError),
    ],
)
def test_a_tensor_that_is_refused_is_given_back(edit, kind):
    x = np.zeros(3)
    alive = weakref.ref(x)
    with pytest.raises(kind) as caught:
        borrowed(Lent(x, edit=edit))
    assert isinstance(caught.value, fs.Error)
    del x, caught
    gc.collect()
    assert alive() is None


def test_dropping_either_end_keeps_a_pending_exception():
    for take in (borrowed, Lent.__dlpack__):
        with pytest.raises(ZeroDivisionError):
            print(take(Lent(np.zeros(3))), 1 / 0)


def test_the_deleter_runs_on_another_thread_without_the_gil():
    x = np.zeros(3)
    alive, capsule = weakref.ref(x), Lent(x).__dlpack__()
    managed = dlpack._opened(capsule)
    dlpack._rename(capsule, dlpack._USED_NAMES[type(managed)])
    del x, capsule
    deleter = ctypes.cast(managed.deleter, ctypes.CFUNCTYPE(None, ctypes.c_void_p))
    thread = threading.Thread(target=deleter, args=[ctypes.addressof(managed)])
    assert alive() is not None
    thread.start()
    thread.join()
    assert alive() is None


def test_a_process_can_end_with_tensors_out():
    source = """
        import ctypes, sys, numpy as np
        from fusile.backends.triton import dlpack
        sys.stderr = sys.stdout
        sys.kept = dlpack.Loan(np.zeros(3), None), dlpack.lend(np.zeros(3), (2, 0), None, False)
        capsule = dlpack.lend(np.zeros(3), (2, 0), None, False)
        managed = dlpack._opened(capsule)
        dlpack._rename(capsule, dlpack._USED_NAMES[type(managed)])
        ctypes.CDLL(None).__cxa_atexit(managed.deleter, ctypes.byref(managed), None)
        print("done")
    """
    assert run_python(source) == "done"


def test_each_vendor_has_its_own_numbers_for_streams():
    assert [dlpack.consumer_stream("cuda", stream) for stream in (None, -1, 1, 2, 4096)] == [1, None, 1, 2, 4096]
    assert [dlpack.consumer_stream("rocm", stream) for stream in (None, -1, 0, 4096)] == [0, None, 0, 4096]
    for vendor, stream in [("cuda", 0), ("rocm", 1), ("rocm", 2), ("cuda", -2), ("cuda", "1"), ("rocm", 2**64)]:
        with pytest.raises(fs.Error, match=f"not a {vendor} stream"):
            dlpack.consumer_stream(vendor, stream)


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_shares_memory_both_ways(dtype, version):
    torch = pytest.importorskip("torch")
    x = np.arange(24).reshape(4, 6).astype(dtype)[1:, ::2].T
    tensor = torch.from_dlpack(Lent(x, version))
    assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, dtype.name), x.ctypes.data)
    assert tensor.tolist() == x.tolist()
    y = borrowed(tensor[1:])
    del tensor
    y[0, 0] = 0
    assert (y.dtype, y.tolist()) == (dtype, x[1:].tolist()) and x[1, 0] == 0


@pytest.mark.slow
def test_pytorch_says_why_it_will_not_lend():
    torch = pytest.importorskip("torch")
    with pytest.raises(fs.Error, match="detach"):
        borrowed(torch.ones(3, requires_grad=True))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.dtype(bool), np.dtype("i1"), np.dtype("u4"), BFLOAT16, np.dtype("f4")])
def test_jax_arrays_cross_both_ways_and_are_read_only(dtype):
    numpy = pytest.importorskip("jax.numpy")
    x = np.arange(6).reshape(2, 3).astype(dtype)
    array = numpy.from_dlpack(Lent(x))
    y = borrowed(array)
    assert array.dtype == y.dtype == dtype and array.tolist() == y.tolist() == x.tolist()
    assert y.ctypes.data == array.unsafe_buffer_pointer() and not y.flags.writeable
