"""A `DeviceArray` by itself, and crossing to and from another library."""

import copy
import gc
import operator
import pickle
import types
import weakref

import numpy as np
import pytest

import fusile as fs
from fusile.backends import strided
from fusile.backends.triton import dlpack
from fusile.dialects.types import DTYPES
from tests.backends.triton.simulated import VENDORS, simulated

X = np.arange(24, dtype="f4").reshape(4, 6)


@pytest.fixture(params=VENDORS)
def gpu(request):
    with simulated(request.param, compiles=False, devices=2) as gpu:
        yield gpu


class Tensor:
    """Another library's, laid out as `values` is. It works on `stream`, and frees its memory when it is collected."""

    def __init__(self, gpu, values, stream=0, ordinal=0, offset=0):
        self.gpu, self.like, self.stream, self.ordinal = gpu, values, stream, ordinal
        self.address = gpu.foreign_allocation(bytes(offset) + values.tobytes("A"), ordinal) + offset
        weakref.finalize(self, gpu.foreign_free, self.address - offset)

    def __dlpack_device__(self):
        return dlpack.DEVICE_TYPES[self.gpu.vendor], self.ordinal

    def __dlpack__(self, *, stream, max_version):
        if not self.ordinal:
            self.gpu.make_wait(stream, self.stream)
        outline = strided.at(self.address, self.like, self.like.flags.writeable, self)
        return dlpack.lend(outline, self.__dlpack_device__(), max_version, is_copy=False)

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.address, not self.like.flags.writeable)}

    def fill(self, values):
        self.gpu.enqueue(self.stream, lambda: self.gpu.write(self.address, values.tobytes()))


def read_on(gpu, stream, address, nbytes):
    """What a kernel on another library's stream sees."""
    seen = []
    gpu.enqueue(stream, lambda: seen.append(gpu.read(address, nbytes)))
    gpu.finish(stream)
    return seen[0]


def jit(gpu, function):
    pytest.importorskip("triton")
    return fs.jit(function, target=gpu.vendor)


def double(x):
    x *= 2


def test_every_dtype_and_layout_goes_there_and_back(gpu):
    layouts = [X.T, X[::-1], X[::2, ::-3], np.broadcast_to(X[0], (2, 6)), X.astype(">f4"), X[:0], X[1, 2, ...]]
    for x in [*map(X.astype, DTYPES), *layouts]:
        d, dense = fs.to_device(x), x.astype(x.dtype.newbyteorder("="))
        described = operator.attrgetter("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "flags.c_contiguous")
        assert described(d) == described(dense) and strided.has_strides(d, dense.strides) and d.flags.writeable
        back = np.asarray(d)
        assert (type(back), back.dtype, back.tolist()) == (np.ndarray, dense.dtype, x.tolist())


def test_what_it_says_of_itself(gpu):
    d, one = fs.to_device((X, np.float32(2.5)))
    assert isinstance(one, fs.DeviceArray) and repr(d) == f"{d}" == f"DeviceArray(float32[4,6] on {gpu.vendor}:0)"
    assert (len(d), np.shape(d), np.ndim(d), np.size(d, 1), d.device) == (4, (4, 6), 2, 6, f"{gpu.vendor}:0")
    assert (float(one), int(one), bool(one), one.item(), f"{one:.2f}") == (2.5, 2, True, 2.5, "2.50")
    assert (str(one), f"{one}", repr(one)) == ("2.5", "2.5", f"DeviceArray(float32[] on {gpu.vendor}:0)")
    assert range(fs.to_device(np.uint8(3))) == range(3)
    assert np.asarray(d, "i1").tolist() == X.tolist() and np.array([one, one]).tolist() == [2.5, 2.5]
    for twin in (copy.copy(d), copy.deepcopy(d), pickle.loads(pickle.dumps(d))):
        assert twin._address != d._address and np.asarray(twin).tolist() == X.tolist()
    for misuse in (lambda: bool(d), lambda: len(one), lambda: range(one), lambda: np.asarray(d, copy=False)):
        with pytest.raises(fs.Error):
            misuse()


@pytest.mark.parametrize(
    "use",
    ["d + 1", "1 - d", "X * d", "X @ d", "-d", "d == d", "d[0]", "list(d)", "d.T", "d.sum()", "np.exp(d)", "np.sum(d)"],
)
def test_nothing_computes_on_the_host_unasked(use):
    with simulated(), pytest.raises(fs.Error, match="fs.jit.*np.asarray"):
        eval(use, {"d": fs.to_device(X), "X": X, "np": np})


def test_a_lent_array_is_ready_on_the_consumers_stream(gpu):
    negate = jit(gpu, np.negative)
    for stream in (None, gpu.foreign_stream(), 2 if gpu.vendor == "cuda" else 0):
        d = negate(fs.to_device(X))
        tensor = dlpack._opened(capsule := d.__dlpack__(stream=stream)).tensor
        assert (
            (tensor.device_type, tensor.device_id) == d.__dlpack_device__() == ({"cuda": 2, "rocm": 10}[gpu.vendor], 0)
        )
        assert read_on(gpu, stream, tensor.data, X.nbytes) == (-X).tobytes()
    d, stream = negate(fs.to_device(X + 1)), gpu.foreign_stream()
    tensor = dlpack._opened(capsule := d.__dlpack__(stream=-1)).tensor
    assert read_on(gpu, stream, tensor.data, X.nbytes) != (-X - 1).tobytes() and capsule


def test_lent_memory_is_not_reused_while_the_consumer_may_read_it(gpu):
    stream = gpu.foreign_stream()
    capsule = fs.to_device(X).__dlpack__(stream=stream)
    address, seen = dlpack._opened(capsule).tensor.data, []
    gpu.enqueue(stream, lambda: seen.append(gpu.read(address, X.nbytes)))
    del capsule
    np.asarray(fs.to_device(-X))
    gpu.finish()
    assert seen == [X.tobytes()]


@pytest.mark.skipif(not dlpack._NUMPY_HAS_VERSIONS, reason="NumPy 2.0 makes only legacy capsules")
def test_copies_and_other_devices(gpu):
    d, column, one = fs.to_device(X.T), jit(gpu, lambda x: x[:, 1])(fs.to_device(X)), fs.to_device(np.float32(3))
    for array, asked, values in [(d, True, X), (column, True, X[:, 1]), (one, None, np.float32(3))]:
        managed = dlpack._opened(capsule := array.__dlpack__(max_version=(1, 0), copy=asked))
        assert managed.flags == 2 and managed.tensor.data != array._address and capsule
        assert read_on(gpu, 0, managed.tensor.data, values.nbytes) == values.tobytes()
    assert dlpack._opened(capsule := one.__dlpack__(max_version=(1, 0), copy=False)).flags == 1
    assert np.from_dlpack(d, device="cpu").tolist() == X.T.tolist()
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (d.__dlpack_device__()[0], 1)}):
        with pytest.raises(BufferError, match="cannot be shared"):
            d.__dlpack__(**options)


