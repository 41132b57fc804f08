"""The native function that stands for a program's script must find the operands that the script does, or refuse."""

import cmath
import ctypes
import dataclasses
import itertools
import math
import re
import struct

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile.backends import strided
from fusile.backends.cpu import host, llvm
from fusile.backends.operands import Layout
from fusile.dialects.sizes import symbol
from fusile.tools.exporting.operands import translate

INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 25, 35, 63, 64, 2**31, 2**53 + 1, 3037000500**2 // 2, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 0.1, 2.675, 7.0, 1e-320, 800.0, 2.0**53, 2.0**63, 1e308]
FLOATS += [math.inf, -math.inf, math.nan]
SAMPLES = {int: INTEGERS, float: FLOATS, bool: [False, True], complex: [0j, 1 + 2j, -3 + 0.5j, complex(-0.0, 4)]}


class Gatherer:
    """Calls the native function in this process."""

    def __init__(self, program, numbers=()):
        self.operands = operands = translate(program, "gather", numbers)
        self._data = {name: np.frombuffer(contents, np.uint8) for name, contents in operands.data.items()}
        imports = {name: array.ctypes.data for name, array in self._data.items()}
        code = llvm.to_object(operands.source.replace("external hidden", "external"), host.host_target(), level=0)
        self._library = llvm.Library(code, ["gather"], imports)
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(self._library["gather"])
        self.scratch = np.zeros(operands.scratch_bytes + 16, np.uint8)

    def __call__(self, *leaves, **sizes):
        """The operands of the launch, or the assumption that fails."""
        operands, signature = self.operands, self.operands.signature
        given = [np.asarray(x, p.type.dtype) for x, p in zip(leaves, operands.parameters, strict=True)]
        inputs = [sizes[name] for name in operands.sizes], [x.ctypes.data for x in given]
        outputs = [0] * len(signature.arguments), [0] * len(signature.symbols)
        tables = [np.array(table, np.int64) for table in (*inputs, *outputs)]
        if status := self._function(*(table.ctypes.data for table in tables), self.scratch.ctypes.data):
            return operands.assumptions[status - 1]
        symbols = dict(zip(signature.symbols, tables[3].tolist()))
        layouts = (Layout.of(*layout, False, symbols) for layout in zip(signature.arguments, signature.strides))
        arrays = [strided.at(int(at), layout, False, None).copy() for at, layout in zip(tables[2], layouts)]
        return [*arrays, *symbols.values()]


def assert_gathers_alike(program, args, leaves=None, **sizes):
    expected, found = program._gather(args, {}), Gatherer(program)(*(args if leaves is None else leaves), **sizes)
    assert type(found) is list, found
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, np.asarray(theirs, np.asarray(ours).dtype), strict=True)


def bits(number):
    if type(number) is complex:
        return bits(number.real), bits(number.imag)
    return struct.pack("d", number) if type(number) is float and number == number else repr(number)


EXACT = {
    (int, int): """a + b; a - b; a * b; a / b; a // b; a % b; a << b; a >> b; a & b | a ^ ~b; a < b; a == b; min(a, b)
        +divmod(a, b)[1]; math.gcd(a, b); math.lcm(a, b); math.comb(a, b); math.perm(a, b); a ** b; a ** -b""",
    (int,): """-a; abs(a); a % 2**64; a & (2**64 - 1); a < 2**64; round(a, -1); a.bit_length(); a.bit_count(); float(a)
        math.isqrt(a); math.factorial(a); bool(a); a.numerator + a.imag; math.log(a); max(1, a / 2); a > 2.5""",
    (float, float): """a + b; a * b; a / b; a // b; a % b; a ** b; a != b; max(a, b); math.fmod(a, b); math.atan2(a, b)
        math.pow(a, b); math.log(a, b); math.copysign(a, b); math.isclose(a, b); math.remainder(a, b)
        sum([a, b, 1, -a])""",
    (float, int): "a < b; a == b; b >= a; a - b; a ** b; min(a, b, 3); math.ldexp(a, b)",
    (float,): """-a; abs(a); int(a); round(a); round(a, 2); math.floor(a); math.ceil(a); math.sqrt(a); math.exp(a)
        math.log1p(a); math.cos(a); math.atanh(a); math.erf(a); math.isnan(a); math.isinf(a); a.is_integer()
        math.degrees(a); a >= 2**53 + 1; 1j * a; complex(a, 2); cmath.exp(1j * a)""",
    (bool, bool): "a & b; a + b; -a; a / b; a < b; max(a, b)",
    (complex, complex): "a * b; a / b; a - b.conjugate(); a == b; abs(a); a**3; a.imag; cmath.phase(a)",
}
CASES = [(kinds, x.strip()) for kinds, text in EXACT.items() for x in text.replace("\n", ";").split(";")]
EXAMPLES = {int: (5, 2), float: (0.75, 0.25), bool: (True, True), complex: (1 + 1j, 2j)}


