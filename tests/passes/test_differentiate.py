"""Every op's derivatives, to the second order, against finite differences of the interpreter in float64."""

import random
import sys

import numpy as np
import pytest

from fusile.backends.compile import Compiled, resolve_target
from fusile.dialects import reading, sizes
from fusile.dialects.array import OPS, OVERWRITING
from fusile.dialects.builder import new_module
from fusile.dialects.context import workspace
from fusile.dialects.elementwise import ELEMENTWISE, REDUCIBLE
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.interpreter import interpret
from fusile.dialects.segments import SEGMENTED
from fusile.dialects.types import FLOAT32, FLOAT64, INT64, TensorType
from fusile.dialects.verify import verify
from fusile.passes.differentiate import jvp, vjp

STEP = 1e-6


def floats(*shape, low=0.2, high=0.9, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape)


def signed(*shape, seed=0):
    return floats(*shape, seed=seed) * np.resize([1, -1, -1, 1, 1], shape)


def module_of(write, inputs):
    b = FlowBuilder(new_module())
    b.finish(write(b, *(b.argument(TensorType(x.shape, x.dtype)) for x in inputs)))
    return b.module


def check_derivatives(module, inputs, order=2, symbols=None, step=STEP):
    """Forward mode against differences, reverse mode against forward mode, and then each of those as a function."""
    rng = np.random.default_rng(order)

    def like(arrays):
        return [rng.uniform(-1, 1, x.shape).astype(x.dtype) for x in arrays if x.dtype.kind == "f"]

    def moved(distance):
        remaining = iter(tangents)
        at = [x + distance * next(remaining) if x.dtype.kind == "f" else x for x in inputs]
        return [y.astype(FLOAT64) for y in interpret(module, at, symbols) if y.dtype.kind == "f"]

    results = interpret(module, inputs, symbols)
    tangents, cotangents, count = like(inputs), like(results), len(results)
    pushing, pulling = jvp(module, None), vjp(module, None)
    pushed, pulled = interpret(pushing, inputs + tangents, symbols), interpret(pulling, inputs + cotangents, symbols)
    np.testing.assert_equal([pushed[:count], pulled[:count]], [results, results])
    assert [x.shape for x in pulled[count:]] == [x.shape for x in tangents]
    for found, ahead, behind in zip(pushed[count:], moved(step), moved(-step), strict=True):
        np.testing.assert_allclose(found, (ahead - behind) / (2 * step), step * 10, step, equal_nan=False)
    sums = [sum(map(np.vdot, *pair)) for pair in ((cotangents, pushed[count:]), (pulled[count:], tangents))]
    np.testing.assert_allclose(*sums, step / 1e4, step / 1e4, equal_nan=False)
    if order > 1:
        check_derivatives(pushing, inputs + tangents, order - 1, symbols, step)
        check_derivatives(pulling, inputs + cotangents, order - 1, symbols, step)


def case(*inputs, **attributes):
    return [np.asarray(x) for x in inputs], attributes


def elementwise_cases(name, arity):
    if name == "arccosh":
        return [case(floats(4) + 1)]
    make = floats if name in ("sqrt", "log", "log2", "log10", "power") else signed
    return [case(*(make(7, seed=n)[:: 1 - 2 * n] for n in range(arity)))]