def test_a_borrowed_array_is_the_same_memory_once_its_producer_is_done(gpu):
    tensor = Tensor(gpu, X.T, gpu.foreign_stream(), offset=4)
    tensor.fill(-X)
    d = fs.to_device({"x": tensor})["x"]
    assert (d._address, d.strides) == (tensor.address, X.T.strides) and np.asarray(d).tolist() == (-X.T).tolist()


def test_shared_memory_stays_in_order_with_the_default_stream(gpu):
    tensor, jitted = Tensor(gpu, X), jit(gpu, double)
    d = fs.to_device(tensor)
    for values in (X + 1, X + 2):
        tensor.fill(values)
        jitted(d)
        assert read_on(gpu, 0, tensor.address, X.nbytes) == (values * 2).tobytes()
    tensor.fill(X)
    assert np.asarray(d).tolist() == X.tolist()


def test_a_borrowed_array_goes_back_only_after_its_kernels(gpu):
    negate = jit(gpu, np.negative)
    negate(X)
    tensor = Tensor(gpu, X)
    cycle = [fs.to_device(tensor)]
    cycle.append(cycle)
    alive, result = weakref.ref(tensor), negate(cycle[0])
    del tensor, cycle
    gc.collect()
    assert alive() is not None
    assert np.asarray(result).tolist() == (-X).tolist() and alive() is None


def test_what_cannot_be_borrowed_or_written(gpu):
    frozen = X.copy()
    frozen.flags.writeable = False
    other = {"cuda": "rocm", "rocm": "cuda"}[gpu.vendor]
    tensor, add = Tensor(gpu, X), jit(gpu, np.add)
    misuses = {
        "not aligned": lambda: fs.to_device(Tensor(gpu, X, offset=2)),
        f"not on a {other} one": lambda: fs.to_device(tensor, other),
        "fs.to_device, which shares": lambda: add(tensor, 1),
        "shares memory": lambda: jit(gpu, lambda x, y: np.add(x, y, out=x))(fs.to_device(tensor), fs.to_device(tensor)),
        f"{gpu.vendor}:0 and on {gpu.vendor}:1": lambda: add(*fs.to_device([X, Tensor(gpu, X, ordinal=1)])),
        "read-only": lambda: jit(gpu, double)(fs.to_device(Tensor(gpu, frozen))),
    }
    for words, misuse in misuses.items():
        with pytest.raises(fs.Error, match=words):
            misuse()


def test_a_call_runs_on_the_gpu_that_has_its_arrays(gpu):
    result = jit(gpu, np.add)(fs.to_device(Tensor(gpu, X, ordinal=1)), X)
    assert result.device == f"{gpu.vendor}:1" and np.asarray(result).tolist() == (X + X).tolist()


def test_another_librarys_host_array_is_copied(gpu):
    kind = type("Host", (), {"__dlpack__": lambda _, **kw: X.T.__dlpack__(), "__dlpack_device__": lambda _: (1, 0)})
    assert np.asarray(fs.to_device(kind())).tolist() == X.T.tolist()


def test_a_full_device_is_a_memory_error_and_recovers():
    with simulated(memory=1 << 16):
        kept = types.SimpleNamespace(first=fs.to_device(np.zeros(6000)))
        with pytest.raises(MemoryError, match="no room") as caught:
            fs.to_device(np.ones(6000))
        assert isinstance(caught.value, fs.Error)
        del kept.first
        assert np.asarray(fs.to_device(np.ones(6000))).all()
