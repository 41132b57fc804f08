"""The interface: `jit`, `Program`, `Spec` and `eager`."""

import copy
import dataclasses
import functools
import gc
import inspect
import math
import os
import pickle
import threading
import warnings
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import X, agrees, assert_same, programs, refusal

Pair = namedtuple("Pair", "a b")


@fs.jit
def affine(x, scale=2.0, *, shift=1):
    """Scale, then shift."""
    return x * scale + shift


def total(x, axis):
    return x.sum(axis)


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    weights: np.ndarray
    power: int = 2

    def __call__(self, x):
        return (x * self.weights) ** self.power


class Model:
    def __init__(self, weights):
        self.weights = weights

    @fs.jit
    def predict(self, x):
        return x * self.weights


def test_keywords_and_defaults():
    for args, kwargs in [
        ((X,), {}),
        ((X, 3.0), {}),
        ((), {"shift": X, "x": X}),
        ((X,), {"shift": 2}),
        ((X,), {"scale": 2}),
    ]:
        agrees(affine, *args, **kwargs)
    assert "offset" in refusal(affine, X, offset=1, kind=TypeError)
    variadic = fs.jit(lambda *args, **kwargs: (args, kwargs))
    agrees(variadic, X, self=1, args=X)
    agrees(variadic, X, args=X, self=1)
    agrees(variadic, X, **{"a'\n)": X})


def test_it_looks_like_the_function():
    assert (affine.__name__, affine.__doc__) == ("affine", "Scale, then shift.")
    assert str(inspect.signature(affine)) == "(x, scale=2.0, *, shift=1)"


def test_pytrees():
    jitted = fs.jit(lambda tree: (tree, [leaf * 2 for leaf in tree["pair"]], tree["f"](X.astype(tree["dtype"]))))
    for scale in (1.0, 2.0):
        tree = {
            "pair": Pair(X * scale, scale),
            3: [None, "text", OrderedDict(k=(X,))],
            "f": np.exp,
            "dtype": np.float32,
        }
        agrees(jitted, {**tree, "layer": Layer(X[0] * scale)})
    assert programs(jitted) == 1
    for change in ({"f": np.sqrt}, {"dtype": np.dtype(float)}, {"pair": [X, X]}, {"pair": (X,)}):
        agrees(jitted, {**tree, **change})


def test_a_dataclass_is_rebuilt_without_its_init():
    @dataclasses.dataclass
    class Shifted:
        value: np.ndarray

        def __post_init__(self):
            self.value = self.value + 1

    agrees(fs.jit(lambda x: Shifted(x)), X)


def test_methods_and_other_callables():
    for weights in (X[0], X[1]):
        assert_same(Model(weights).predict(X), X * weights)
        assert_same(Model(weights).predict.compile(X)(X), X * weights)
    layer = Layer(X[0])
    for function in (layer, layer.__call__, functools.partial(total, axis=1), np.exp, Model(X).predict, affine):
        assert_same(fs.jit(function)(X), function(X))


def test_nested_jit_is_one_program():
    model = Model(X[0])
    outer = fs.jit(lambda x: affine(model.predict(x), shift=x))
    assert_same(outer(X), X * X[0] * 2 + X)
    assert len(outer.compile(X).kernels) == 1


def test_pickling_and_copying():
    assert pickle.loads(pickle.dumps(affine)) is affine
    for jitted, args in [(fs.jit(total, static="axis"), (X, 1)), (fs.jit(Layer(X[0])), (X,)), (Model(X).predict, (X,))]:
        expected = jitted(*args)
        assert_same(pickle.loads(pickle.dumps(jitted))(*args), expected)
        assert_same(copy.deepcopy(jitted)(*args), expected)


def test_static_parameters():
    jitted = fs.jit(static=("shape", 2), donate="x")(lambda x, shape, mask: x.reshape(shape)[mask])
    shape, mask = [3, 2], np.array([True, False, True])
    agrees(jitted, X, shape, mask)
    agrees(jitted, X, shape=shape, mask=mask)
    mask[1] = True
    agrees(jitted, X, shape, mask)
    agrees(jitted, X, (6,), np.int64(1))


