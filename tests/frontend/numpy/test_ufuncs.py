import itertools

import numpy as np
import pytest

import fusile as fs
from tests.oracle import DTYPES, FLOATS, check, check_misuses, check_refusals, check_table, edge_values, sample

pytestmark = pytest.mark.usefixtures("target")

UFUNCS = [f for name, f in vars(np).items() if isinstance(f, np.ufunc) and f.__name__ == name and not f.signature]
UFUNCS.remove(np.isnat)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_ufunc_on_edge_values(dtype):
    values = edge_values(dtype)
    lines = [f"np.{f.__name__}({'x' if f.nin == 1 else 'a, b'})" for f in UFUNCS]
    if dtype.kind in "biu":
        # The reciprocal of 0 depends on the machine.
        lines[lines.index("np.reciprocal(x)")] = "np.reciprocal(x | 1)"
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    # The last two are sums of terms near 1, which cancel.
    cancelling = [line for line in lines if "logaddexp" in line]
    check_table([line for line in lines if line not in cancelling], errors=True, x=values, a=a, b=b)
    check_table(cancelling, scale=1, a=a, b=b)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_formulas_keep_the_sign_of_zero(dtype):
    calls = "np.modf(x)[0]; np.modf(x)[1]; np.frexp(x)[0]; np.ldexp(x, -3); np.nextafter(x, 0); np.deg2rad(x); +x"
    calls += "; x ** 0.5; x ** 3; x ** -1; x ** 1.5; x ** -0.5; np.round(x); np.clip(x, -1, 1); np.square(x)"
    values = edge_values(dtype)
    check_table([f"y = {call}; np.signbit(y) & (y == y)" for call in calls.split("; ")], x=values)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_constant_powers(dtype):
    exponents = [0, 1, 2, 3, 4, 5, -1, -2, -3, 0.5, -0.5, 1.5, -1.5, 2.0, 2.5]
    lines = [form.format(p) for p in exponents for form in ("x ** {}", "np.power(x, {})")]
    check_table([*lines, "x[-2] ** 0.5", "2 ** x", "x **= 3"], x=edge_values(dtype))


@pytest.mark.parametrize("exponent", [-2, -1.5, -1, -0.5, 1.5, 3, 4])
def test_constant_powers_are_within_three_ulp(exponent):
    x = np.exp(np.random.default_rng(0).uniform(-87, 87, 200_000)).astype(np.float32)
    exact = x.astype(np.float64) ** exponent
    finite = exact < np.finfo(np.float32).max
    error = fs.jit(lambda x: x**exponent)(x)[finite] - exact[finite]
    assert np.max(abs(error) / np.spacing(exact[finite].astype(np.float32))) <= 3


def test_ldexp_rounds_once():
    n = np.array([-(2**40), -2100, -1075, -1074, -1030, -150, -149, -130, -25, 0, 5, 127, 128, 1023, 2097, 2**40])
    lines = ["np.ldexp(x[:, None], n)", "np.ldexp(x.astype(np.float32)[:, None], n)", "np.ldexp(x, 3)"]
    check_table(lines, x=edge_values(np.float64), n=n)


def test_promotion_of_every_pair():
    arrays = [sample(2, dtype) for dtype in DTYPES]

    def dtypes(arrays):
        pairs = itertools.product(arrays, [*arrays, True, 2, 2.5, np.float32(1), np.int16(1)])
        return [str(f(a, b).dtype) for a, b in pairs for f in (np.add, np.divide, np.maximum, np.less)]

    check(dtypes, arrays)


def test_operators():
    table = """
        x + y, x - 1, 2 * x, x / y, 1 / x, x // y, x % y, 3 % x, divmod(x, 2), -x, +x, abs(x)
        i + 1, i / 2, i // -2, i % -3, i ** 2, i ** 5, 2 ** abs(i), i << 2, i >> 1, 1 << abs(i), ~i, i & 3, 5 | i, i ^ i
        x < y, x <= 1, 0 > x, x >= y, x == y, x != 0, x == None, x != "text"
        m + m, m * m, m & True, m ^ m, ~m, m ** 2, m * 2.5, m + i
        i + x, i * 2.5, x + [1, 2, 3], (1, 2, 3) * x, np.float32(2) * i, x * np.float64(2), np.arange(3) - x
        u + 200, u - 10, u * u * u, u < -1, u == 300, u <= 2**70, -(2**70) < u, u / 300, u + i
        w < i, i <= w, w == i, i != w, w > -1, w + i
        x += y; x *= 2; x -= 1; x /= 4; x //= 0.25; x %= 3
        i <<= 2; i |= 1; i ^= 6; i &= 127; i >>= 1; i **= 2
        t = x[0, 0]; s = t; s += 1; (s, t)
        x[0, 0] + 1, x[0, 0] * x[1, 1], np.exp(x[0, 0]), x[0, 0, ...] + 1, -x[0, 0, ...], round(x[0, 0], 1)
        np.sqrt(2), np.add(1, 2.5), np.float32(3), np.exp([0, 1])
    """
    u, w = sample(3, np.uint8), np.array([0, 5, 2**64 - 1], np.uint64)
    x, y, i = sample((2, 3), np.float32), sample(3, np.float32, 1), sample(3, np.int64)
    check_table(table, x=x, y=y, i=i, m=sample(3, bool), u=u, w=w)


