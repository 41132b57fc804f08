"""Random programs with nested loops and branches, run compiled and interpreted.

They have few types, so that values are often carried, captured, exchanged and updated in place all at once. Integers
wrap, so every answer is exact. `python -m tests.fuzz --programs flow` runs more seeds.
"""

import random

import numpy as np

from fusile.backends.compile import Compiled, resolve_target
from fusile.dialects import sizes
from fusile.dialects.builder import new_module
from fusile.dialects.context import workspace
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.interpreter import interpret
from fusile.dialects.types import INT64, TensorType
from fusile.dialects.verify import parse, to_text
from fusile.errors import CheckFailed


class RandomFlow:
    def __init__(self, seed):
        self.random, rng = random.Random(seed), np.random.default_rng(seed)
        length = self.random.choice([1, 2, 3, 5, 9])
        self.symbols = {"N": length} if self.random.random() < 0.3 else {}
        self.size = sizes.symbol("N") if self.symbols else length
        self.module = new_module(dict.fromkeys(self.symbols, 8))
        self.b = b = FlowBuilder(self.module)
        self.inputs, values = [], []
        for rank in (0, 1, 1, 2, 2):
            is_transposed = rank == 2 and self.random.random() < 0.4
            self.inputs.append(np.asarray(rng.integers(-9, 9, (length,) * rank), order="F" if is_transposed else "C"))
            values.append(b.argument(self.type(rank), (1, self.size) if is_transposed else None))
        arguments = list(values)
        self.grow(values, 0)
        results = [values[-1], *(self.random.choice(values[-6:]) for _ in range(2))]
        self.writes = {}
        for number, result in enumerate(results):
            fits = [n for n, x in enumerate(arguments) if b.type_of(x) == b.type_of(result) and self.rank(x)]
            if (
                fits
                and (position := self.random.choice(fits)) not in self.writes.values()
                and self.random.random() < 0.5
            ):
                self.writes[number] = position
        b.finish(results, self.writes)

    def type(self, rank):
        return TensorType((self.size,) * rank, INT64)

    def rank(self, value):
        return len(self.b.type_of(value).shape)

    def pick(self, values, rank):
        fitting = [x for x in values if self.rank(x) == rank]
        return self.random.choice(fitting[-3:] if self.random.random() < 0.7 else fitting)

    def number(self, value, rank=0):
        return self.b.op("constant", value=np.int64(value), shape=self.type(rank).shape)

    def grow(self, values, depth):
        for _ in range(self.random.randint(0 if depth else 3, 6)):
            is_control = depth < 3 and self.random.random() < (0.5, 0.2, 0.1)[depth]
            values += self.control(values, depth + 1) if is_control else [self.plain(values)]

    def plain(self, values):
        op, rank = self.b.op, self.random.randrange(3)
        (x, y), (scalar, row, square) = (
            (self.pick(values, rank) for _ in "xy"),
            (self.pick(values, n) for n in range(3)),
        )
        at = op("remainder", scalar, self.number(4))
        match self.random.randrange(11):
            case 0:
                return op("transpose", square, permutation=(1, 0))
            case 1:
                return op("reduce", square, combine="add", axes=self.random.choice([(0,), (1,), (0, 1)]))
            case 2:
                return op("scatter", square, row, at, axes=(0,), combine=self.random.choice(["replace", "add"]))
            case 3:
                return op("gather", self.random.choice([row, square]), at, axes=(0,))
            case 4:
                return op("contract", square, self.pick(values, 2), subscripts="ik,kj->ij")
            case 5:
                flat = op("reshape", square, shape=(self.size * self.size,))
                flat = op("update_slice", flat, row, starts=(0,), steps=(1,))
                return op("reshape", flat, shape=self.type(2).shape)
            case 6:
                return op("slice", row, starts=(self.size - 1,), steps=(-1,), shape=(self.size,))
            case 7:
                return self.number(self.random.randrange(3), rank)
            case 8 if self.random.random() < 0.2:
                op("check", op("equal", op("remainder", scalar, self.number(9)), self.number(5)), scalar, number=0)
        return op(self.random.choice(["add", "subtract", "multiply"]), x, op("add", y, self.number(1, rank)))

    def control(self, values, depth):
        b, ranks = self.b, [self.random.randrange(3) for _ in range(self.random.randint(1, 3))]
        first = [self.pick(values, rank) for rank in ranks]

        def fill(results):
            def write(*parameters):
                inner = [*values, *parameters]
                self.grow(inner, depth)
                return [self.pick(inner, rank) for rank in results]

            return write

        types, kind = list(map(self.type, ranks)), self.random.choice(["scan", "scan", "count", "while", "if", "call"])
        if kind == "scan":
            rows = [self.pick(values, self.random.choice([1, 2])) for _ in range(self.random.randint(0, 2))]
            stacked = [self.random.randrange(2) for _ in range(self.random.randint(0, 2))]
            body = b.body([*types, *(self.type(self.rank(x) - 1) for x in rows)], fill(ranks + stacked))
            return b.scan(self.size, first, rows, body, self.random.random() < 0.3)
        if kind == "count":
            return b.scan(self.random.randrange(4), first, [], b.body(types, fill(ranks)))
        if kind == "call":
            return b.apply(first, b.body(types, fill(ranks)), is_checkpoint=True)
        limit = b.op("remainder", self.pick(values, 0), self.number(3))
        if kind == "if":
            return b.if_(b.op("less", self.number(0), limit), b.body([], fill(ranks)), b.body([], fill(ranks)))
        types.insert(0, self.type(0))
        test = b.body(types, lambda turn, *rest: [b.op("less", turn, limit)])
        body = b.body(types, lambda turn, *rest: [b.op("add", turn, self.number(1)), *fill(ranks)(turn, *rest)])
        return b.while_([self.number(0), *first], test, body)


def _outcome(run):
    try:
        return run()
    except CheckFailed as failure:
        return failure.detail


def check_seed(seed, target="cpu", reparse=False):
    with workspace():
        program = RandomFlow(seed)
        note = f"seed {seed}, {program.symbols}\n{to_text(program.module)}"
        expected = _outcome(lambda: interpret(program.module, program.inputs, program.symbols))
        compiled = Compiled(program.module, resolve_target(target))
    inputs = [array.copy("K") for array in program.inputs]
    fresh = _outcome(lambda: list(compiled.launch(*inputs, *program.symbols.values())))
    if isinstance(expected, int):
        assert fresh == expected, note
        return
    for number, want in enumerate(expected):
        got = inputs[program.writes[number]] if number in program.writes else fresh.pop(0)
        np.testing.assert_array_equal(got, want, strict=True, err_msg=f"result {number} of {note}")
    for number in set(range(len(inputs))) - set(program.writes.values()):
        np.testing.assert_array_equal(inputs[number], program.inputs[number], err_msg=f"argument {number} of {note}")
    for stage in ("traced", "optimized", "fused", "tiled") if reparse else ():
        with workspace():
            module = parse(compiled.stages[stage])
            if stage != "tiled":
                np.testing.assert_equal(interpret(module, program.inputs, program.symbols), expected, note)
    assert not reparse or compiled.explain().startswith(f"{len(compiled.kernels)} kernel")
