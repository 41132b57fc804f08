import dataclasses
import functools
import re
import tracemalloc

import numpy as np
import pytest

import fusile as fs
from tests.backends.triton.simulated import simulated


def ramp(*shape):
    return np.arange(1.0, 1 + np.prod(shape)).reshape(shape)


def adam(params, state, grads):
    m = {k: 0.9 * state["m"][k] + 0.1 * grads[k] for k in params}
    v = {k: 0.999 * state["v"][k] + 0.001 * grads[k] ** 2 for k in params}
    new = {k: params[k] - 0.01 * m[k] / (np.sqrt(v[k]) + 1e-8) for k in reversed(params)}
    return {"v": v, "m": m}, new


def adam_arguments(n):
    def tree(scale):
        return {"a": scale * ramp(n, 4), "b": -scale * ramp(n, 4), "c": scale * ramp(n)}

    return tree(1), {"m": tree(2), "v": {k: x * x for k, x in tree(3).items()}}, tree(4)


def test_adam_updates_each_array_in_place(target):
    params, state, grads = adam_arguments(5)
    expected_state, expected = adam(params, state, grads)
    step = fs.jit(adam, donate=("params", "state"))
    new_state, new = step(params, state, grads)
    for old, got, want in [(params, new, expected), *((state[k], new_state[k], expected_state[k]) for k in "mv")]:
        for k in old:
            assert got[k] is old[k]
            np.testing.assert_allclose(got[k], want[k], rtol=1e-14)
    np.testing.assert_array_equal(grads["a"], 4 * ramp(5, 4))
    program = step.compile(params, state, grads)
    assert re.search(r'tile\.arena = "?0\b', program.stages["tiled"])
    assert "@copy" not in program.stages["fused"]


def test_a_scalar_that_updates_share_costs_no_copy():
    def step(weights, t):
        rate = np.exp(-t) / np.log(t) ** t
        return [w - rate * w for w in weights]

    weights, t, jitted = [k * ramp(8, 40) for k in range(6)], np.array(2.0), fs.jit(step, donate="weights")
    expected = step(weights, t)
    np.testing.assert_allclose(jitted(weights, t), expected, rtol=1e-14)
    assert "@copy" not in jitted.compile(weights, t).stages["fused"]


def test_an_update_that_is_then_summed_costs_no_copy():
    def step(momentum, g):
        momentum = 0.5 * momentum + g
        return momentum, momentum / np.abs(momentum).max()

    momentum, g = np.arange(96.0).reshape(8, 12), np.ones((8, 12))
    program, expected = fs.jit(step, donate="momentum").compile(momentum, g), step(momentum, g)
    assert "@copy" not in program.stages["fused"]
    np.testing.assert_allclose(program(momentum, g), expected, rtol=1e-15)


def test_a_donated_update_allocates_nothing():
    def peak(step):
        arguments = adam_arguments(50_000)
        step(*arguments)
        tracemalloc.start()
        try:
            step(*arguments)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(fs.jit(adam)) > 8 * 50_000
    assert peak(fs.jit(adam, donate=(0, 1))) < 20_000


def test_a_result_that_is_no_update_goes_to_the_matching_place():
    step = fs.jit(lambda p, x: (x.sum(), {"b": x + 1, "a": x + 2}), donate="p")
    p = {"a": np.zeros(3), "b": np.zeros(3)}
    new = step(p, ramp(3))[1]
    assert new["a"] is p["a"] and new["b"] is p["b"]
    np.testing.assert_array_equal([new["a"], new["b"]], [ramp(3) + 2, ramp(3) + 1])


def test_a_container_that_is_changed_and_returned_gives_up_what_it_no_longer_holds():
    @fs.jit(donate=0)
    def step(p):
        p["a"] = p["a"] + p["b"]
        return p, p["b"] * 2

    p = {"a": (a := ramp(3)), "b": ramp(3)}
    assert step(p)[0]["a"] is a
    np.testing.assert_array_equal([p["a"], p["b"]], [2 * ramp(3), ramp(3)])


