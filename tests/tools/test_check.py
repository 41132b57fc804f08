import dataclasses

import numpy as np
import pytest

import fusile as fs
from fusile.dialects import verify
from fusile.passes import pipeline
from fusile.tools.check import _compare, _parts

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@dataclasses.dataclass
class Pair:
    low: np.ndarray
    high: np.ndarray


def compare(expected, actual):
    return _compare(_parts({"result": expected}), _parts({"result": actual}), 0)


def break_ir(module):
    return verify.parse(verify.to_text(module).replace(".add", ".subtract"))


@pytest.mark.parametrize("wrap", [fs.jit, lambda function: function])
def test_agreement_over_a_pytree(wrap):
    def function(x, *, scale):
        return {"pair": Pair(x.min(axis=0), x.max() * scale), "rest": [np.log(x), x > 0, None, "text", x.shape]}

    comparison = fs.check(wrap(function), X, scale=2.5)
    assert comparison and comparison.stage is None and comparison.message == "It agrees with NumPy."
    assert str(fs.check(wrap(function), X + 3, scale=2.5)) == "It agrees with NumPy."


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_reordered_sums_agree(dtype):
    a = np.random.default_rng(0).standard_normal((70, 300)).astype(dtype)
    assert fs.check(lambda a: (a @ a.T, a.sum(axis=1), a.var(axis=1).astype(np.float64)), a)


def test_effects_are_compared_and_undone():
    total = np.zeros(4, np.float32)

    def step(x, state):
        x[1:] += 1
        total[:] += x.sum(axis=0)
        state["last"] = x * 2
        return total.sum()

    x, state = X.copy(), {}
    assert fs.check(step, x[::-1], state)
    assert np.array_equal(x, X) and state == {} and not total.any()


def test_a_method_that_changes_its_instance():
    class Counter:
        def __init__(self):
            self.total, self.calls = np.zeros(4, np.float32), 0

        @fs.jit
        def add(self, x):
            self.calls += 1
            self.total = self.total + x.sum(axis=0) * self.calls
            return self.total

    counter = Counter()
    total = counter.total
    assert fs.check(counter.add, X)
    assert counter.calls == 0 and counter.total is total


@pytest.mark.parametrize(
    ("function", "name"), [(lambda x: x[x.argmax()], "IndexError"), (lambda x: x @ x, "ValueError")]
)
def test_the_same_exception_agrees(function, name):
    comparison = fs.check(function, X)
    assert comparison and f"both raise {name}" in str(comparison)


def test_a_refusal_does_not_agree():
    comparison = fs.check(lambda x: x if x.sum() > 0 else -x, X)
    assert not comparison and (comparison.where, comparison.stage) == ("exception", "traced")
    assert comparison.expected is None and isinstance(comparison.actual, fs.Error) and __file__ in str(comparison)


def test_an_intended_difference_is_the_traces():
    comparison = fs.check(lambda x: x.sum(), np.ones(5000, "bfloat16"))
    assert (comparison.stage, comparison.expected, comparison.actual) == ("traced", 256, 4992)


@pytest.mark.parametrize(("broken", "blamed"), [("optimized", "optimized"), ("fused", "fused"), ("tiled", "code")])
def test_a_broken_stage_is_blamed(broken, blamed, monkeypatch, tmp_path):
    sound = pipeline.STAGES[broken]
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(pipeline.STAGES, broken, lambda module, target: sound(break_ir(module), target))
    y = np.zeros_like(X)
    y[1, 2:] = 5
    comparison = fs.check(lambda x, y: (x * 2, x + y), X, y)
    assert not comparison and (comparison.stage, comparison.where, comparison.index) == (blamed, "result[1]", (1, 2))
    assert (comparison.expected, comparison.actual) == (X[1, 2] + 5, X[1, 2] - 5)
    assert "result[1] at [1, 2]" in str(comparison) and "2 of 12 elements" in str(comparison)

    def in_place(x, y):
        x += y

    with fs.eager():
        assert fs.check(in_place, X.copy(), y).where == "argument x"


def test_a_failure_to_compile_is_not_blamed_on_the_trace(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(pipeline.STAGES, "fused", lambda module, target: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fs.check(np.exp, X)


@pytest.mark.parametrize(
    ("expected", "actual", "words"),
    [
        ((X,), [X], "a tuple in NumPy, but a list"),
        ((X,), (X, X), "no more where fusile has result[1]"),
        ({"a": X}, {"b": X}, "result['a'] where fusile has result['b']"),
        (X, X.astype(np.float64), "float32[3,4] in NumPy, but an array of float64[3,4]"),
        (X, X[None], "float32[1,3,4]"),
        (np.float64(1), np.array(1.0), "a NumPy float64 in NumPy, but an array"),
        (1, 2, "is 1 in NumPy, but 2"),
        (np.array([2**62]), np.array([2**62 + 1]), "at [0]"),
        (np.array([1, np.nan]), np.array([1.0, 1]), "at [1] is nan"),
        (np.array([np.inf]), np.array([-np.inf]), "but -inf"),
        (np.array([1e300, 1, 1]), np.array([1e300, 1, 1.000001]), "at [2]"),
        (np.float32(1e-20), np.float32(1.01e-20), "is 1e-20"),
    ],
)
def test_each_kind_of_difference(expected, actual, words):
    comparison = compare(expected, actual)
    assert not comparison and words in str(comparison)
    assert compare(expected, expected)


@pytest.mark.parametrize("tool", ["check", "benchmark"])
def test_bad_calls(tool):
    with pytest.raises(fs.Error, match="not a ndarray"):
        getattr(fs, tool)(X)
    with pytest.raises(fs.Error, match="`x` is a Spec"):
        getattr(fs, tool)(lambda x: x, fs.Spec((2,), "float32"))