X, Y, REPEATED = signed(3, 4), signed(3, 4, seed=1), np.array([[2, 0], [2, 2]])
WITH_ZEROS = X * [[1, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1]]
COMBINES = [name for name, row in ELEMENTWISE.items() if row.arity == 2 and "f" in row.kinds and not row.is_predicate]
CASES = {
    **{
        name: elementwise_cases(name, row.arity)
        for name, row in ELEMENTWISE.items()
        if "f" in row.kinds and name != "where"
    },
    "scale": [case(X, Y), case(WITH_ZEROS, Y)],
    "multiply_add": [case(X, Y, WITH_ZEROS)],
    "where": [case(X > 0, X, Y)],
    "cast": [case(X, dtype=FLOAT64), case(X * 9, dtype=INT64), case(REPEATED, dtype=FLOAT64)],
    "again": [case(X, number=0)],
    "stored": [case(X)],
    "broadcast": [case(X, shape=(3, 2, 4), axes=(0, 2)), case(X[:1], shape=(5, 4, 1), axes=(0, 1))],
    "transpose": [case(signed(2, 3, 4), permutation=(1, 2, 0))],
    "reshape": [case(X, shape=(2, 6))],
    "slice": [
        case(X, starts=(2, 1), steps=(-1, 2), shape=(2, 2)),
        case(X, starts=(2, 0), steps=(-1, 1), shape=(3, 4)),
        case(X, starts=(0, 0), steps=(1, 1), shape=(0, 4)),
    ],
    "window": [case(X, axis=0, length=2), case(signed(2, 40, 2), axis=1, length=11), case(X, axis=1, length=0)],
    "concatenate": [case(X, Y[:, :2], axis=1)],
    "update_slice": [case(X, Y[:2, :2], starts=(2, 1), steps=(-1, 2))],
    "reduce": [
        *(
            case(signed(2, 3, 2), combine=combine, axes=axes)
            for combine in REDUCIBLE
            if combine in COMBINES
            for axes in ((1,), (2, 0), ())
        ),
        case(WITH_ZEROS, combine="multiply", axes=(1,)),
        case(X[:0], combine="multiply", axes=(0,)),
    ],
    "argreduce": [case(X, combine="maximum", axis=1)],
    "argsort": [case(X, axis=1)],
    "argselect": [case(X, axis=1, start=1, count=2)],
    "segment_of": [case(np.array([1, 1, 3]), length=4)],
    "cumulate": [
        *(case(floats(2, 3), combine=combine, axis=1) for combine in COMBINES),
        case(WITH_ZEROS, combine="multiply", axis=1),
        *(case(X[:length], combine="multiply", axis=0) for length in (0, 1)),
    ],
    "contract": [case(X, Y, subscripts="ik,jk->ji"), case(signed(2, 3, 4), Y, subscripts="abk,bk->ba")],
    "grouped_matmul": [case(signed(4, 2), signed(3, 2, 2), np.array([1, 1, 3]))],
    "grouped_outer": [case(signed(4, 2), signed(4, 3), np.array([1, 1, 3]))],
    "gather": [case(X, REPEATED, axes=(1,)), case(X, REPEATED, REPEATED.T, axes=(1, 0))],
    "scatter": [
        *(case(floats(3, 4), floats(2, 2, 3), REPEATED, axes=(1,), combine=c) for c in [*COMBINES, *OVERWRITING]),
        case(X, Y[:2, :2], REPEATED, REPEATED.T, axes=(1, 0), combine="replace"),
        case(X, WITH_ZEROS.reshape(2, 2, 3), REPEATED, axes=(1,), combine="multiply"),
    ],
}
NOT_BY_DIFFERENCES = {"stop_gradient", "bitcast", "check", "complex", "real", "imag", "sort", *SEGMENTED}
"""test_derivatives.py and test_complex.py, in tests/frontend/transforms, have these. The last two are made later."""


def takes_floats(name):
    return OPS[name].operands and ("f" in ELEMENTWISE[name].kinds if name in ELEMENTWISE else True)


@pytest.mark.parametrize("name", [name for name in OPS if takes_floats(name) and name not in NOT_BY_DIFFERENCES])
def test_op(name):
    for inputs, attributes in CASES[name]:
        with workspace():
            check_derivatives(module_of(lambda b, *x: [b.op(name, *x, **attributes)], inputs), inputs)  # noqa: B023


@pytest.mark.parametrize("name", ["tanh", "multiply", "logaddexp", "arctan2", "power"])
def test_third_order(name):
    ((inputs, _),) = CASES[name]
    inputs = inputs if name == "power" else [np.append(inputs[0], 0), *(np.append(x, 0.5) for x in inputs[1:])]
    with workspace():
        check_derivatives(module_of(lambda b, *x: [b.op(name, *x)], inputs), inputs, order=3)


def test_a_cast_between_floats():
    def write(b, x):
        return [b.op("cast", b.op("sin", b.op("cast", x, dtype=FLOAT32)), dtype=FLOAT64)]

    with workspace():
        check_derivatives(module_of(write, [X]), [X], step=1e-2)


