"""The batch pass against a loop over the interpreter."""

import itertools
import random

import numpy as np
import pytest

from fusile.backends.compile import Compiled, resolve_target
from fusile.dialects import reading, sizes
from fusile.dialects.array import OPS
from fusile.dialects.builder import new_module
from fusile.dialects.context import workspace
from fusile.dialects.control import Body
from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.interpreter import interpret
from fusile.dialects.opdef import Role
from fusile.dialects.segments import SEGMENTED
from fusile.dialects.types import BOOL, FLOAT64, INT64, TensorType
from fusile.errors import CheckFailed
from fusile.passes.batch import batch, batch_op, place_batch
from tests.backends.random_flow import RandomFlow
from tests.backends.random_ir import RandomProgram


def outcome(run, *arguments):
    try:
        return run(*arguments)
    except CheckFailed as failure:
        return failure.detail


def compare(module, members, axes, symbols, is_symbolic=False, target=None):
    """`members` has the arguments of each member, after those of one that only lends its shapes and what is shared."""
    model, *members = members
    count, source = len(members), reading.functions(module)["main"]
    size, bound = (sizes.symbol("B"), {**symbols, "B": count}) if is_symbolic else (count, symbols)
    b = FlowBuilder(new_module(dict.fromkeys(bound, 8)))
    arguments, inputs = [], []
    for number, ((shape, dtype), axis) in enumerate(zip(map(reading.type_of, source.arguments), axes)):
        arguments.append(b.argument(TensorType(shape if axis is None else (*shape[:axis], size, *shape[axis:]), dtype)))
        stack = np.stack([member[number] for member in (model, *members)])[1:]
        inputs.append(np.array(model[number] if axis is None else np.moveaxis(stack, 0, axis), order="C"))
    results = batch(b, Body(source, []), arguments, axes, size)
    b.finish([place_batch(b, value, axis, 0, size) for value, axis in results])

    given = [[x if axis is not None else same for x, same, axis in zip(member, model, axes)] for member in members]
    expected = [outcome(interpret, module, member, symbols) for member in given]
    if target:
        launch = Compiled(b.module, resolve_target(target)).launch
        got = outcome(launch, *inputs, *(value for _, value in sorted(bound.items())))
    else:
        got = outcome(interpret, b.module, inputs, bound)
    if failures := [want for want in expected if isinstance(want, int)]:
        assert isinstance(got, int) and got in failures
    elif isinstance(got, int):
        # With no members, only a check of what they would share can fail.
        assert count == 0 and isinstance(outcome(interpret, module, model, symbols), int)
    else:
        assert [len(result) for result in got] == [count] * len(source.results)
        for number, want in enumerate(expected):
            for result, row in zip(got, want):
                np.testing.assert_array_equal(result[number, ...], row, strict=True)
    return got


def floats(*shape):
    return TensorType(shape, FLOAT64)


def ints(*shape):
    return TensorType(shape, INT64)


def map_case(name):
    like = floats(2, 3) if name not in ELEMENTWISE or "f" in ELEMENTWISE[name].kinds else ints(2, 3)
    return [TensorType((2, 3), BOOL), like, like] if name == "where" else [like] * len(OPS[name].operands), {}


GRID = floats(3, 4)
CASES = {
    **{name: [map_case(name)] for name in (*ELEMENTWISE, "scale", "multiply_add")},
    "cast": [([ints(3)], {"dtype": FLOAT64})],
    "bitcast": [([floats(3)], {"dtype": INT64})],
    "complex": [([GRID, GRID], {})],
    **{part: [([TensorType((3,), np.dtype(complex))], {})] for part in ("real", "imag")},
    "stop_gradient": [([GRID], {})],
    "again": [([GRID], {"number": 1})],
    "stored": [([GRID], {})],
    "broadcast": [([floats(1, 4)], {"shape": (2, 3, 4), "axes": (1, 2)}), ([floats()], {"shape": (2,), "axes": ()})],
    "transpose": [([floats(2, 3, 4)], {"permutation": (2, 0, 1)})],
    "reshape": [([GRID], {"shape": (2, 6)}), ([floats(1)], {"shape": ()})],
    "slice": [([GRID], {"starts": (2, 1), "steps": (-1, 2), "shape": (2, 2)})],
    "window": [([GRID], {"axis": 0, "length": 2})],
    "concatenate": [([GRID, floats(3, 2)], {"axis": 1})],
    "update_slice": [([GRID, floats(2, 2)], {"starts": (2, 1), "steps": (-1, 2)})],
    "reduce": [([GRID], {"combine": "add", "axes": axes}) for axes in [(0,), (0, 1)]],
    "argreduce": [([GRID], {"combine": "minimum", "axis": 0})],
    "cumulate": [([GRID], {"combine": "subtract", "axis": 1})],
    "argsort": [([GRID], {"axis": 0})],
    "sort": [([GRID], {"axis": 0, "run": 0})],
    "argselect": [([GRID], {"axis": 1, "start": 1, "count": 2})],
    "contract": [
        ([GRID, floats(4)], {"subscripts": "ab,b->a"}),
        ([floats(2, 3, 4), floats(4, 2, 5)], {"subscripts": "bik,kbj->jbi"}),
    ],
    "grouped_matmul": [([floats(4, 2), floats(3, 2, 5), ints(3)], {})],
    "grouped_outer": [([floats(4, 2), floats(4, 5), ints(3)], {})],
    "gather": [
        ([floats(3, 4, 2), ints(5, 2), ints(5, 2)], {"axes": (2, 0)}),
        ([GRID, ints()], {"axes": (1,)}),
        ([floats(0, 2), ints(3)], {"axes": (0,)}),
    ],
    "scatter": [
        *(
            ([floats(3, 4, 2), floats(5, 2, 4), ints(5, 2), ints(5, 2)], {"axes": (2, 0), "combine": combine})
            for combine in ("replace", "add")
        ),
        ([GRID, floats(3), ints()], {"axes": (1,), "combine": "replace"}),
    ],
    "segment_of": [([ints(count)], {"length": 4}) for count in (0, 3)],
    "check": [([TensorType((), BOOL), ints()], {"number": 0})],
}


