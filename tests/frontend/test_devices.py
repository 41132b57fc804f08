"""Device arrays in jitted functions, on a simulated GPU."""

import collections
import copy
import dataclasses
import functools
import gc
import sys
import weakref

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton.arrays import to_host
from fusile.backends.triton.runtime import device, driver
from fusile.frontend import reach
from tests.backends.triton.simulated import VENDORS, simulated
from tests.frontend.calling import X, assert_same, programs, refusal

pytest.importorskip("triton")

Pair = collections.namedtuple("Pair", "a b")
TABLE = None


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    weights: object
    power: int = 2


@pytest.fixture(params=VENDORS)
def jit(request):
    with simulated(request.param, compiles=False) as gpu:
        yield functools.partial(fs.jit, target=gpu.vendor)


@pytest.fixture(params=["compiled", "eager"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("FUSILE_EAGER", str(int(request.param == "eager")))


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(device, "_drivers", {})
    monkeypatch.setattr(driver, "_library_paths", lambda vendor: iter(["no-such-library.so"]))


def is_array(value):
    return isinstance(value, fs.DeviceArray | np.ndarray | np.generic)


def fetched(tree):
    """On the host. Each array must have been on the device."""
    assert all(isinstance(value, fs.DeviceArray) for _, value in reach.walk({"": tree}) if is_array(value))
    return reach.mapped(tree, is_array, to_host)


def agrees(jitted, *args):
    theirs, ours = copy.deepcopy(args), fs.to_device(args)
    assert_same(fetched(jitted(*ours)), jitted.__wrapped__(*theirs))
    assert_same(fetched(ours), theirs)


def increment(x):
    x += 1
    return x


def test_a_pytree_keeps_its_structure(jit):
    other = Layer("no arrays")
    tree = {"pair": Pair(X, [X, 2, None]), "layer": Layer(X.T), "other": other, "default": collections.defaultdict(int)}
    moved = fs.to_device(tree)
    assert moved["pair"].a is moved["pair"].b[0] and tree["pair"].b[0] is X and moved["other"] is other
    assert fs.to_device(moved)["layer"].weights is moved["layer"].weights
    assert_same(fetched(moved), tree)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: {"sum": x.sum(), "any": (x > 3).any(), "is_array": isinstance(x, np.ndarray), "type": type(x)},
        lambda x: (x.T * 2, (x + 1)[::-1, 1:], (x - 1).view("i8"), np.broadcast_to(x[0] * 2, (2, 3))),
        lambda x: (x[1, 2], x[1, 2, ...], x[:0], x.T[::2]),
        lambda x: np.multiply(x[0], 2, out=x[1]),
    ],
)
def test_results_stay_on_the_device(jit, either_way, function):
    agrees(jit(function), X.copy())


def test_a_view_of_an_argument_or_a_result_shares_its_memory(jit, either_way):
    d = fs.to_device(X)
    same, column = jit(lambda x: (x, x[::-1, 1]))(d)
    assert same is d and jit(increment)(column) is column
    assert fetched(d).tolist() == [[1, 3, 3], [4, 6, 6]]


def test_results_that_share_memory_go_on_sharing_it(jit):
    whole, row, frozen = jit(lambda x: (y := x * 2, y[1], np.broadcast_to(y, (2, 2, 3))))(fs.to_device(X))
    jit(increment)(row)
    assert fetched(whole).tolist() == fetched(frozen)[1].tolist() == [[2, 4, 6], [9, 11, 13]]
    assert "read-only" in refusal(jit(increment), frozen, kind=ValueError)


def test_a_scalar_is_never_written_but_an_array_of_rank_0_is(jit, either_way):
    jitted, total, cell = jit(increment), jit(lambda x: x.sum())(fs.to_device(X)), fs.to_device(np.array(1.0))
    for _ in range(2):
        assert (float(jitted(total)), float(total), jitted(np.float64(21))) == (22, 21, 22)
        assert jitted(cell) is cell and jitted(np.array(1.0)) == 2
    assert float(cell) == 3 and programs(jitted) <= 2


def test_one_program_serves_both_kinds_of_array(jit):
    @jit(dynamic={"x": {0: "B"}, "y": {0: "B"}})
    def update(x, y):
        x += y
        return x[1:], y.max()

    for rows, places in enumerate([(fs.to_device, np.array), (np.array, np.array), (np.array, fs.to_device)], 2):
        x, y = (place(np.full((rows, 3), value)) for place, value in zip(places, (1.0, 2.0)))
        rest, largest = update(x, y)
        assert type(rest) is type(x) and isinstance(largest, fs.DeviceArray) == (fs.to_device in places)
        assert np.asarray(rest).tolist() == [[3] * 3] * (rows - 1) and float(largest) == 2
    assert programs(update) == 1


