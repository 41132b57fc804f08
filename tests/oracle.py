"""NumPy is the oracle: run a function plain and compiled, and compare everything that a caller can see."""

import linecache
import re
import warnings
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import scipy.fft
import scipy.special
from numpy.lib.array_utils import byte_bounds

import fusile as fs

bfloat16 = ml_dtypes.bfloat16
FLOATS = [np.dtype(dtype) for dtype in (np.float16, bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]

TOLERANCES = dict(zip(FLOATS, (2e-3, 1.6e-2, 2e-6, 1e-14)))
"""Relative: two ULP for the types that round once from float32, and a few more for those whose sums are reordered."""

NAMESPACE = dict(np=np, fs=fs, scipy=scipy, special=scipy.special, bfloat16=bfloat16, inf=np.inf, nan=np.nan)
EXCEPTIONS = (
    np.exceptions.AxisError,
    IndexError,
    OverflowError,
    ZeroDivisionError,
    ValueError,
    TypeError,
    AttributeError,
)


def sample(shape, dtype=np.float64, seed=0):
    """Small values of both signs, in quarters so that their sums and products are exact."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "c":
        return np.asarray(sample(shape, seed=seed) + 1j * sample(shape, seed=seed + 1000), dtype)
    whole = rng.integers(0 if dtype.kind in "bu" else -9, 2 if dtype.kind == "b" else 10, shape)
    return np.asarray(whole / 4 if dtype in FLOATS else whole).astype(dtype)


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "c":
        parts = edge_values(np.finfo(dtype).dtype)
        return np.stack(np.meshgrid(parts, parts), -1).view(dtype).ravel()
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        whole = [0, 1, 2, 3, 7, 12, 64, 100, limits.max - 1, limits.max]
        return np.array(whole + ([-1, -2, -7, limits.min + 1, limits.min] if limits.min else []), dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, 0.3, 0.5, 1, 1.5, 2, 2.5, 7.25, 50, limits.smallest_subnormal, limits.tiny, limits.max, np.inf]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)] + [np.nan]).astype(dtype)


def clone(item, roots=None):
    """A deep copy in which arrays keep their strides, their flags and the memory that they share."""
    roots = {} if roots is None else roots
    if type(item) in (list, tuple):
        return type(item)(clone(part, roots) for part in item)
    if type(item) is dict:
        return {key: clone(part, roots) for key, part in item.items()}
    if not isinstance(item, np.ndarray):
        return item
    root = base = item
    while (base := getattr(base, "base", None)) is not None:
        root = base if isinstance(base, np.ndarray) else root
    if id(item) not in roots:
        memory = roots.setdefault((id(root), "memory"), root.flatten("K").view(np.uint8))
        offset = item.ctypes.data - byte_bounds(root)[0] if item.size else 0
        roots[id(item)] = np.ndarray(item.shape, item.dtype, memory, offset, item.strides)
        roots[id(item)].flags.writeable = item.flags.writeable
    return roots[id(item)]


def _leaves(item):
    if isinstance(item, list | tuple | dict):
        return [leaf for part in (item.values() if isinstance(item, dict) else item) for leaf in _leaves(part)]
    return [item]


def assert_same(actual, expected, scale=0.0, label=""):
    """Equal types, dtypes, shapes and values. Floats may differ by their tolerance of the value, or of `scale`."""
    assert type(actual) is type(expected), f"{label}: got {actual!r}, not {expected!r}"
    if isinstance(expected, list | tuple | dict):
        assert len(actual) == len(expected), label
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key], scale, f"{label} [{key}]")
    elif not isinstance(expected, np.ndarray | np.generic | float | complex):
        assert actual == expected, label
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
        if expected.dtype in COMPLEX:
            return _assert_same_parts(actual, expected, scale, label)
        if expected.dtype not in FLOATS:
            return np.testing.assert_array_equal(actual, expected, label)
        tolerance, smallest = TOLERANCES[expected.dtype], float(ml_dtypes.finfo(expected.dtype).smallest_subnormal)
        with np.errstate(all="ignore"):
            wide = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(*wide, tolerance, tolerance * scale + 2 * smallest, err_msg=label)


def _assert_same_parts(actual, expected, scale, label):
    """A part may differ by its tolerance of the larger finite part. Infinities and NaNs must be in the same parts."""
    limits = np.finfo(expected.dtype)
    ours, theirs = (np.stack([z.real, z.imag]).astype(np.float64) for z in (actual, expected))
    with np.errstate(all="ignore"):
        size = np.abs(theirs).max(0, initial=0, where=np.isfinite(theirs))
        allowed = TOLERANCES[limits.dtype] * (size + scale) + 2 * float(limits.smallest_subnormal)
        np.testing.assert_array_equal(np.where(np.abs(ours - theirs) <= allowed, theirs, ours), theirs, label)


@dataclass
class Outcome:
    """What one call did."""

    result: object
    arguments: object
    error: Exception | None = None

    @classmethod
    def of(cls, function, arguments):
        arguments = clone(arguments)
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                return cls(function(*arguments), arguments)
        except EXCEPTIONS as error:
            return cls(None, arguments, error)

    def aliases(self):
        """For each array in the result, the arguments and earlier results whose memory it shares."""
        results, arguments = (
            [x for x in _leaves(y) if isinstance(x, np.ndarray)] for y in (self.result, self.arguments)
        )
        return [[np.shares_memory(x, y) for y in arguments + results[:number]] for number, x in enumerate(results)]

    def layouts(self):
        arrays = [x for x in _leaves(self.result) if isinstance(x, np.ndarray) and x.size]
        return [(x.flags.c_contiguous, x.flags.f_contiguous, x.flags.writeable) for x in arrays]

    def assert_like(self, expected, scale=0.0, layout=True, label=""):
        if expected.error is not None:
            kind = next(kind for kind in EXCEPTIONS if isinstance(expected.error, kind))
            assert isinstance(self.error, kind), f"{label}: got {self.error or self.result!r}, not {expected.error!r}"
            assert isinstance(self.error, fs.Error), f"{label}: {self.error!r} is not an fs.Error"
            return
        if self.error is not None:
            raise self.error
        assert_same(self.result, expected.result, scale, label)
        assert_same(self.arguments, expected.arguments, scale, f"{label}: arguments")
        assert self.aliases() == expected.aliases(), f"{label}: shared memory"
        assert not layout or self.layouts() == expected.layouts(), f"{label}: memory order"


def check(function, *arguments, scale=0.0, layout=True, jitted=None, label=""):
    """Compare `function` with its compiled form: results, shared memory, memory order, writes and exception class.

    Give `scale`, the size of the terms, where a result may cancel. Give `jitted` to reuse a function across calls.
    """
    actual = Outcome.of(jitted or fs.jit(function), arguments)
    actual.assert_like(Outcome.of(function, arguments), scale, layout, label)
    return actual.result


def define(source, parameters):
    """A function from statements. If the last is an expression, it is the result."""
    *statements, last = source.replace("; ", "\n").splitlines()
    try:
        compile(last, "", "eval")
        last = f"return {last}"
    except SyntaxError:
        pass
    text = "\n    ".join([f"def case({', '.join(parameters)}):", *statements, last]) + "\n"
    filename = f"<case {hash(text):x}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = {**NAMESPACE, "__name__": "case"}
    exec(compile(text, filename, "exec"), namespace)
    return namespace["case"]


def _lines(table):
    return [line.strip() for line in (table.splitlines() if isinstance(table, str) else table) if line.strip()]


def _case(line, named):
    used = [name for name in named if re.search(rf"(?<![\w.]){name}\b", line)]
    return define(line, used), [named[name] for name in used]


def check_table(table, /, scale=0.0, layout=True, errors=False, **named):
    """`check` each line of a table, on its own copies of the named arguments. One program computes all the lines.

    A line on which NumPy raises is an error in the table, unless `errors` is set.
    """
    cases = []
    for line in _lines(table):
        function, arguments = _case(line, named)
        expected = Outcome.of(function, arguments)
        if expected.error is None:
            cases.append((line, function, clone(arguments), expected))
        else:
            assert errors, f"{line}: NumPy raises {expected.error!r}"
            check(function, *arguments, label=line)
    functions = [function for _, function, _, _ in cases]
    combined = fs.jit(lambda arguments: [function(*own) for function, own in zip(functions, arguments)])
    results = combined([arguments for _, _, arguments, _ in cases])
    for (line, _, arguments, expected), result in zip(cases, results, strict=True):
        Outcome(result, arguments).assert_like(expected, scale, layout, line)


def check_misuses(table, /, **named):
    """NumPy raises on each line, and so must we: an `fs.Error` of the same class, with a place and a fix."""
    for line in _lines(table):
        function, arguments = _case(line, named)
        expected, actual = Outcome.of(function, arguments), Outcome.of(fs.jit(function), arguments)
        assert expected.error is not None, f"{line}: NumPy accepts this"
        actual.assert_like(expected, label=line)
        assert function.__code__.co_filename in str(actual.error) and "Fix: " in str(actual.error), line


def check_refusals(table, /, **named):
    """Each line is `code -> words`. NumPy accepts the code, and we refuse it with those words, a place and a fix."""
    for line in _lines(table):
        code, words = line.split(" -> ")
        function, arguments = _case(code, named)
        assert Outcome.of(function, arguments).error is None, f"{line}: NumPy raises"
        with pytest.raises(fs.Error) as caught:
            fs.jit(function)(*clone(arguments))
        for part in (words, function.__code__.co_filename, "Fix: "):
            assert part in str(caught.value), line
