"""Running a program on plain NumPy, with Python's own loops for fusile's control flow.

Errors never add up here. The compiled program also returns the result of each statement that may round differently: its
witness. NumPy checks that within the bound of the one statement, and then goes on from the witness in place of its own
result. So all that follows must agree to the bit, even a comparison or a cast that one rounding would have turned.
"""

import contextlib
import functools
import re
import types
import warnings

import numpy as np

from tests.fuzz.rules import PRECONDITIONS, RULES, Step, Unfit, is_inexact, widened, within
from tests.oracle import NAMESPACE

VARIABLE = re.compile(r"(?<![\w.'])[acsvi]\d+\b")
"""An array argument, a body's parameter, a Python number, a statement's result or a loop's index."""
_RULED = re.compile(r"(?P<indent> *)(?:(?P<name>v\d+) = )?(?P<code>.*?)  # (?P<rules>.*)")


class Mismatch(AssertionError):
    """`kind` is what a smaller program must still show to count as the same fault."""

    target = None

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def require_same(actual, expected, label, slack=None):
    if type(actual) is not type(expected):
        raise Mismatch("type", f"{label} is {actual!r}, not {expected!r}")
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype.name, actual.shape) != (expected.dtype.name, expected.shape):
        raise Mismatch("type", f"{label} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}")
    wrong = np.argwhere(~within(actual, expected, slack))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        allowed = "" if slack is None else f" ± {np.broadcast_to(slack, actual.shape)[at]:.3g}"
        raise Mismatch(
            "value", f"{label}{list(at)} is {actual[at]!r}, not {expected[at]!r}{allowed}; {len(wrong)} differ"
        )


@contextlib.contextmanager
def quietly():
    """What NumPy has deprecated is no standard."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        warnings.simplefilter("error", DeprecationWarning)
        yield


class Reference:
    """Without `witnesses` it only finds the statements that need one. `is_smooth` asks for a derivative at each."""

    def __init__(self, witnesses=None, is_smooth=False):
        self.witnesses, self.is_smooth, self.inexact = witnesses, is_smooth, set()

    def run(self, source, variables):
        """The variables after these statements."""
        scope = {**NAMESPACE, "fs": _PLAIN, "settle": self._settle, "permit": self._permit, **variables}
        try:
            exec(_instrumented(source), scope)
        except (Warning, NameError) as error:
            raise Unfit from error
        return {name: value for name, value in scope.items() if VARIABLE.fullmatch(name)}

    def _permit(self, rules, *operands):
        if _slack(rules.split(), Step(None, operands, operands[0])) is not None:
            raise Unfit

    def _settle(self, rules, name, function, *operands):
        first = [name for name in rules.split() if name in PRECONDITIONS]
        _slack(first, step := Step(function, operands, None))
        step.result = original = function(*operands)
        slack = _slack([name for name in rules.split() if name not in first], step)
        if self.is_smooth and slack is not None:
            _require_slope(step)
        if slack is not None:
            if name is None:  # A body has no witnesses.
                raise Unfit
            self.inexact.add(name)
        value = step.result
        if self.witnesses and name in self.witnesses:
            require_same(value := self.witnesses[name][()], step.result[()], name, slack)
        if not isinstance(original, np.ndarray):
            return value
        if value is not original and original.flags.writeable:
            original[...] = value
        return original


def _slack(rules, step):
    try:
        slacks = [slack for name in rules if (slack := RULES[name](step)) is not None]
    except (TypeError, ValueError, AttributeError, ArithmeticError, IndexError) as error:
        raise Unfit from error  # The statement cannot be evaluated on the other operands that the bound needs.
    return functools.reduce(np.fmax, slacks) if slacks else None


def _require_slope(step):
    rng = np.random.default_rng(0)
    for sign in (1, -1):
        moved = step.on(lambda x, sign=sign: x + sign * 1e-8 * rng.uniform(0.5, 1, np.shape(x)) if is_inexact(x) else x)
        if not np.all(abs(widened(moved) - step.result) < 1e-5):
            raise Unfit


@functools.lru_cache(maxsize=64)
def _instrumented(source):
    def instrument(line):
        if not (parts := _RULED.fullmatch(line)):
            return line
        indent, name, code, rules = parts.groups()
        operands = ", ".join(dict.fromkeys(VARIABLE.findall(code)))
        if name is None:
            return f"{indent}permit({rules!r}, {operands}); {code}"
        return (
            f"{indent}{name} = settle({rules!r}, {None if indent else name!r}, lambda {operands}: {code}, {operands})"
        )

    try:
        return compile("\n".join(map(instrument, source.splitlines())), "<reference>", "exec")
    except SyntaxError as error:
        raise Unfit from error


def _call(body, *operands, order="C"):
    """A body writes only to its own copies."""
    return body(*(x.copy(order) if isinstance(x, np.ndarray) else x for x in operands))


def _carried(new, old):
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise Unfit
    return new[()]


def _stacked(rows):
    if not rows:
        raise Unfit
    return np.stack(rows)


def _scan(body, carry, rows, reverse=False):
    direction, stacked = -1 if reverse else 1, []
    for row in rows[::direction]:
        new, result = _call(body, carry, row)
        carry = _carried(new, carry)
        stacked.append(result)
    return carry, _stacked(stacked[::direction])


def _fori_loop(lower, upper, body, carry):
    _carried(_call(body, int(lower), carry), carry)  # A body that never runs is still traced.
    for index in range(lower, upper):
        carry = _carried(_call(body, index, carry), carry)
    return carry


def _while_loop(test, body, state):
    _carried(body((state[0], state[1].copy()))[1], state[1])
    while test(state):
        state = body((state[0], state[1].copy()))
    return state


def _cond(predicate, if_true, if_false, operand):
    first, second = _call(if_true, operand, order="K"), _call(if_false, operand, order="K")
    return _carried(first, second) if predicate else _carried(second, first)


def _vmap(body, in_axes=0, out_axes=0):
    return lambda x: np.moveaxis(_stacked([_call(body, row) for row in np.moveaxis(x, in_axes, 0)]), 0, out_axes)


def _custom_jvp(function):
    function.defjvp = lambda rule: None
    return function


_PLAIN = types.SimpleNamespace(
    scan=_scan,
    fori_loop=_fori_loop,
    while_loop=_while_loop,
    cond=_cond,
    vmap=_vmap,
    custom_jvp=_custom_jvp,
    checkpoint=lambda body: functools.partial(_call, body),
)