class RandomProgram:
    """Smooth ops under nested control flow, on few types, so that values are carried, captured and updated at once."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        length = self.random.choice([1, 2, 3, 4])
        self.symbols = {"N": length} if self.random.random() < 0.3 else {}
        self.size = sizes.symbol("N") if self.symbols else length
        self.b = b = FlowBuilder(new_module(dict.fromkeys(self.symbols, 8)))
        self.inputs = [np.asarray(signed(*[length] * rank, seed=n)) for n, rank in enumerate((0, 1, 1, 2, 2))]
        values = [b.argument(self.type(x.ndim)) for x in self.inputs]
        self.grow(values, 0)
        b.finish([values[-1], *self.random.choices(values[-6:], k=2)])
        self.module = b.module

    def type(self, rank):
        return TensorType((self.size,) * rank, FLOAT64)

    def pick(self, values, rank):
        fitting = [x for x in values if len(self.b.type_of(x).shape) == rank]
        return self.random.choice(fitting[-3:] if self.random.random() < 0.7 else fitting)

    def grow(self, values, depth):
        for _ in range(self.random.randint(0 if depth else 2, 5)):
            is_control = depth < 2 and self.random.random() < (0.5, 0.2)[depth]
            values += self.control(values, depth + 1) if is_control else [self.plain(values)]

    def is_large(self, x):
        return self.b.op("less", self.b.op("constant", value=np.float64(0.1234), shape=self.b.type_of(x).shape), x)

    def plain(self, values):
        op, rank = self.b.op, self.random.randrange(3)
        x, y, scalar, row, square = (self.pick(values, n) for n in (rank, rank, 0, 1, 2))
        at = op("cast", self.is_large(scalar), dtype=INT64)
        match self.random.randrange(14):
            case 0:
                return op("transpose", square, permutation=(1, 0))
            case 1:
                return op("reduce", square, combine="add", axes=self.random.choice([(0,), (1,), (0, 1)]))
            case 2:
                return op("scatter", square, row, at, axes=(0,), combine=self.random.choice(["replace", "add"]))
            case 3:
                return op("gather", self.random.choice([row, square]), at, axes=(0,))
            case 4:
                return op("sin", op("contract", square, self.pick(values, 2), subscripts="ik,kj->ij"))
            case 5 | 6:
                return op("sin", op("contract", row, square, subscripts="k,kj->j"))
            case 7:
                return op("slice", row, starts=(self.size - 1,), steps=(-1,), shape=(self.size,))
            case 8:
                return op("broadcast", row, shape=(self.size,) * 2, axes=(self.random.randrange(2),))
            case 9:
                return op("where", self.is_large(x), x, y)
            case 10:
                return op("constant", value=np.float64(0.5), shape=self.type(rank).shape)
        return op(self.random.choice(["add", "subtract", "multiply"]), x, op("cos", y))

    def control(self, values, depth):
        b, ranks = self.b, [self.random.randrange(3) for _ in range(self.random.randint(1, 3))]
        first, types = [self.pick(values, rank) for rank in ranks], list(map(self.type, ranks))

        def fill(results):
            def write(*parameters):
                inner = [*values, *parameters]
                self.grow(inner, depth)
                return [self.pick(inner, rank) for rank in results]

            return write

        match self.random.randrange(5):
            case 0:
                return b.scan(self.random.randrange(4), first, [], b.body(types, fill(ranks)))
            case 1:
                return b.apply(first, b.body(types, fill(ranks)), is_checkpoint=self.random.random() < 0.7)
            case 2:
                return b.if_(self.is_large(self.pick(values, 0)), b.body([], fill(ranks)), b.body([], fill(ranks)))
        read, stacked = ([self.random.randrange(2) for _ in range(self.random.randint(0, 2))] for _ in "io")
        rows, body = [self.pick(values, rank + 1) for rank in read], fill(ranks + stacked)
        return b.scan(self.size, first, rows, b.body([*types, *map(self.type, read)], body), self.random.random() < 0.3)


def check_seed(seed, order, compiles):
    with workspace():
        program = RandomProgram(seed)
        check_derivatives(program.module, program.inputs, order, program.symbols)
        if not compiles:
            return
        module = vjp(program.module, None)
        verify(module)
        results = reading.functions(program.module)["main"].results
        inputs = program.inputs + [np.asarray(signed(*program.inputs[3].shape[: len(x.type.shape)])) for x in results]
        expected = interpret(module, inputs, program.symbols)
        compiled = Compiled(module, resolve_target("cpu"))
    for found, wanted in zip(compiled.launch(*inputs, *program.symbols.values()), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-9, 1e-9)


@pytest.mark.parametrize("seed", [*range(10), 42, 69, 193])
def test_random_programs(seed):
    check_seed(seed, order=2 if seed < 3 else 1, compiles=seed % 6 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 300))
def test_many_random_programs(seed):
    check_seed(seed, order=2, compiles=True)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        print(seed, end="\r", flush=True)
        check_seed(seed, order=2, compiles=True)
