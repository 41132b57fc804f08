"""Random programs in the array dialect, run compiled and interpreted, with every buffer against a guard page.

Values are small integers, so that float sums are exact in any order and results can be compared bit for bit.
`python -m tests.fuzz --programs ir` runs as many seeds as you like.
"""

import math
import random

import numpy as np

from fusile.backends.compile import Compiled, resolve_target
from fusile.dialects import sizes
from fusile.dialects.builder import declare_symbols, new_module
from fusile.dialects.context import workspace
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.interpreter import evaluate
from fusile.dialects.types import BOOL, INT64, TensorType, kind_of
from fusile.dialects.verify import parse, to_text
from tests.fuzz.fences import fenced

DTYPES = [np.dtype(name) for name in "f4 f4 f4 f8 f8 i4 i8 u1 i2 f2".split()]
LENGTHS = [1, 2, 3, 3, 4, 5, 7, 8, 10, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 130, 257, 600, 1100, 5000, 70001]
MOST_ELEMENTS = 300_000


class RandomProgram:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.module = new_module()
        self.builder = FlowBuilder(self.module)
        self.symbols, self.arrays, self.inputs, self.values = {}, {}, [], []
        self.dtype = self.random.choice(DTYPES)
        self.symbolic = self.random.random() < 0.3
        self.longest = self.random.choice([10, 70, 300, 100_000])
        shape = self.new_shape()
        self.values = [self.argument(shape, self.dtype) for _ in range(self.random.randint(1, 2))]
        steps = [name for name in dir(self) if name.startswith("step_")] + ["step_map", "step_reduce"] * 3
        for _ in range(self.random.randint(1, 9)):
            x = self.random.choice(self.values[-3:] if self.random.random() < 0.8 else self.values)
            result = getattr(self, self.random.choice(steps))(x, self.builder.type_of(x).shape)
            if result is not None and self.is_exact(self.arrays[result]):
                self.values.append(result)
        self.results = [
            self.values[-1],
            *self.random.sample(self.values, min(len(self.values), self.random.randint(0, 2))),
        ]
        self.writes = {}
        for number, result in enumerate(self.results):
            fits = [
                position
                for position, (value, array) in enumerate(self.inputs)
                if all(array.strides)
                if self.builder.type_of(value) == self.builder.type_of(result) and position not in self.writes.values()
            ]
            if fits and self.random.random() < 0.5:
                self.writes[number] = self.random.choice(fits)
        self.builder.finish(self.results, self.writes)
        hints = {name: self.random.choice([max(value, 1), 1024]) for name, value in self.symbols.items()}
        declare_symbols(self.module, hints)

    def is_exact(self, array):
        return array.size <= MOST_ELEMENTS and (kind_of(array.dtype) != "f" or np.all(np.abs(array) <= 2000))

    def count(self, *shape):
        return math.prod(sizes.evaluate(size, self.symbols) for size in shape)

    def new_size(self, room):
        length = self.random.choice([n for n in LENGTHS if n <= max(1, min(room, self.longest))])
        if not self.symbolic or self.random.random() < 0.4:
            return length
        name = f"N{len(self.symbols)}"
        self.symbols[name] = 0 if self.random.random() < 0.05 else length
        return sizes.symbol(name)

    def new_shape(self, room=MOST_ELEMENTS):
        shape = []
        for _ in range(self.random.choice([0, 1, 2, 2, 2, 3, 3, 4])):
            repeat = shape and self.random.random() < 0.2 and self.count(*shape, shape[-1]) <= room
            shape.append(shape[-1] if repeat else self.new_size(room // max(1, self.count(*shape))))
        self.random.shuffle(shape)
        return tuple(shape)

    def argument(self, shape, dtype, low=-3, high=4):
        order, strides, stride = list(range(len(shape))), [0] * len(shape), 1
        is_plain = self.random.random() < 0.6
        if not is_plain:
            self.random.shuffle(order)
        for axis in reversed(order):
            step = 1 if is_plain else self.random.choice([1, 1, 1, 1, -1, 2, 5, 0])
            strides[axis], stride = stride * step, stride * abs(step) * shape[axis] if step else stride
        lengths, steps = ([sizes.evaluate(size, self.symbols) for size in part] for part in (shape, strides))
        reach = [(length - 1) * step for length, step in zip(lengths, steps)] if all(lengths) else []
        memory = fenced(sum(map(abs, reach)) + 1, dtype, self.random.random() < 0.7)
        first = -sum(min(0, distance) for distance in reach)
        array = np.lib.stride_tricks.as_strided(memory[first:], lengths, [step * dtype.itemsize for step in steps])
        array[...] = self.rng.integers(low, high, lengths).astype(dtype)
        value = self.builder.argument(TensorType(shape, dtype), tuple(strides))
        self.arrays[value] = array.copy()
        self.inputs.append((value, array))
        return value

    def op(self, name, *operands, **attributes):
        value = self.builder.op(name, *operands, **attributes)
        definition = self.builder.definitions[name]
        self.arrays[value] = evaluate(definition, [self.arrays[x] for x in operands], attributes, self.symbols)
        return value

    def other(self, shape):
        """Some value of this shape: an earlier one, a broadcast one, a constant or a new argument."""
        known = [x for x in self.values if self.builder.type_of(x) == (shape, self.dtype)]
        choice = self.random.random()
        if known and choice < 0.5:
            return self.random.choice(known)
        if choice < 0.6:
            return self.op("constant", value=self.dtype.type(self.random.randint(0, 3)), shape=shape)
        if choice < 0.8 and shape:
            axes = tuple(axis for axis in range(len(shape)) if self.random.random() < 0.5)
            return self.op("broadcast", self.other(tuple(shape[axis] for axis in axes)), shape=shape, axes=axes)
        return self.argument(shape, self.dtype)

    def some_axes(self, shape):
        return tuple(sorted(self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))))

    def region(self, shape):
        starts, steps, lengths = [], [], []
        for size in shape:
            start, step, cut = self.random.choice(
                [(0, 1, 0), (0, 1, 0), (1, 1, 1), (0, 1, 1), (1, 1, 2), (0, 2, 0), (0, -1, 0)]
            )
            start, cut = (start, cut) if self.count(size) >= cut else (0, 0)
            is_one = self.count(size) > 2 and self.random.random() < 0.1
            starts.append(self.random.randint(0, 2) if is_one else size - 1 if step < 0 else start)
            lengths.append(1 if is_one else sizes.ceil_divide(size - cut, abs(step)))
            steps.append(step)
        return {"starts": tuple(starts), "steps": tuple(steps)}, tuple(lengths)

    def indices(self, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
        rest = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        front = self.new_shape(MOST_ELEMENTS // max(1, self.count(*rest)))[:2]
        return (
            tuple(axes),
            [self.argument(front, INT64, -2, self.count(shape[axis]) + 2) for axis in axes],
            front + rest,
        )

    def step_map(self, x, shape):
        name = self.random.choice(["add", "subtract", "multiply", "maximum", "minimum", "where", "remainder"])
        if name == "where":
            return self.op("where", self.op("less", x, self.other(shape)), x, self.other(shape))
        if name == "remainder":
            return self.op(name, x, self.op("constant", value=self.dtype.type(5), shape=shape))
        return self.op(name, x, self.other(shape))

    def step_iota(self, x, shape):
        if shape:
            axis = self.random.randrange(len(shape))
            iota = self.op("broadcast", self.op("iota", shape=(shape[axis],)), shape=shape, axes=(axis,))
            return self.op("add", x, self.small(iota))

    def small(self, integers):
        seven = self.op("constant", value=np.int64(7), shape=self.builder.type_of(integers).shape)
        return self.op("cast", self.op("remainder", integers, seven), dtype=self.dtype)

    def step_reduce(self, x, shape):
        if not shape:
            return None
        axes, combine = self.some_axes(shape), self.random.choice(["add", "add", "maximum", "minimum", "any"])
        if combine == "any":
            some = self.op("reduce", self.op("cast", x, dtype=BOOL), combine="bitwise_xor", axes=axes)
            result = self.op("cast", some, dtype=self.dtype)
        elif combine == "add" and np.abs(self.arrays[x].astype(float)).sum() >= 2**24:
            return None
        else:
            result = self.op("reduce", x, combine=combine, axes=axes)
        if self.random.random() < 0.5 or not self.is_exact(self.arrays[result]):
            return result
        self.values.append(result)
        kept = tuple(axis for axis in range(len(shape)) if axis not in axes)
        return self.op("subtract", x, self.op("broadcast", result, shape=shape, axes=kept))

    def step_along_axis(self, x, shape):
        if shape:
            axis, name = self.random.randrange(len(shape)), self.random.choice(["argreduce", "cumulate", "argsort"])
            if name == "cumulate":
                return self.op(name, x, combine=self.random.choice(["add", "maximum", "subtract"]), axis=axis)
            combine = {"combine": self.random.choice(["maximum", "minimum"])} if name == "argreduce" else {}
            return self.small(self.op(name, x, axis=axis, **combine))

    def step_transpose(self, x, shape):
        return self.op("transpose", x, permutation=tuple(self.random.sample(range(len(shape)), len(shape))))

    def step_reshape(self, x, shape):
        factors = []
        for size in shape:
            part = next((n for n in (8, 5, 3, 2) if isinstance(size, int) and size > n and size % n == 0), None)
            factors += [part, size // part] if part else [size]
        if self.random.random() < 0.3:
            self.random.shuffle(factors)
        new = [1] * self.random.randint(0, 1)
        for factor in factors:
            new[-1:] = (
                [new[-1] * factor] if new and (len(new) > 3 or self.random.random() < 0.4) else [*new[-1:], factor]
            )
        return self.op("reshape", x, shape=tuple(new))

    def step_slice(self, x, shape):
        region, lengths = self.region(shape)
        return self.op("slice", x, shape=lengths, **region)

    def step_update(self, x, shape):
        region, lengths = self.region(shape)
        update = self.other(lengths)
        if self.random.random() < 0.5:
            source = region if self.random.random() < 0.5 else {"starts": (0,) * len(shape), "steps": (1,) * len(shape)}
            update = self.op("add", update, self.op("slice", x, shape=lengths, **source))
        return self.op("update_slice", x, update, **region)

    def step_pad(self, x, shape):
        starts = tuple(self.random.choice([0, 1, 3]) for _ in shape)
        padded = tuple(size + start + self.random.choice([0, 2]) for size, start in zip(shape, starts))
        if self.count(*padded) <= MOST_ELEMENTS:
            base = self.op("constant", value=self.dtype.type(1), shape=padded)
            return self.op("update_slice", base, x, starts=starts, steps=(1,) * len(shape))

    def step_concatenate(self, x, shape):
        if shape and self.count(*shape) < MOST_ELEMENTS // 4:
            axis = self.random.randrange(len(shape))
            for _ in range(self.random.choice([1, 1, 2, 5])):
                size = self.random.choice([1, shape[axis]])
                parts = [x, self.other((*shape[:axis], size, *shape[axis + 1 :]))]
                x = self.op("concatenate", *self.random.sample(parts, 2), axis=axis)
            return x

    def step_window(self, x, shape):
        if 0 < len(shape) < 4 and self.count(shape[axis := self.random.randrange(len(shape))]) >= 3:
            return self.op("window", x, axis=axis, length=3)

    def step_contract(self, x, shape):
        left, right, result, other = "abcde"[: len(shape)], [], [], {}
        for label, size in zip(left, shape):
            role = self.random.choice(["free", "summed", "summed", "batch"] if len(shape) > 2 else ["free", "summed"])
            other[label] = size
            right += [label] * (role != "free")
            result += [label] * (role != "summed")
        for label in "xy"[: self.random.choice([0, 1, 1, 1, 2])]:
            largest = max(self.count(*(other[n] for n in part)) for part in (right, result))
            other[label] = self.new_size(
                min(MOST_ELEMENTS // max(1, largest), 20_000_000 // max(1, self.count(*other.values())))
            )
            right.append(label)
            result.append(label)
        if len(result) > 4 or len(shape) > 5 or np.abs(self.arrays[x].astype(float)).max(initial=0) > 50:
            return None
        for part in (right, result):
            if self.random.random() < 0.5:
                self.random.shuffle(part)
        y = self.argument(tuple(other[label] for label in right), self.dtype, -1, 2)
        y = self.op("negative", y) if self.random.random() < 0.2 else y
        return self.op("contract", x, y, subscripts=f"{left},{''.join(right)}->{''.join(result)}")

    step_product = step_contract

    def step_gather(self, x, shape):
        if shape and self.count(*shape):
            axes, indices, _ = self.indices(shape)
            return self.op("gather", x, *indices, axes=axes)

    def step_scatter(self, x, shape):
        if shape and self.count(*shape):
            axes, indices, updates = self.indices(shape)
            combine = self.random.choice(["replace", "add", "maximum"])
            return self.op("scatter", x, self.other(updates), *indices, axes=axes, combine=combine)


def check_seed(seed, target="cpu", reparse=False):
    with workspace():
        program = RandomProgram(seed)
        text = to_text(program.module)
        expected = [program.arrays[result] for result in program.results]
        before = [program.arrays[value] for value, _ in program.inputs]
        try:
            compiled = Compiled(program.module, resolve_target(target))
        except Exception as error:
            error.add_note(text)
            raise
    inputs = [array for _, array in program.inputs]
    fresh = list(compiled.launch(*inputs, *(value for _, value in sorted(program.symbols.items()))))
    note = f"seed {seed}, {program.symbols}\n{text}"
    for number, want in enumerate(expected):
        got = inputs[program.writes[number]] if number in program.writes else fresh.pop(0)
        np.testing.assert_array_equal(got, want, strict=True, err_msg=f"result {number} of {note}")
    for number in set(range(len(inputs))) - set(program.writes.values()):
        np.testing.assert_array_equal(inputs[number], before[number], err_msg=f"argument {number} of {note}")
    for stage in ("optimized", "fused", "tiled") if reparse else ():
        with workspace():
            parse(compiled.stages[stage])