def test_a_loops_carries_stay_in_the_arguments_that_they_start_from():
    step = fs.jit(lambda x, y: fs.fori_loop(0, 3, lambda _, c: (c[0] + 1, c[1] * 2), (y, x)), donate=(0, 1))
    x, y = ramp(4), ramp(4)
    first, second = step(x, y)
    assert first is y and second is x and "@copy" not in step.compile(x, y).stages["fused"]
    np.testing.assert_array_equal([x, y], [8 * ramp(4), ramp(4) + 3])


def tangled(x, y):
    return y[::-1] + x.T, x @ y, x.copy(), x.sum(0)


@pytest.mark.parametrize("order", "CF")
def test_results_that_cannot_be_computed_in_place(target, order):
    x, y = (np.array(ramp(3, 3) + n, order=order) for n in range(2))
    expected = tangled(x, y)
    for got, want in zip(fs.jit(tangled, donate=(0, 1))(x, y), expected):
        np.testing.assert_array_equal(got, want)


def test_other_orders_of_axes(target):
    x = ramp(2, 3, 4).transpose(1, 2, 0)
    expected = x + 1
    got = fs.jit(lambda x: x + 1, donate=0)(x)
    assert np.shares_memory(got, x) and got.strides == expected.strides
    np.testing.assert_array_equal(got, expected)


def read_only(x):
    x.flags.writeable = False
    return x


def test_whether_memory_is_reused_changes_from_call_to_call(target, tmp_path):
    captured, base = ramp(4), ramp(6)
    jitted = fs.jit(lambda x, y: x + y[::-1] + captured, donate="x")
    program = jitted.compile(fs.Spec((4,), float), fs.Spec((4,), float))
    np.save(tmp_path / "x.npy", ramp(4))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    spared = [
        (read_only(ramp(4)), ramp(4)),
        (base[:4], base[2:]),
        (base[:4],) * 2,
        (captured, ramp(4)),
        (np.lib.stride_tricks.as_strided(base, (4,), (0,)), ramp(4)),
        (ramp(8)[::2], ramp(4)),
        (ramp(4).astype(">f8"), ramp(4)),
        (base[:4], base[2:].view(">f8")),
        (mapped, ramp(4)),
        (np.asarray(mapped), ramp(4)),
    ]
    for function in (program, jitted):
        for x, y in spared:
            before, expected = x.copy(), x + y[::-1] + captured
            got = function(x, y)
            assert type(got) is np.ndarray and got.flags.writeable and not np.shares_memory(got, x)
            np.testing.assert_array_equal(got, expected)
            np.testing.assert_array_equal(x, before)
            assert function(fresh := ramp(4), ramp(4)) is fresh


def test_an_array_that_owns_its_memory_is_reused_beside_a_map_but_not_beside_a_loan_of_itself(tmp_path):
    jitted = fs.jit(lambda x, y: x + y[::-1], donate="x")
    np.save(tmp_path / "y.npy", ramp(4))
    mapped = np.load(tmp_path / "y.npy", mmap_mode="r")
    for y in (mapped, np.asarray(mapped)[:], np.frombuffer(mapped.tobytes(), mapped.dtype)):
        assert jitted(x := ramp(4).copy(), y) is x
    for lend in (lambda x: x[:], np.frombuffer, np.from_dlpack, np.lib.stride_tricks.as_strided):
        x = ramp(4).copy()
        np.testing.assert_array_equal(jitted(x, lend(x)), ramp(4) + ramp(4)[::-1])
        np.testing.assert_array_equal(x, ramp(4))


@dataclasses.dataclass
class Model:
    w: np.ndarray


@pytest.mark.parametrize(
    "function",
    [
        lambda p, q: (p, p["m"].w + 1),
        lambda p, q: (p["m"], p["m"].w + 1),
        lambda p, q: (p["m"].w, p["m"].w + 1),
        lambda p, q: (p["m"].w[1:], p["m"].w + 1),
        lambda p, q: (q.append(p["m"].w), p["m"].w + 1),
    ],
)
def test_what_the_caller_gets_back_is_not_overwritten(function):
    w = ramp(3)
    np.testing.assert_array_equal(fs.jit(function, donate="p")({"m": Model(w)}, [])[1], ramp(3) + 1)
    np.testing.assert_array_equal(w, ramp(3))


