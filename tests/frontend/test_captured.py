"""Nothing that a function reads goes stale, and what it stores is stored on every call."""

import argparse
import contextvars
import dataclasses
import datetime
import functools
import math
import operator
import os
import random
import time
import types
import weakref
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, deque
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import X, agrees, assert_same, programs, refusal

RATE = 0.5
LAST = None
helpers = types.ModuleType("helpers")
exec("FACTOR = 2\ndef scale(x, by=1, *, more=0):\n    return x * FACTOR * by + more", vars(helpers))


class Settings:
    shared = 1.0

    def __init__(self, **values):
        vars(self).update(values)

    @property
    def doubled(self):
        return self.value * 2

    def method(self):
        return self.value

    def __getitem__(self, key):
        return self.value

    def __iter__(self):
        yield self.value

    def __rmul__(self, other):
        return self.value * other

    def __call__(self):
        return self.value


class Slotted:
    __slots__ = ("value",)


class Delegate:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class AttributeDict(dict):
    def __getattr__(self, name):
        return self[name]


VALUES = [2, 3, 4, 4.0, 0.0, -0.0, True, np.float32(5), np.int64(2), np.int64(3), np.ones(3), np.full((2, 1), 7)]


def follows(read, write):
    jitted = fs.jit(lambda x: 1 / (x * read()))
    for value in VALUES:
        write(value)
        with np.errstate(all="ignore"):
            agrees(jitted, X)


@pytest.mark.parametrize(
    "read",
    [
        lambda s: s.value,
        lambda s: s.doubled,
        lambda s: s.method(),
        lambda s: s[0],
        lambda s: [*s][0],
        lambda s: sum(s),
        lambda s: 1 * s,
        lambda s: s(),
        lambda s: getattr(s, "value", None),
        lambda s: vars(s)["value"],
        lambda s: Delegate(s).value,
        lambda s: math.prod([s]),
    ],
)
def test_an_attribute_however_it_is_reached(read):
    settings = Settings()
    follows(lambda: read(settings), lambda value: setattr(settings, "value", value))


@pytest.mark.parametrize(
    "container, key, read",
    [
        ([0], 0, lambda c: c[-1]),
        ([0], 0, lambda c: sum(c)),
        ({}, "k", lambda c: c["k"]),
        ({}, "k", lambda c: c.get("k")),
        (OrderedDict(), 1, lambda c: next(iter(c.values()))),
        (AttributeDict(), "k", lambda c: c.k),
        (deque([0]), 0, lambda c: c[0]),
    ],
    ids=range(7),
)
def test_an_item(container, key, read):
    follows(lambda: read(container), lambda value: container.__setitem__(key, value))


def test_a_global(monkeypatch):
    follows(lambda: RATE, lambda value: monkeypatch.setitem(globals(), "RATE", value))


class Rate:
    def __get__(self, instance, owner):
        return RATE


class Described:
    rate = Rate()


def at_present_rate(function):
    rate = RATE
    return lambda: function() * rate


def decorated():
    @at_present_rate
    @at_present_rate
    def one():
        return (lambda: 1)()

    return one()


@pytest.mark.parametrize("read", [lambda: Described().rate, decorated])
def test_a_global_that_python_reads_implicitly(monkeypatch, read):
    follows(read, lambda value: monkeypatch.setitem(globals(), "RATE", value))


def test_a_global_of_a_helpers_module(monkeypatch):
    follows(lambda: helpers.scale(1), lambda value: monkeypatch.setattr(helpers, "FACTOR", value))


def test_a_class_attribute_and_a_slot(monkeypatch):
    follows(lambda: Settings().shared, lambda value: monkeypatch.setattr(Settings, "shared", value))
    slotted = Slotted()
    follows(lambda: slotted.value, lambda value: setattr(slotted, "value", value))


def test_an_object_that_is_a_key_or_is_cached():
    settings = Settings()
    members, cached = {settings}, functools.cache(Settings)
    follows(lambda: next(iter(members)).value, lambda value: setattr(settings, "value", value))
    follows(lambda: cached().value, lambda value: setattr(cached(), "value", value))


def test_a_closure_variable():
    variable = None

    def write(value):
        nonlocal variable
        variable = value

    follows(lambda: variable, write)