@pytest.mark.parametrize(
    "options",
    [
        {"static": "y"},
        {"static": 2},
        {"static": [1.5]},
        {"donate": ("y",)},
        {"static": "x", "donate": 0},
        {"dynamic": ["x"]},
        {"dynamic": {"x": "B"}},
        {"dynamic": {"x": {0: "B + 1"}}},
    ],
)
def test_bad_options(options):
    refusal(fs.jit, total, **options)


@pytest.mark.parametrize("target", ["tpu", "cuda:sm_1", "cpu:vax"])
def test_other_targets_are_refused(target):
    with pytest.raises(fs.Error, match=target):
        affine.compile(X, target=target)
    with pytest.raises(fs.Error, match=target):
        fs.jit(total, target=target)


def test_tf32_is_a_keyword_that_pickles():
    assert pickle.loads(pickle.dumps(fs.jit(tf32=True)(total)))._tf32 and not copy.copy(fs.jit(total))._tf32
    assert fs.jit(lambda x: x @ x.T, tf32=True)(X).tolist() == (X @ X.T).tolist()
    refusal(fs.jit, total, tf32="yes", kind=TypeError)


@pytest.mark.parametrize("shape, dtype", [((-1,), "f4"), ((1.5,), "f4"), (("a b",), "f4"), ((2,), "U1"), ((2,), "no")])
def test_bad_specs(shape, dtype):
    refusal(fs.Spec, shape, dtype)


def test_a_program_from_specs():
    jitted = fs.jit(lambda x, w, s: (x * w).sum(1) * s / len(x))
    program = jitted.compile(fs.Spec(("B", 3), "float64"), fs.Spec((3,), float), 0.5)
    for x in (X, X[:1], np.ones((50, 3)), np.asfortranarray(X)):
        assert_same(program(x, X[0], 0.25), jitted.__wrapped__(x, X[0], 0.25))
    assert list(program.stages)[:3] == ["traced", "optimized", "fused"]
    assert len(program.kernels) == 1 and program.explain()
    assert "float32[2,3], not a float64[B,3]" in refusal(program, X.astype("f4"), X[0], 0.5, kind=TypeError)
    assert "float64[3,2]" in refusal(program, X.T, X[0], 0.5, kind=ValueError)
    assert "`s` is of type float" in refusal(program, X, X[0], 1)
    assert ".compile()" in refusal(jitted, fs.Spec((2, 3), float), X[0], 0.5, kind=TypeError)


def test_an_example_may_be_given_twice():
    example = {"w": X}
    program = fs.jit(lambda a, b: a["w"] - b["w"]).compile(example, example)
    assert_same(program({"w": X * 3}, example), X * 2)
    identical = fs.jit(lambda a, b: a is b)
    assert [identical(X, X), identical(X, X.copy()), identical(example, example)] == [True, False, True]


def test_a_programs_guards_raise():
    program = fs.jit(lambda x: x if x.shape[0] > 2 else -x).compile(fs.Spec("N", float))
    assert_same(program(np.ones(3)), np.ones(3))
    assert "test_jit.py" in refusal(program, np.ones(2)).splitlines()[2]
    assert "Spec" in refusal(fs.jit(lambda x: list(x)).compile, fs.Spec("N", float), line="list(x)")