@pytest.mark.parametrize("kinds, formula", CASES, ids=str)
def test_arithmetic_gives_pythons_answer_or_a_refusal(kinds, formula):
    function = eval(f"lambda {', '.join('ab'[: len(kinds)])}: {formula}", {"math": math, "cmath": cmath})
    example = [EXAMPLES[kind][place] for place, kind in enumerate(kinds)]
    program = fs.jit(function).compile(*example)
    dtype = np.dtype(kind := type(function(*example)))
    gather = Gatherer(program, [(program._outline.result.variable, dtype)])
    for numbers in itertools.product(*(SAMPLES[kind] for kind in kinds)):
        found = gather(*numbers)
        is_vast = any(type(x) is int and abs(x) > 2**30 for x in numbers)
        if (
            is_vast
            and any(word in formula for word in ("**", "<<", "comb", "perm", "factorial"))
            and float not in kinds
        ):
            if type(found) is not list:
                continue  # Python would take too long.
        try:
            expected = function(*numbers)
        except (ArithmeticError, ValueError):
            assert type(found) is not list, numbers
            continue
        if type(found) is list:
            assert bits(gather.scratch[: dtype.itemsize].view(dtype).item()) == bits(expected), numbers
        else:
            is_too_wide = is_vast or kind is int and abs(expected) >= 2**58 or "2**64" in formula and numbers[0] < 0
            is_infinite = kind is complex and not cmath.isfinite(expected)
            assert type(expected) is not kind or found.kind is OverflowError and (is_too_wide or is_infinite), numbers


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
def test_a_python_float_is_rounded_as_numpy_rounds_it(dtype):
    x = np.ones(2, dtype)
    gather = Gatherer(fs.jit(lambda x, a: x * np.asarray(a, dtype)).compile(x, 0.5))
    ties = [1 + 2.0**-k + tiny for k in (8, 11, 24) for tiny in (0, 2.0**-40, -(2.0**-40))]
    for number in [*FLOATS, *ties, 65519.9, 65520.0, 2.0**-25, 1.5 * 2.0**-24, -6e-5, 1e-40, 3.4e38, 3.5e38]:
        with np.errstate(all="ignore"):
            found = gather(x, number)[1]
            assert found.tobytes() == np.asarray(found.dtype.type(number)).tobytes(), number


@pytest.mark.parametrize("formula", ["cmath.sqrt(a)", "cmath.log(a, b)", "cmath.acosh(a)", "a**b", "(-abs(a)) ** 0.5"])
def test_complex_functions_agree_to_rounding(formula):
    function = eval(f"lambda a, b: {formula}", {"cmath": cmath})
    program = fs.jit(function).compile(1j, 2j)
    gather = Gatherer(program, [(program._outline.result.variable, np.dtype(complex))])
    for numbers in itertools.product([1 + 2j, -3 + 0.5j, complex(-4, -0.0)], repeat=2):
        assert type(gather(*numbers)) is list
        assert cmath.isclose(gather.scratch[:16].view(complex).item(), function(*numbers), rel_tol=1e-14)


def test_a_seed_may_be_negative():
    program = fs.jit(fs.random.key).compile(3)
    assert_gathers_alike(program, (-5,))


def test_parameters_are_the_leaves_of_the_arguments():
    @dataclasses.dataclass
    class Layer:
        w: np.ndarray
        width: int

    def step(layer, batch, rate, *, mode, count):
        batch["y"][:] = batch["x"] @ layer.w * rate * count * layer.width

    batch = {"x": fs.Spec(("B", 3), "float32"), "y": fs.Spec(("B", 2), "float32")}
    program = fs.jit(step).compile(Layer(np.ones((2, 3), "f").T, 2), batch, 0.5, mode="fast", count=np.int8(3))
    operands = translate(program, "gather")
    assert operands.sizes == ["B"]
    assert [(p.path, str(p.type), p.scalar_type, p.is_written) for p in operands.parameters] == [
        ("layer.w", "float32[3,2]", None, False),
        ("batch['x']", "float32[B,3]", None, False),
        ("batch['y']", "float32[B,2]", None, True),
        ("rate", "float64[]", float, False),
        ("count", "int8[]", np.int8, False),
    ]
    assert operands.parameters[0].strides == (1, 3)


def test_what_is_captured_is_baked_as_it_is_at_export():
    table, settings = np.arange(12.0).reshape(3, 4)[::-1, ::2], {"gain": 2.0, "shift": np.float32(3)}
    swapped = np.arange(2, dtype=">f8")

    def function(x, rate):
        return x @ table * (rate * settings["gain"]) + settings["shift"] + np.array([1.5, 2.5]) * swapped

    x = np.ones((5, 3))
    program = fs.jit(function, dynamic={"x": {0: "B"}}).compile(x, 0.5)
    settings["gain"], table[0, 0] = 4.0, -1.0
    assert_gathers_alike(program, (x, 0.25), B=5)
    settings["gain"] = "high"
    with pytest.raises(fs.Error, match=r"`settings\['gain'\]` is of type float"):
        translate(program, "gather")