def test_a_helpers_identity_code_and_defaults(monkeypatch):
    jitted = fs.jit(lambda x: helpers.scale(x))
    agrees(jitted, X)
    for name, value in [
        ("__defaults__", (5,)),
        ("__kwdefaults__", {"more": 3}),
        ("__code__", (lambda x, y: -x).__code__),
    ]:
        monkeypatch.setattr(helpers.scale, name, value)
        agrees(jitted, X)
    monkeypatch.setattr(helpers, "scale", np.sqrt)
    agrees(jitted, X)


def test_what_is_absent_and_how_many_there_are(monkeypatch):
    settings, table, layers, names = Settings(), {}, [1.0], set()

    @fs.jit
    def jitted(x):
        extra = getattr(settings, "bias", 0) + table.get("k", 0) + ("n" in names) + int(os.getenv("FUSILE_TEST", "0"))
        return x * sum(layers) + extra

    for change in [
        lambda: None,
        lambda: setattr(settings, "bias", 1),
        lambda: table.update(k=2),
        lambda: layers.append(3.0),
        lambda: names.add("n"),
        lambda: monkeypatch.setenv("FUSILE_TEST", "7"),
    ]:
        change()
        agrees(jitted, X)


def test_a_long_list_of_numbers():
    numbers = [float(n) for n in range(100)]
    jitted = fs.jit(lambda x: x.sum() * np.array(numbers))
    agrees(jitted, X)
    numbers[50] = -1.0
    agrees(jitted, X)


def test_arrays_and_floats_change_without_a_new_program():
    model = Settings(weights=np.full(3, 1234.5), rate=0.1)
    jitted = fs.jit(lambda x: x * model.weights * model.rate)
    agrees(jitted, X)
    model.weights[0] = 5
    agrees(jitted, X)
    model.weights, model.rate = np.arange(3.0), 0.2
    agrees(jitted, X)
    assert programs(jitted) == 1
    assert "1234" not in jitted.compile(X).stages["traced"]


class Adam:
    def __init__(self):
        self.t, self.m, self.moments, self.losses = 0, np.zeros(3), {}, []

    def step(self, weights, gradient):
        self.t += 1
        self.m *= 0.9
        self.m += 0.1 * gradient
        self.moments["v"] = 0.99 * self.moments.get("v", 0) + gradient**2
        self.losses.append(gradient.sum())
        weights -= self.m / (1 - 0.9**self.t) / np.sqrt(self.moments["v"])


def test_stores_are_replayed():
    jitted, ours, theirs = fs.jit(Adam.step), (Adam(), np.ones(3)), (Adam(), np.ones(3))
    for n in range(1, 12):
        jitted(*ours, X[0] * n)
        Adam.step(*theirs, X[0] * n)
        assert_same((vars(ours[0]), ours[1]), (vars(theirs[0]), theirs[1]))
    assert programs(jitted) == 2


def test_stores_to_a_global_a_cell_and_a_class(monkeypatch):
    monkeypatch.setitem(globals(), "LAST", None)
    monkeypatch.setattr(Settings, "shared", 1.0)
    total, instance = 0.0, Settings()

    @fs.jit
    def jitted(x):
        global LAST
        nonlocal total
        LAST, total, Settings.shared = x + 1, total + x.sum(), x * 2
        return LAST + instance.shared

    for n in (1, 2, 3):
        assert_same(jitted(X * n), X * n * 3 + 1)
        assert_same((LAST, Settings.shared), (X * n + 1, X * n * 2))
    assert_same(total, X.sum() * 6)


def test_stores_to_an_arguments_containers():
    @dataclasses.dataclass
    class State:
        value: np.ndarray

    @fs.jit
    def jitted(table, items, state):
        table["new"] = table.pop("old") * 2
        items.insert(0, items[0] + 1)
        state.value = state.value + 1

    for _ in range(2):
        agrees(jitted, {"old": X, "kept": 1}, [X], State(X))
    assert programs(jitted) == 1


def test_two_names_for_one_changed_object():
    @fs.jit
    def jitted(a, b):
        a["k"] = a["k"] + 1
        return b["k"] * 1

    one = {"k": X}
    agrees(jitted, {"k": X}, {"k": X})
    agrees(jitted, one, one)


def test_a_failed_trace_stores_nothing():
    settings = Settings(value=1.0)

    @fs.jit
    def jitted(x):
        settings.value = x
        return x + np.ones(5)

    refusal(jitted, X, kind=ValueError)
    assert settings.value == 1.0


