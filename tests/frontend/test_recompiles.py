import inspect
import os

import numpy as np
import pytest

import fusile as fs

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FILE = os.path.basename(__file__)
POWER = 2


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def history(jitted):
    return jitted.explain().partition("\n\n")[0]


def test_a_function_that_compiled_once_has_no_history():
    double = fs.jit(lambda x: x * 2)
    assert "has not been compiled" in double.explain()
    double(X), double(X + 1)
    assert "recompiled" not in double.explain() + double.compile(X).explain() and "1 kernel" in double.explain()


def test_arrays():
    double = fs.jit(lambda x: x * 2)
    for x in (X, X.astype(np.float64), X[:1].astype(np.float64), X, X.T.copy(), X.T):
        double(x)
    lines = history(double).splitlines()
    assert "recompiled 4 times" in lines[0] and f"{FILE}:{line_of(test_arrays, 'double(x)')}" in lines[1]
    assert "`x` has another dtype: it was float32[2,3], and is now float64[2,3]" in lines[1]
    assert "`x` has another shape: it was float64[2,3], and is now float64[1,3]" in lines[2]
    assert "another dtype and shape" in lines[3] and "now a symbolic size" in lines[3]
    assert "strides (8, 4), and now has (4, 12)" in lines[4]
    for x in (X, X.T):
        assert double.compile(x).explain().endswith(history(double))
    assert "recompiled 4 times" in double.explain()


def test_static_values_and_scalars_that_python_needs():
    def repeat(x, mode, n):
        if n > 2:
            x = -x
        return x.sum() if mode == "sum" else x.max()

    jitted = fs.jit(repeat, static="mode")
    jitted(X, "sum", 1), jitted(X, "max", 1), jitted(X, "max", 5), jitted(X, "max", 5.0)
    _, mode, branch, kind = history(jitted).splitlines()
    assert "`mode` was 'sum', and is now 'max'" in mode
    assert "`n` was 1, and is now 5" in branch and f"{FILE}:{line_of(repeat, 'if n')}" in branch
    assert "`n` was 5, and is now 5.0" in kind and "of type int" in kind


def test_captured_variables_name_the_line_that_reads_them(monkeypatch):
    axis, settings = 0, {"act": np.exp}

    def total(x):
        y = x**POWER
        y = settings["act"](y)
        return y.sum(axis)

    jitted = fs.jit(total)
    jitted(X)
    monkeypatch.setitem(globals(), "POWER", 3)
    jitted(X)
    axis = 1
    jitted(X)
    settings["act"] = np.tanh
    jitted(X)
    _, *lines = history(jitted).splitlines()
    assert f"`POWER`, which {FILE}:{line_of(total, 'POWER')} reads, was 2, and is now 3" in lines[0]
    assert f"`axis`, which {FILE}:{line_of(total, 'axis')} reads, was 0, and is now 1" in lines[1]
    assert f"`settings['act']`, which {FILE}:{line_of(total, 'act')} reads, was `exp`, and is now `tanh`" in lines[2]


def test_sizes_are_named_as_the_user_would():
    jitted = fs.jit(lambda x: x + 1)
    for size in (2, 3, 4, 1):
        jitted(np.zeros(size))
    assert "`x` was float64[4], and is now float64[1]" in history(jitted) and "`x.shape[0]`" in history(jitted)


def test_methods_specs_and_a_bounded_record(monkeypatch):
    class Model:
        @fs.jit
        def apply(self, x):
            return x

    model = Model()
    model.apply.compile(fs.Spec(("B", 3), "float32"))
    model.apply.compile(fs.Spec(("B", 3), "float32"))
    program = model.apply.compile(fs.Spec((2, 4), "float32"))
    assert "recompiled once" in program.explain() and "is now float32[2,4]" in model.apply.explain()

    same = fs.jit(lambda x, name: x, static="name")
    for number in range(40):
        same(X, f"name{number}")
    assert "39 times" in history(same) and len(history(same).splitlines()) == 33


@pytest.mark.parametrize("value", [10**5000, [10**5000]], ids=["int", "list"])
def test_any_value_can_be_recorded(value):
    assert fs.jit(lambda x, value: x)(X, value) is X