def test_run_time_scalars_are_weak():
    table = """
        x * f, f - x, x + n, u + n, u * f, x * b, np.maximum(x, f), np.sqrt(f), np.add(n, f), np.less(n, f)
        u < big, u == big, big > u, u >= -n, x ** n, x ** f, f ** x, np.float32(f), np.int8(n), np.logical_and(x, n)
        np.where(x > 0, x, f), np.where(u > 3, u, n), np.clip(u, n, big), np.full(3, f), np.full_like(u, n)
        x[0] = f; u[1] = n; u[0] = f
    """
    check_table(table, x=sample(3, np.float32), u=sample(3, np.uint8), f=0.7, n=3, b=True, big=1000)


def test_keywords():
    table = """
        np.add(x, y, out=o)
        np.add(x, y, o)
        np.add(x, y, out=(o,), where=m)
        np.multiply(y, 2, out=o)
        np.negative(x, out=o[::-1], where=m[0])
        np.add(x[:, 1:], x[:, :-1], out=x[:, 1:])
        np.add(x, y, out=i, casting="unsafe")
        np.less(x, y, out=o)
        np.divmod(x, 2, out=(o, None))
        np.modf(x, o, x)
        np.add(i, i, dtype=np.float32), np.add(i, 1, dtype="int8"), np.sqrt(i, dtype=np.float32)
        np.add(x, y, signature="dd->d"), np.add(x, y, order="F"), np.add(x.T, 1, order="C"), np.exp(x.T, order="A")
        np.add(x[0, 0], 1, out=...), np.add(x, 1, out=None)
        np.power(abs(i), i, out=i, where=i >= 0)
        np.divide(1, x, out=np.zeros_like(x), where=x != 0)
        x.T + 1, x.T + x.T, x.T + x.T.copy(), x.T * y[:, None], x[::-1, ::2] * 2, np.where(x.T > 0, x.T, 0)
    """
    x, y = sample((2, 3), np.float32), sample(3, np.float32, 1)
    check_table(table, x=x, y=y, o=sample((2, 3), seed=2), m=sample((2, 3), bool), i=sample((2, 3), np.int32))


def test_methods():
    table = """
        np.add.reduce(x), np.add.reduce(x, (0, 2), keepdims=True), np.multiply.reduce(i, None), np.add.reduce(m, 1)
        np.subtract.reduce(x, 1), np.subtract.reduce(x, initial=10), np.divide.reduce(i, -1), np.gcd.reduce(i, None)
        np.logaddexp.reduce(x, (0, 1)), np.hypot.reduce(x[:1]), np.hypot.reduce(x, 1, where=m), np.hypot.reduce(x[:0])
        np.logical_and.reduce(x), np.logical_or.reduce(i, 1), np.logical_xor.reduce(m, 2), np.equal.reduce(m)
        np.bitwise_and.reduce(i), np.bitwise_or.reduce(i, 1)
        np.bitwise_xor.reduce(i, None), np.bitwise_and.reduce(i[:0])
        np.maximum.reduce(x, 1, initial=1), np.fmin.reduce(x, ()), np.minimum.reduce(m), np.add.reduce(i, dtype=np.int8)
        np.add.accumulate(x), np.maximum.accumulate(x, 2), np.subtract.accumulate(i, 1), np.logical_or.accumulate(m, -1)
        np.add.accumulate(i, 1, out=x)
        np.add.reduce(i, 0, out=x[0])
        np.subtract.outer(x[0], i[0, 0]), np.less.outer(k, k)
        np.multiply.outer(2, k), np.add.outer(k, [1, 2], dtype=float)
        np.add.at(x, (0, k), 1)
        np.add.at(x, (slice(None), k), x[:, :1])
        np.add.at(x[1].T, k, 0.25)
        np.subtract.at(i, (k % 2, k, slice(1, 3)), 7)
        np.multiply.at(x.reshape(-1), k, k)
        np.maximum.at(i[0, 0], k, k * 3)
        np.floor_divide.at(i[0, 0], k, 2); np.power.at(x[0, 0], k, 2)
        np.add.at(x, m, 1)
        np.negative.at(x, 0)
        np.logical_or.at(m[0, 0], k, k > 0)
        counts = np.zeros(3); np.add.at(counts, k, 1); counts
    """
    x, i, m = (sample((2, 3, 4), dtype) for dtype in (np.float32, np.int32, bool))
    check_table(table, x=x, i=i, m=m, k=np.array([0, 2, 2, -1, 1]))