def test_side_effects_happen_when_tracing(capsys):
    log = []

    @fs.jit
    def jitted(x, rate):
        print("rate", rate)
        log.append("traced")
        return x * rate

    for rate in (0.1, 0.2, 0.3):
        assert_same(jitted(X, rate), X * rate)
    assert (log, capsys.readouterr().out) == (["traced"], "rate 0.1\n")


def test_a_side_effect_does_not_keep_a_size_from_generalising(capsys):
    log = []
    jitted = fs.jit(lambda x: (log.append(x.shape), print(x.shape), x + 1)[-1])
    for n in range(2, 9):
        jitted(np.ones(n))
    assert (log, capsys.readouterr().out) == ([(2,), (3,), (4,)], "(2,)\n(3,)\n(4,)\n")


GENERATOR, COUNTER = np.random.default_rng(0), iter(range(9))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.rand(3),
        lambda x: x + np.random.sample(3),
        lambda x: x + GENERATOR.normal(size=3),
        lambda x: x + np.random.default_rng().random(),
        lambda x: x + np.random.default_rng(GENERATOR).random(),
        lambda x: x + random.random(),
        lambda x: x + random.gauss(0, 1),
        lambda x: x + time.time(),
        lambda x: x + datetime.datetime.now().second,
        lambda x: x + next(COUNTER),
        lambda x: x + os.urandom(1)[0],
    ],
)
def test_what_differs_on_each_call_is_refused(function):
    assert "trac" in refusal(fs.jit(function), X, line="lambda x: x +")


def test_what_cannot_leave_or_be_followed_is_refused():
    memory = bytearray(3)
    assert "function" in refusal(fs.jit(lambda x: lambda: x), X)
    assert "bytearray" in refusal(fs.jit(lambda x: x + np.asarray(memory)), X, kind=TypeError)


class Frozen(Mapping):
    def __init__(self, items):
        self.held = items

    def __getitem__(self, key):
        return self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


class Defaulted(dict):
    def __missing__(self, key):
        return self["w"]


@pytest.mark.parametrize("kind", [Frozen, UserDict, ChainMap, Counter, Defaulted])
@pytest.mark.parametrize(
    "read",
    [
        lambda m: m["w"],
        lambda m: m.get("w"),
        lambda m: sum(v for _, v in m.items()),
        lambda m: dict(m)["w"],
        lambda m: {**m}["w"],
        lambda m: (lambda w: w)(**m),
    ],
)
def test_an_item_of_any_mapping_is_followed(kind, read):
    table = kind({"w": np.ones(3)})
    jitted = fs.jit(lambda x: x * read(table))
    agrees(jitted, X)
    table["w"][0] = 5
    agrees(jitted, X)
    getattr(table, "held", table)["w"] = np.arange(3.0)
    agrees(jitted, X)
    assert programs(jitted) == 1


@pytest.mark.parametrize("read", [np.stack, np.array, lambda rows: np.stack([*reversed(rows)])])
def test_numpy_reads_a_users_sequence_in_sight(read):
    rows = UserList([np.ones(3), np.zeros(3)])
    jitted = fs.jit(lambda x: x * read(rows))
    agrees(jitted, X)
    rows[0][1], rows[1] = 5, np.arange(3.0)
    agrees(jitted, X)


@pytest.mark.parametrize("kind", [Counter, Defaulted])
def test_a_missing_key_gets_the_mappings_answer(kind):
    table = kind(w=2)
    jitted = fs.jit(lambda x: x * table["other"])
    agrees(jitted, X)
    table["other"] = 7
    agrees(jitted, X)


def test_a_mapping_that_cannot_be_followed_is_refused():
    weights = np.ones(3)
    table = weakref.WeakValueDictionary(w=weights)
    assert "dict()" in refusal(fs.jit(lambda x: x * table["w"]), X, line="table[")


def test_a_bound_method_works_on_its_owner():
    weights, table, log = np.ones(3), {"rate": 1.0}, []
    dot, get, append = weights.dot, table.get, log.append
    jitted = fs.jit(lambda x: append(dot(x.T) * get("rate")))
    jitted(X)
    weights[0], table["rate"] = 5, 2.0
    jitted(X)
    assert_same(log, [X.sum(1), X @ weights * 2])