def test_what_is_also_another_argument_is_not_overwritten():
    model, x = Model(ramp(3)), ramp(3)
    fs.jit(lambda a, b: a.w + b.w, donate=0)(model, model)
    fs.jit(lambda a, b: a + b, donate=0, static=1)(x, x)
    np.testing.assert_array_equal([model.w, x], [ramp(3)] * 2)


def test_written_arguments_and_scalars_are_not_reused():
    @fs.jit(donate=(0, 1, 2))
    def function(x, a, b):
        x += 1
        return x * 2, a + x[0], b + x[0]

    x = ramp(3)
    doubled, *numbers = function(x, np.float64(1), 2.0)
    np.testing.assert_array_equal([x, doubled], [ramp(3) + 1, 2 * ramp(3) + 2])
    assert numbers == [3, 4]


def test_symbolic_sizes(target):
    program = fs.jit(lambda x: x * 2, donate=0).compile(fs.Spec(("B", 2), float))
    for n in (0, 1, 7):
        assert program(x := ramp(n, 2)) is x
        np.testing.assert_array_equal(x, 2 * ramp(n, 2))
    with pytest.raises(fs.Error, match="is a list"):
        fs.jit(lambda x: x * 2, donate=0).compile(ramp(2))([1.0, 2.0])


def test_device_arrays():
    pytest.importorskip("triton")
    with simulated(compiles=False):
        add = fs.jit(lambda x, y: x + y, target="cuda", donate=0)
        x, y, host = fs.to_device(ramp(4)), fs.to_device(ramp(4)), ramp(4)
        assert add(x, y) is x
        twice, mixed = add(y, y), add(host, y)
        assert twice is not y and type(mixed) is fs.DeviceArray
        np.testing.assert_array_equal([np.asarray(a) for a in (x, twice, mixed)], [2 * ramp(4)] * 3)
        np.testing.assert_array_equal([np.asarray(y), host], [ramp(4)] * 2)
        assert add(host, ramp(4)) is host


def test_check_leaves_donated_arguments_alone():
    x = ramp(3)
    assert fs.check(fs.jit(lambda x: x + 1, donate=0), x)
    np.testing.assert_array_equal(x, ramp(3))


@pytest.mark.parametrize("decorate", [lambda method: method, fs.jit], ids=["plain", "jitted"])
def test_calling_a_method_does_not_keep_a_donated_object(decorate):
    @dataclasses.dataclass
    class State:
        x: np.ndarray

        @property
        def size(self):
            return len(self.x)

        @decorate
        def advanced(self):
            return self.x + self.size

    state = State(np.ones(8))
    assert fs.jit(lambda state: state.advanced(), donate="state")(state) is state.x
    assert state.x.tolist() == [9] * 8


@pytest.mark.parametrize(
    ("update", "is_in_place"),
    [
        (lambda w, x: w - fs.grad(lambda w: np.sum((x @ w.T) * x))(w), True),
        (lambda w, x: w - (x[:, :, None] * x[:, None]).max(0), True),
        (lambda w, x: w - w @ x, False),
        (lambda w, x: w - (w[:, :, None] * x).max(1), False),
    ],
)
def test_an_update_that_follows_a_sum_is_in_place_unless_the_sum_reads_it(target, update, is_in_place):
    w, x = ramp(37, 37) % 5, ramp(37, 37) % 7
    expected, step = update(w, x), fs.jit(update, donate="w")
    assert ("copy" not in step.compile(w, x).explain()) == is_in_place
    assert step(w, x) is w
    np.testing.assert_array_equal(w, expected)


def test_a_partial_or_a_method_that_came_in_goes_out_as_itself():
    step = fs.jit(lambda held: {**held, "x": held["f"](held["x"])}, donate="held")
    for factor in (np.float32([2]), np.float32([3])):
        for function in (functools.partial(np.multiply, factor), factor.__mul__):
            after = step({"x": np.ones(1, np.float32), "f": function})
            assert after["f"] is function and after["x"] == factor