def draw(rng, shape, dtype):
    return np.asarray(rng.integers(0, 2, shape) if dtype == BOOL else rng.integers(-1, 5, shape)).astype(dtype)


@pytest.mark.parametrize("name", [n for n, op in OPS.items() if op.role is not Role.SOURCE and n not in SEGMENTED])
def test_every_op_with_every_mix_of_operands(name):
    """The loops over segments are made after every transform."""
    rng = np.random.default_rng(0)
    for types, attributes in CASES[name]:
        with workspace():
            b = FlowBuilder(new_module())
            result = b.op(name, *map(b.argument, types), **attributes)
            b.finish([] if result is None else [result])
            for mix in itertools.product([True, False], repeat=len(types)):
                for count, is_symbolic in [(3, False)] if name in ELEMENTWISE else [(3, False), (1, False), (0, True)]:
                    axes = [int(rng.integers(len(x.shape) + 1)) if own else None for x, own in zip(types, mix)]
                    members = [[draw(rng, *type_) for type_ in types] for _ in range(count + 1)]
                    compare(b.module, members, axes, {}, is_symbolic)


def test_one_op_alone():
    with workspace():
        single, b = FlowBuilder(new_module()), FlowBuilder(new_module())
        op = single.producers[single.op("contract", *map(single.argument, [floats(3), GRID]), subscripts="k,kj->j")]
        x, w, v = map(b.argument, [floats(3, 7), GRID, floats(3)])
        (many, axis), (one, none) = batch_op(b, op, [x, w], [1, None], 7), batch_op(b, op, [v, w], [None, None], 7)
        assert (b.type_of(many), axis, b.type_of(one), none) == (floats(7, 4), 0, floats(4), None)
        assert b.producers[many].operands[1] == w


def check_random(seed, module, first, symbols, target):
    """The members shuffle the first one's elements, which keeps indices in their range, and float sums exact."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    axes = [choose.randint(0, x.ndim) if choose.random() < 0.6 else None for x in first]
    count = choose.choice([0, 1, 2, 3, 3, 5])

    def varied(x):
        return rng.permutation(x.ravel()).reshape(x.shape) if x.ndim else np.asarray(rng.integers(4)).astype(x.dtype)

    members = [first, *(list(map(varied, first)) for _ in range(count))]
    compare(module, members, axes, symbols, choose.random() < 0.4, target)


def check_flow(seed, target=None):
    with workspace():
        program = RandomFlow(seed)
        check_random(seed, program.module, program.inputs, program.symbols, target)


def check_ops(seed, target=None):
    with workspace():
        program = RandomProgram(seed)
        # Another member's sums may be too large to be exact in a float.
        if target is None or program.dtype.kind != "f":
            check_random(seed, program.module, [program.arrays[x] for x, _ in program.inputs], program.symbols, target)


@pytest.mark.parametrize("check", [check_flow, check_ops])
@pytest.mark.parametrize("seed", range(30))
def test_random_programs(check, seed):
    check(seed, "cpu" if seed % 10 == 0 else None)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_flow, check_ops])
@pytest.mark.parametrize("seed", range(30, 430))
def test_more_random_programs(check, seed):
    check(seed, "cpu" if seed % 2 else None)


def program(write, count):
    """A module over `count` integers. `write` also takes the builder, and a function that makes a constant."""
    b = FlowBuilder(new_module())
    arguments = [b.argument(ints()) for _ in range(count)]
    b.finish(write(b, lambda value: b.op("constant", value=np.int64(value), shape=()), *arguments))
    return b.module


def scalars(*members):
    return [[np.asarray(x) for x in member] for member in (members[0], *members)]


def test_a_check_reports_the_first_member_that_fails():
    def write(b, number, x):
        b.op("check", b.op("less", x, number(0)), x, number=0)
        return [x]

    with workspace():
        assert compare(program(write, 1), scalars([1], [-2], [-7], [3]), [0], {}, target="cpu") == -2


@pytest.mark.parametrize("is_shared", [False, True])
def test_members_that_are_not_running_neither_fail_nor_loop(is_shared):
    """Counting down from a negative number would fail a check, and without the check would never reach zero."""

    def write(b, number, taken, x):
        def step(left, total):
            return [b.op("subtract", left, number(1)), b.op("add", total, left)]

        def count_down():
            b.op("check", b.op("less", x, number(0)), x, number=0)
            test = b.body([ints()] * 2, lambda left, total: [b.op("not_equal", left, number(0))])
            return b.while_([x, number(0)], test, b.body([ints()] * 2, step))[1:]

        return b.if_(b.op("less", number(0), taken), b.body([], count_down), b.body([], lambda: [number(-1)]))

    members, want = ([(0, -3), (0, -3)], [-1, -1]) if is_shared else ([(1, 4), (0, -3), (1, 2), (1, 0)], [10, -1, 3, 0])
    with workspace():
        (got,) = compare(program(write, 2), scalars(*members), [0, None if is_shared else 0], {})
    assert got.tolist() == want