def test_a_program_raises_what_numpy_would():
    program, x = fs.jit(lambda x, n: x + 1000 // n).compile(np.ones(2, np.int8), 100), np.ones(2, np.int8)
    for args, kind in [((x, 0), ZeroDivisionError), ((x, 1), OverflowError), ((x,), TypeError), (([1], 90), TypeError)]:
        refusal(program, *args, kind=kind)


def test_a_program_runs_through_the_interpreter():
    def function(x, s):
        x += s
        return x.sum()

    x, seen = X.copy(), []
    program = fs.jit(function, dynamic={0: {0: "B"}}).compile(x, 1.0)
    assert_same(program._interpret((x, 2.0), {}, lambda op, value: seen.append(op.name)), (X + 2).sum())
    assert_same(x, X + 2)
    assert "reduce" in seen
    assert len(program._compiled.profile(*program._operands((x, 2.0), {}))) == len(program.kernels)


def test_eager(monkeypatch):
    jitted = fs.jit(lambda x: x[x > 2] if x.sum() > 0 else x)
    with fs.eager():
        assert_same(jitted(X), X[X > 2])
        with ThreadPoolExecutor(1) as other_thread:
            assert isinstance(other_thread.submit(jitted, X).exception(), fs.Error)
    refusal(jitted, X)
    monkeypatch.setenv("FUSILE_EAGER", "1")
    assert_same(jitted(X), X[X > 2])


def test_errors_give_the_line_and_pickle():
    @fs.jit
    def jitted(x, index):
        return x[index]

    jitted(X, np.array([1]))
    with pytest.raises(IndexError, match=r"test_jit.py:\d+, in jitted\n +return x\[index\]\n.*5") as caught:
        jitted(X, np.array([5]))
    restored = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(restored, fs.Error) and isinstance(restored, IndexError) and str(restored) == str(caught.value)


def test_a_handler_cannot_hide_what_does_not_compile():
    @fs.jit
    def jitted(x):
        try:
            return x if x.sum() > 0 else -x
        except Exception:
            return x * 0

    refusal(jitted, X, line="x.sum() > 0")


def test_a_library_that_needs_values_is_refused():
    assert "numpy.linalg.svd" in refusal(fs.jit(lambda x: np.linalg.svd(x)), X, line="svd")
    assert "np.gcd" in refusal(fs.jit(lambda x: math.gcd(x.argmax(), 6)), X, line="math.gcd")
    assert "depends on array values" in refusal(fs.jit(lambda x: x[x > 2]), X, line="x > 2")


def test_a_warning_points_at_the_users_line():
    with pytest.warns(UserWarning, match="careful") as caught:
        fs.jit(lambda: warnings.warn("careful", stacklevel=1))()
    assert caught[0].filename == __file__


def test_threads_share_one_compile():
    jitted, barrier = fs.jit(lambda x, s: x * s), threading.Barrier(4)

    def work(s):
        barrier.wait()
        return [jitted(X, s) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        for s, results in enumerate(pool.map(work, [0.0, 1.0, 2.0, 3.0])):
            assert_same(results, [X * s] * 50)
    assert programs(jitted) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_compile_can_compile():
    started, finish = threading.Event(), threading.Event()

    @fs.jit
    def jitted(x):
        if x.ndim == 1:
            started.set()
            finish.wait()
        return x + 1

    thread = threading.Thread(target=jitted, args=(X[0],))
    thread.start()
    assert started.wait(30)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.array_equal(jitted(X), X + 1) else 1)
        finally:
            os._exit(2)
    finish.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def spelled(x, /, y, scale=2.0, *rest, shift=0.0, **more):
    return x * scale - y + shift + sum(rest) + sum(more.values())


SPELLINGS = [((X, X * 3), {}), ((X,), {"y": X * 3}), ((X, X * 3, 2.0), {}), ((X,), {"shift": 0.0, "y": X * 3})]


@pytest.mark.parametrize(("args", "kwargs"), SPELLINGS)
def test_a_program_serves_every_spelling_of_its_call(args, kwargs):
    jitted = fs.jit(spelled)
    program = jitted.compile(*args, **kwargs)
    for other_args, other_kwargs in SPELLINGS:
        assert_same(program(*other_args, **other_kwargs), -X)
        assert_same(jitted(*other_args, **other_kwargs), -X)
    assert programs(jitted) == 1


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((X,), {}),
        ((X, X), {"y": X}),
        ((), {"x": X, "y": X}),
        ((X, X, 3.0), {}),
        ((X, X, 2.0, X), {}),
        ((X, X), {"z": X}),
    ],
)
def test_a_program_refuses_another_call(args, kwargs):
    assert "passes x, y, and nothing else" in refusal(fs.jit(spelled).compile(X, X), *args, kind=TypeError, **kwargs)


def test_a_wrapper_sees_how_its_arguments_were_passed():
    jitted = fs.jit(functools.wraps(spelled)(lambda *args, **kwargs: args[0] * len(args)))
    agrees(jitted, X, X)
    agrees(jitted, X, y=X)