def test_scipy_special():
    table = """
        special.erf(x), special.erfc(x), special.expit(x), special.log_expit(x), special.logit(x), special.xlogy(x, 2)
        special.cbrt(x), special.exp2(x), special.expm1(x), special.log1p(x)
        special.erf(h), special.expit(i), special.erf(x.astype(np.float32)), special.expit(x, out=x)
    """
    x = np.array([-np.inf, -800, -20, -1, -0.0, 1e-300, 0.25, 0.5000001, 1, 5, 800, np.inf, np.nan])
    check_table(table, x=x, h=sample(3, np.float16), i=sample(3, np.int8))
    table = """
        special.softmax(y), special.softmax(y, 1)
        special.log_softmax(y, axis=0), special.logsumexp(y, 1, keepdims=True)
        special.logsumexp(y), special.logsumexp(x[:2]), special.logsumexp(x[:1]), special.logsumexp(x[2:5:2])
        special.logsumexp(x[:-1]), special.logsumexp(x), special.logsumexp(x[:0])
    """
    check_table(table, x=x, y=sample((3, 4), np.float32))


def test_misuses():
    table = """
        x + x[:, :2]
        u + 300
        u - (-1)
        u + big
        i += x
        x[0] += x
        x & x
        -(x > 0)
        i ** -1
        i ** i
        np.add(x)
        np.add(x, x, colour=1)
        np.add(x, x, out=(x, x))
        np.add(x, x, out=[1])
        np.add(x, x, out=x, where=i)
        np.add(x, x, dtype=int)
        np.add(x, x, order="Z")
        np.add(x, x, casting="sometimes")
        np.add(x[0], 1, out=np.broadcast_to(x[0], 3))
        np.subtract.reduce(x, None)
        np.maximum.reduce(x[:0])
        np.exp.reduce(x)
        np.add.accumulate(x, None)
        np.add.accumulate(x[0, 0])
        np.exp.outer(x, x)
        np.add.at(x, [2], 1)
        np.add.at(x, [0])
        x.colour
    """
    check_misuses(table, x=sample((2, 3)), u=sample(3, np.uint8), i=np.array([1, -2, 3]), big=1000)


def test_a_unary_at_applies_once_for_each_repeat():
    table = """
        np.negative.at(x, k)
        np.invert.at(k, k)
        np.sign.at(x, (k, k))
        np.square.at(x, (slice(None), k))
        np.square.at(k, [2, 2, 2, 0])
        np.exp2.at(x, k[:0])
    """
    check_table(table, x=sample((4, 5)), k=np.array([1, 3, 2, 1, 3, 1]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_sign_of_a_negative_zero(dtype):
    check(lambda x: np.signbit(np.sign(x)), np.array([0.0, -0.0, -2, 3]).astype(dtype))


def test_the_array_namespace_is_numpy():
    check(lambda x: x.__array_namespace__().exp(x), sample(3))


def test_refusals():
    table = """
        x * np.longdouble(1) -> is not supported
        x.astype(object) -> object is not supported
        x.astype(str) -> is not supported
        np.lcm.reduce(k) -> lcm
        np.isin(k, k, kind='sort') -> isin() got an unexpected keyword argument 'kind'
        np.sin.at(x, np.tile(k, 200)) -> may repeat
        np.add.at(k, k, 0.5) -> cast the second operand
        np.linalg.svd(x) -> svd
        special.gamma(x) -> gamma
        x.tobytes() -> tobytes
        1 if x.sum() > 0 else 2 -> np.where
        np.zeros(k[0]) -> cannot depend on array values
        np.arange(k[0]) -> np.arange
    """
    check_refusals(table, x=sample((2, 3)), k=np.array([1, 0]))