def test_a_getter_of_a_library_object_is_asked_again():
    rate, weights = contextvars.ContextVar("rate", default=1.0), np.ones(3)
    reference = weakref.ref(weights)
    jitted = fs.jit(lambda x: x * rate.get() * reference())
    agrees(jitted, X)
    rate.set(2.0)
    weights[0] = 5
    agrees(jitted, X)
    assert programs(jitted) == 1


@pytest.mark.parametrize("kind", [*(type("Derived", (base,), {}) for base in (int, float, str)), Fraction, Decimal])
def test_an_immutable_value_is_compared_by_value(kind):
    jitted = fs.jit(lambda x, value: x * float(value))
    for number in (2, 3, 2, 3):
        agrees(jitted, X, kind(number))
    assert programs(jitted) == 2


@pytest.mark.parametrize("read", [lambda: os.environ.get("RATE", 1), lambda: dict(os.environ.items()).get("RATE", 1)])
def test_the_environment_is_read_through_its_methods(monkeypatch, read):
    jitted = fs.jit(lambda x: x * float(read()))
    for rate in ("2", "3"):
        monkeypatch.setenv("RATE", rate)
        agrees(jitted, X)


def test_a_numpy_object_that_ran_while_tracing_is_guarded():
    polynomial = np.polynomial.Polynomial([1.0, 2.0])
    jitted = fs.jit(lambda x: x * polynomial(np.arange(3.0)))
    agrees(jitted, X)
    agrees(jitted, X)
    polynomial.coef[0] = 5
    agrees(jitted, X)
    assert programs(jitted) == 2


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_view_of_a_dict_is_followed(kind):
    table = kind(a=2.0)
    keys, values, items = table.keys(), table.values(), table.items()
    jitted = fs.jit(lambda x: x * sum(values) + len(keys) + dict(items)["a"])
    for change in ({}, {"a": 3.0}, {"b": 4.0}):
        table.update(change)
        agrees(jitted, X)


@pytest.mark.parametrize("owner", [argparse.Namespace(), types.ModuleType("settings"), type("Holder", (), {})])
def test_attrgetter_reads_in_sight(owner):
    jitted = fs.jit(lambda x: x * sum(operator.attrgetter("rate", "rate.real")(owner)))
    for owner.rate in (2.0, 3.0):
        agrees(jitted, X)


def test_methodcaller_calls_in_sight():
    class Layer:
        def apply(self, x, by):
            return x * self.rate + by

    layer = Layer()
    jitted = fs.jit(lambda x: operator.methodcaller("apply", x, by=1)(layer))
    for layer.rate in (2.0, 3.0):
        agrees(jitted, X)


def test_a_formula_inside_the_package_is_traced_as_the_users_code():
    file = os.path.join(os.path.dirname(fs.__file__), "formulas", "scale.py")
    scope = {"__name__": "fusile.formulas.scale"}
    exec(compile("class Scale:\n    def __call__(self, x):\n        return x * self.w", file, "exec"), scope)
    layer = scope["Scale"]()
    jitted = fs.jit(lambda x: layer(x))
    for layer.w in (np.ones(3), np.arange(3.0)):
        agrees(jitted, X)
    refusal(jitted, X.T, kind=ValueError, line="layer(x)")


DRAW_EACH = np.vectorize(np.random.normal)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.apply_along_axis(np.random.permutation, 1, np.eye(3)),
        lambda: np.apply_along_axis(GENERATOR.permutation, 1, np.eye(3)),
        lambda: np.vectorize(np.random.normal)(np.zeros(3)),
        lambda: DRAW_EACH(np.zeros(3)),
        lambda: next(iter(np.random.rand, None)),
    ],
)
def test_a_draw_that_a_library_makes_for_the_function_is_refused(draw):
    with pytest.raises(fs.Error, match=r"fs\.random"):
        fs.jit(lambda x: x + draw())(np.ones(3))


def test_a_library_may_draw_from_a_generator_that_is_seeded_inside():
    def function(x):
        return x + np.apply_along_axis(np.random.default_rng(0).permutation, 1, np.eye(3))

    assert (fs.jit(function)(np.ones(3)) == function(np.ones(3))).all()


def test_an_edit_of_a_sparse_matrix_that_an_operator_read_is_seen():
    matrix = pytest.importorskip("scipy.sparse").csr_array(np.eye(3))
    jitted = fs.jit(lambda x: x * (matrix @ np.ones(3)))
    for expected in (1.0, 2.0):
        assert_same(jitted(np.ones(3)), np.full(3, expected))
        matrix.data *= 2