def test_compile_finds_the_program_that_a_call_made():
    jitted = fs.jit(lambda x, target: x - target)
    jitted(X, X)
    assert jitted.compile(X, X) is jitted.compile(X, target=X) and programs(jitted) == 1
    assert jitted.compile(X, X, target="cpu:neon") is not jitted.compile(X, X)


def test_a_program_is_copied_but_not_pickled():
    program = fs.jit(spelled).compile(X, X)
    assert_same(copy.deepcopy(program)(X, X), copy.copy(program)(X, X))
    assert "pickle the jitted function" in refusal(pickle.dumps, program, kind=TypeError)


def test_methods_of_every_kind():
    class Layer:
        scale = 3.0

        @fs.jit
        def plain(self, x):
            """Scales."""
            return x * self.scale

        @fs.jit
        @staticmethod
        def static(x):
            return x * 3

        @fs.jit
        @classmethod
        def shared(cls, x):
            return x * cls.scale

    layer = Layer()
    for method in (layer.plain, layer.static, layer.shared, Layer.static, Layer.shared):
        assert_same(method(X), X * 3)
    assert (layer.plain.__name__, layer.plain.__doc__) == ("plain", "Scales.")
    assert len({layer.plain, layer.plain, Layer().plain}) == 2


def test_a_trace_keeps_no_argument_alive():
    jitted, x = fs.jit(lambda tree, rate: tree["x"][0] * rate), np.ones(3)
    gc.disable()
    try:
        jitted({"x": [x]}, 0.5)
        reference = weakref.ref(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_printing_with_percent_shows_a_traced_value_as_an_f_string_does(capsys):
    @fs.jit
    def jitted(x, rate):
        print("%.3f%% at %4.1f" % (x.sum(), rate), "%d" % x[0], 7 % 4, x % 2)  # noqa: UP031
        return x * rate

    for rate in (0.5, 1.5):
        assert_same(jitted(np.ones(2), rate), np.full(2, rate))
    assert capsys.readouterr().out == "traced float64[]% at  0.5 traced float64[] 3 traced float64[2]\n"


def test_printing_a_number_does_not_specialise_on_it(capsys):
    @fs.jit
    def jitted(x, rate):
        print(f"tracing {x.shape} {rate!r}", f"{len(x):>3}", end="\n")
        return x * rate

    for size in range(2, 12):
        assert_same(jitted(np.ones(size), size / 2), np.full(size, size / 2))
    assert capsys.readouterr().out == "tracing (2,) 1.0   2\ntracing (3,) 1.5   3\ntracing (4,) 2.0   4\n"


def test_a_string_that_is_printed_and_used_does_specialise():
    def function(x, n):
        print(text := f"{n}")
        return x * len(text)

    def nested(x, n):
        kept = []
        print(kept.append(f"{n}"))
        return x * len(kept[0])

    for jitted in (fs.jit(function), fs.jit(nested)):
        agrees(jitted, X, 1)
        agrees(jitted, X, 100)


def test_a_numpy_scalar_can_be_a_setting():
    scale = np.sqrt(2.0)
    jitted = fs.jit(lambda x, axis, flag, rate: x.sum(axis) * math.log(scale) * (rate if flag else 1))
    for axis, flag, rate in [(0, True, 1), (1, True, 2), (1, False, 3), (0, True, 4)]:
        agrees(jitted, X, np.int64(axis), np.bool_(flag), np.float32(rate))
    assert programs(jitted) == 3
    scale = np.sqrt(3.0)
    agrees(jitted, X, np.int64(0), np.True_, np.float32(1))
    refusal(fs.jit(lambda x, loss: x if loss > 0 else -x), X, np.float32(1), line="loss > 0")


def test_work_handed_to_another_thread_is_refused():
    def function(x):
        with ThreadPoolExecutor(1) as pool:
            return sum(pool.map(lambda k: x * k, range(2)))

    assert "another thread" in refusal(fs.jit(function), X, line="pool.map")


def test_code_can_ask_whether_a_jitted_call_would_run_inline():
    assert not fs.runs_inline() and fs.jit(fs.runs_inline)()
    with fs.eager():
        assert fs.runs_inline()