def test_arguments_that_share_memory(jit):
    @jit
    def add(x, y):
        x += y

    d, expected = fs.to_device(np.arange(6.0)), np.arange(6.0)
    even, odd, front = jit(lambda x: (x[::2], x[1::2], x[:5:2]))(d)
    add(even, odd), add(d, d)
    expected[::2] += expected[1::2]
    assert fetched(d).tolist() == (expected * 2).tolist()
    assert "shares memory" in refusal(add, even, front)


def test_captured_arrays_are_read_written_and_replaced(jit, either_way, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", table := fs.to_device(np.zeros(3)))
    scales, rows = fs.to_device((np.full(3, 2.0), np.ones(3))), []

    class Model:
        bias = fs.to_device(np.ones(3))

        def __init__(self):
            self.mean, self.mask = fs.to_device(np.zeros(3)), np.array([1.0, 1.0, 0.0])

        @jit
        def step(self, x, shift=scales[1]):
            TABLE[:] += x
            self.mean = self.mean + x * scales[0] * self.mask + self.bias + shift
            rows.append(TABLE[1:])

    model, before = Model(), scales
    for _ in range(2):
        model.step(X[0])
    assert TABLE is table and scales is before and type(model.mask) is np.ndarray
    assert_same(
        fetched([table, model.mean, rows[0], Model.bias]), [X[0] * 2, np.array([8.0, 12, 4]), X[0, 1:] * 2, np.ones(3)]
    )


def test_eager_mode_shows_values_and_keeps_the_writes_before_an_error(jit):
    seen = []

    def fail(x, view, y):
        x[0] = 7
        seen.append(f"{view[0]} {y[0, 0]}")
        raise KeyError

    d = fs.to_device(X)
    bound = functools.partial(fail, d, jit(lambda x: x[:, 1])(d), y=d)
    with fs.eager(), pytest.raises(KeyError):
        jit(bound)()
    assert seen == ["7.0 7.0"] and bound.args[0] is bound.keywords["y"] is d and fetched(d)[0].tolist() == [7] * 3


def test_device_memory_is_freed_without_the_garbage_collector(jit, either_way):
    gc.disable()
    try:
        tree = fs.to_device({"x": [X]})
        result = jit(lambda tree: increment(tree["x"][0]) * 2)(tree)
        allocations = [weakref.ref(array._memory.owner) for array in (tree["x"][0], result)]
        del tree, result
        assert [alive() for alive in allocations] == [None, None]
    finally:
        gc.enable()


def test_programs_take_them(jit):
    d = fs.to_device(X)
    for example in (d, X, fs.Spec(("B", 3), "f8")):
        program = jit(np.negative).compile(example)
        assert_same([fetched(program(d)), program(X)], [-X, -X])
    assert "strides" in refusal(program, fs.to_device(np.asfortranarray(X)), kind=ValueError)
    assert "is a DeviceArray" in refusal(fs.jit(np.negative).compile(X), d, kind=TypeError)


def test_where_they_cannot_go(jit):
    d = fs.to_device(X)
    for target in ("cpu", "triton-interpreter"):
        jitted = fs.jit(increment, target=target)
        jitted(X.copy())
        assert f"`x` is on the GPU {d.device}" in refusal(jitted, d, kind=TypeError)
    assert "static" in refusal(jit(increment, static="x"), d, kind=TypeError)
    refusal(jit(lambda x: fs.to_device(x)), d, line="to_device")
    refusal(fs.to_device, X, "cpu", kind=ValueError)
    for other in (X.astype(object), np.ma.array(X), type("Frame", (), {"__array__": None})()):
        refusal(fs.to_device, [other], kind=TypeError)


def test_a_function_for_a_gpu_needs_one_only_to_run(no_driver):
    jitted = fs.jit(increment, target="cuda")
    with fs.eager():
        assert jitted(np.zeros(1)) == 1
    assert "tl.store" in jitted.compile(X.copy(), target="cuda:sm_90").stages["triton"]
    with pytest.raises(fs.Error, match="NVIDIA's GPU driver"):
        jitted(X.copy())
    assert all(vendor in refusal(fs.to_device, X) for vendor in ("NVIDIA", "AMD"))


def test_arrays_move_without_triton_and_a_call_asks_for_it(jit, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    d = fs.to_device(X)
    with pytest.raises(fs.Error, match="pip install"):
        jit(increment)(d)
    assert_same(fetched(d), X)


def test_the_outermost_function_decides_the_target_and_tf32():
    def rounds(inner, outer):
        product = fs.jit(lambda x: x @ x, target="rocm", tf32=inner)
        program = fs.jit(lambda x: product(x), tf32=outer).compile(fs.Spec((64, 64), "f4"), target="cuda:sm_90")
        return '"tf32"' in program.stages["triton"]

    assert rounds(inner=False, outer=True) and not rounds(inner=True, outer=False)