def test_the_weights_of_a_method_are_baked_once(tmp_path):
    class Model:
        def __init__(self):
            self.w = np.frombuffer(np.arange(256 * 256, dtype="f").tobytes(), "f").reshape(256, 256)

        @fs.jit
        def __call__(self, x):
            return x @ self.w

    x = np.ones((32, 256), "f")
    program = (model := Model()).__call__.compile(x)
    assert len(program._expressions) == 3  # The third is the panels.
    assert sum(map(len, translate(program, "gather").data.values())) < 1.5 * model.w.nbytes
    program.export(tmp_path, name="product")
    np.testing.assert_array_equal(fs.load_export(tmp_path)(x), program(x))


def test_symbols_and_rolled_scalars_are_computed():
    def function(x, start, rate):
        for step in range(40):
            x = x * (rate**step)
        return x[start:].sum() / x.shape[0]

    program = fs.jit(function, dynamic={"x": {0: "N"}}).compile(np.ones(9), 2, 0.5)
    assert_gathers_alike(program, (np.ones(20), 7, 0.9), N=20)
    gather = Gatherer(program, [(symbol("N") // 3, np.dtype(np.int64))])
    assert "keeps its sign" in gather(np.ones(20), -7, 0.9, N=20).message
    assert "N is negative" in gather(np.ones(20), 7, 0.9, N=-1).message
    gather(np.ones(20), 7, 0.9, N=20)
    assert gather.scratch[gather.operands.offsets[0] :].view(np.int64)[0] == 20 // 3


@pytest.mark.parametrize(
    "function, example, fits, other, message",
    [
        (lambda x, a: x * 2 if a > 0 else x, 1.0, 2.0, -1.0, "a condition is True at .*test_operands.py"),
        (lambda x, a: sum(x for _ in range(a)), 3, 3, 4, "a Python scalar is 3.* depends on `a`"),
        (lambda x, a: x * float(f"{a}"), 0.0, 0.0, -0.0, "a Python scalar is 0.0"),
        (lambda x, a: x + a, 3, -128, 128, "a Python integer fits int8"),
        (lambda x, a: x * math.gamma(a), 3, 4, 0, "math domain error"),
        (lambda x, a: x * math.lgamma(a), 3, 4, -2, "math domain error"),
        (lambda x, a: x * math.pow(a, -1), 3, 4, 0, "math domain error"),
        (lambda x, a: x * math.sqrt(a), 3, 0, -1, "failed at .*test_operands.py:\\d+: math domain error"),
        (lambda x, a: sum(x for _ in range(a)), np.uint8(3), 3, 4, "a Python scalar is 3"),
    ],
)
def test_each_assumption_is_checked(function, example, fits, other, message):
    x = np.ones(3, np.int8)
    gather = Gatherer(fs.jit(function).compile(x, example))
    assert type(gather(x, fits)) is list
    assert re.search(message, gather(x, other).message)


@pytest.mark.parametrize("example", [3, 30])
def test_min_of_an_int_and_a_float_serves_both_where_its_type_cannot_show(example):
    def warmed(x, step):
        return x * (0.5 * max(0, min(1, step / 10))), x + min(step / 10, 1), x * math.cos(min(step, 10.0))

    x = np.ones(3, "f")
    gather = Gatherer(fs.jit(warmed).compile(x, example))
    for step in (-4, 0, 5, 10, 40):
        assert sorted(gather(x, step)[1:]) == sorted(
            np.float32([0.5 * max(0, min(1, step / 10)), min(step / 10, 1), math.cos(min(step, 10))])
        )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * min(1, a),
        lambda x, a: x * (min(1, a) + 1),
        lambda x, a: x * 2 if isinstance(min(1, a), float) else x,
        lambda x, a: x * 2 if type(min(1, a)) is float else x,
    ],
)
def test_min_of_an_int_and_a_float_keeps_its_type_where_that_shows(function):
    x = np.ones(3, np.int8)
    gather = Gatherer(fs.jit(function).compile(x, 0.5))
    assert type(gather(x, 0.25)) is list
    assert "compiled for a result of type float" in gather(x, 2.0).message


def test_what_needs_python_is_refused_at_its_line():
    program = fs.jit(lambda x, a: x * math.frexp(a)[0]).compile(np.ones(3), 0.5)
    with pytest.raises(fs.Error, match=r"(?s)test_operands.py:\d+.*`math.frexp`"):
        translate(program, "gather")


def test_a_write_to_a_captured_array_is_refused():
    total = np.zeros(3)

    def add(x):
        total[:] += x

    with pytest.raises(fs.Error, match="writes to `total`"):
        translate(fs.jit(add).compile(np.ones(3)), "gather")


def test_one_array_under_two_names_is_refused():
    def add(a, b):
        a += b

    with pytest.raises(fs.Error, match="`b` is `a`"):
        translate(fs.jit(add).compile(x := np.ones(3), x), "gather")
