"""Reads the ops around a matrix of scores as terms."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Mapping
from typing import TypeVar

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, differ, exact_quotient
from fusile.dialects.types import Shape
from fusile.passes.idioms.attention.terms import Axes, Label, Miss, Term, Terms, extent, flat

SEEN_THROUGH = ("broadcast", "transpose", "reshape", "again", "stop_gradient")
"""The reindexings that only rename axes."""

# Costs are in instructions for one element, as in the op table.
_PROLOGUE = 6
_PATTERN = 64
"""For what is much larger than all that it is made from, such as a mask or a bias by distance."""
_RANDOM = 400
"""For such an array that is also huge, as a dropout mask may be."""
_HUGE = 64 << 20

_T = TypeVar("_T")


class _Split(Exception):
    """A reshape shows a label to be two."""

    def __init__(self, label: Label, sizes: list[Size]) -> None:
        self.label, self.sizes = label, sizes


class Reader:
    def __init__(
        self,
        producers: Mapping[ir.Value, Op],
        scored: Container[ir.Value],
        stored: Container[ir.Value],
        typical: Callable[[Size], int],
    ) -> None:
        """The `scored` values are read through, those that are `stored` never, and others if that is cheap."""
        self._producers, self._scored, self._stored, self._typical = producers, scored, stored, typical
        self._cheap: set[ir.Value] = set()
        self._parts: dict[Hashable, list[Size]] = {}

    def settle(self, read: Callable[[], _T]) -> _T:
        """Run `read` again, with finer labels, until they suit every reshape."""
        while True:
            self.terms = Terms()
            self.axes: dict[ir.Value, Axes] = {}
            """Of each scored value that has been read."""
            self._labels: dict[Hashable, tuple[Label, ...]] = {}
            self._letters: dict[Op, dict[str, tuple[Label, ...]]] = {}
            self._read: dict[tuple[ir.Value, Axes], Term] = {}
            self._numbers = itertools.count()
            try:
                return read()
            except _Split as split:
                key, labels = next(pair for pair in self._labels.items() if split.label in pair[1])
                self._parts[key] = [n for x in labels for n in (split.sizes if x == split.label else [x.size])]

    def start(self, value: ir.Value) -> Term:
        """Read a value that has an axis for each axis of the scores."""
        return self.read(value, tuple(self._fresh((value, n), size) for n, size in enumerate(type_of(value).shape)))

    def follow(self, value: ir.Value) -> Term:
        """Read a value that is computed from one that has been read."""
        return self.read(value, self._axes_after(value))

    def read(self, value: ir.Value, axes: Axes) -> Term:
        if value in self._scored and self.axes.setdefault(value, axes) != axes:
            raise Miss("the scores are read in two different orders")
        if (value, axes) not in self._read:
            op = None if value in self._stored else self._producers.get(value)
            term = None if op is None else self._through(op, axes)
            self._read[value, axes] = term or self.terms.load(value, axes, type_of(value).dtype)
        return self._read[value, axes]

    def _fresh(self, key: Hashable, size: Size) -> tuple[Label, ...]:
        if key not in self._labels:
            self._labels[key] = tuple(Label(next(self._numbers), n) for n in self._parts.get(key, [size]) if n != 1)
        return self._labels[key]

    def _axes_after(self, value: ir.Value) -> Axes:
        if value in self.axes:
            return self.axes[value]
        op = self._producers[value]
        if op.name == "contract":
            side = next((n for n, x in enumerate(op.operands) if x in self._scored), None)
            if side is None:
                raise Miss("its products do not share their scores")
            *parts, result = split_subscripts(op.attributes["subscripts"])
            letters = self._letters_of(op, dict(zip(parts[side], self._axes_after(op.operands[side]))))
            return tuple(letters[letter] for letter in result)
        scored = [x for x in op.operands if x in self._scored]
        axes = self._axes_after(next((x for x in scored if x in self.axes), scored[0]))
        if op.name == "reduce":
            return tuple(axis for n, axis in enumerate(axes) if n not in op.attributes["axes"])
        if op.name == "transpose":
            return tuple(axes[n] for n in op.attributes["permutation"])
        if op.definition.role is Role.MAP:
            return axes
        if op.type.size != type_of(op.operands[0]).size:
            raise Miss("its scores are sliced, or repeated along another axis")
        return _regrouped(axes, op.type.shape)

    def _letters_of(self, op: Op, known: Mapping[str, tuple[Label, ...]]) -> dict[str, tuple[Label, ...]]:
        if op not in self._letters:
            self._letters[op] = {
                letter: known[letter] if letter in known else self._fresh((op, letter), size)
                for x, part in zip(op.operands, split_subscripts(op.attributes["subscripts"]))
                for letter, size in zip(part, type_of(x).shape)
            }
        return self._letters[op]

    def _through(self, op: Op, axes: Axes) -> Term | None:
        t, is_scored = self.terms, op.result in self._scored
        if op.name == "constant":
            return t.constant(op.attributes["value"], op.type.dtype)
        if op.name in ("iota", "size"):
            return t.iota(*axes) if op.name == "iota" else t.size(op.attributes["value"])
        if op.name == "slice" and is_scored:
            return self.read(op.operands[0], axes)
        if op.name in SEEN_THROUGH:
            return self._reindexed(op, axes)
        if op.definition.role is Role.MAP and (is_scored or self._is_cheap(op)):
            # A row's sum or maximum gets its axes from the scores, so those are read first.
            read = {x: self.read(x, axes) for x in sorted(op.operands, key=self._is_of_rows)}
            return t.op(op.name, *[read[x] for x in op.operands], **op.attributes)
        if not is_scored:
            return None
        if op.name == "reduce":
            source = self._axes_after(op.operands[0])
            if tuple(axis for n, axis in enumerate(source) if n not in op.attributes["axes"]) != axes:
                raise Miss("its softmax is not along the axis of the keys")
            if not is_whole(op.operands[0], source):
                raise Miss("its weights are sliced after its softmax")
            over = frozenset(flat(source)) - frozenset(flat(axes))
            return t.reduce(op.attributes["combine"], self.read(op.operands[0], source), over)
        *parts, result = split_subscripts(op.attributes["subscripts"])
        letters = self._letters_of(op, dict(zip(result, axes)))
        x, y = (self.read(x, tuple(letters[letter] for letter in part)) for x, part in zip(op.operands, parts))
        over = frozenset(label for letter in letters if letter not in result for label in letters[letter])
        return t.contract(*((y, x) if y.is_scored else (x, y)), over)

    def _is_of_rows(self, value: ir.Value) -> bool:
        return value in self._scored and self._producers[value].name == "broadcast"

    def _reindexed(self, op: Op, axes: Axes) -> Term | None:
        (x,), shape = op.operands, type_of(op.operands[0]).shape
        if op.name == "transpose":
            return self.read(x, tuple(axes[op.attributes["permutation"].index(n)] for n in range(len(axes))))
        if op.name == "broadcast":
            return self.read(x, tuple(() if size == 1 else axes[n] for size, n in zip(shape, op.attributes["axes"])))
        try:
            if not is_whole(op.result, axes):
                raise Miss("its scores are reshaped and sliced")
            source = _regrouped(axes, shape)
        except (_Split, Miss) as obstacle:
            # `np.repeat` of heads is a reshape of a broadcast. Splitting its axis lets a group share their keys.
            is_repeat = (inner := self._producers.get(x)) is not None and inner.name == "broadcast"
            if x in self._scored or is_repeat and isinstance(obstacle, _Split):
                raise
            return None
        term = self.read(x, source)
        return self.terms.stop_gradient(term) if op.name == "stop_gradient" else term

    def _is_cheap(self, op: Op) -> bool:
        """Whether to compute an elementwise op in the kernel, by what it costs and by the bytes that it saves."""
        if op.result in self._cheap or op.name in ("cast", "where") and self._is_widening(op):
            return True
        cost, given, pending, seen = 0, 0, [op.result], set()
        while pending and cost <= _RANDOM:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            step = None if value in self._stored else self._producers.get(value)
            if step is not None and step.definition.role is Role.SOURCE:
                continue
            if step is not None and (step.definition.role is Role.MAP or step.name in SEEN_THROUGH):
                cost += step.definition.cost
                pending += step.operands
            elif type_of(value).size != 1:
                given += self._bytes(value)
        own = self._bytes(op.result)
        if given > own or cost > (_PROLOGUE if 2 * given > own else _RANDOM if own >= _HUGE else _PATTERN):
            return False
        self._cheap |= seen
        return True

    def _is_widening(self, op: Op) -> bool:
        """Whether what it is made from is less to store, however that is made."""
        first, *rest = op.operands
        return self._bytes(first) < self._bytes(op.result) and all(is_constant(x, self._producers) for x in rest)

    def _bytes(self, value: ir.Value) -> int:
        return self._typical(type_of(value).size) * type_of(value).dtype.itemsize


def restates(op: Op) -> bool:
    """Whether it may only spell its operand's sizes in another way. If it is a true prefix, that is read as well."""
    if op.name != "slice" or any(op.attributes["starts"]) or set(op.attributes["steps"]) != {1}:
        return False
    return not any(map(differ, op.type.shape, type_of(op.operands[0]).shape))


def is_whole(value: ir.Value, axes: Axes) -> bool:
    return tuple(map(extent, axes)) == type_of(value).shape


def is_constant(value: ir.Value, producers: Mapping[ir.Value, Op]) -> bool:
    op = producers.get(value)
    return op is not None and (
        op.name == "constant" or op.name == "broadcast" and is_constant(op.operands[0], producers)
    )


def _regrouped(axes: Axes, shape: Shape) -> Axes:
    """The same labels, over the axes of another shape."""
    labels, regrouped = list(flat(axes)), []
    for size in shape:
        axis = []
        while size != 1:
            if labels and (rest := exact_quotient(size, labels[0].size)) is not None:
                size = rest
                axis.append(labels.pop(0))
            elif labels and (rest := exact_quotient(labels[0].size, size)) is not None:
                raise _Split(labels[0], [size, rest])
            else:
                raise Miss("a reshape mixes the axes of its scores")
        regrouped.append(tuple(axis))
    if labels:
        raise Miss("a reshape mixes the axes of its scores")
    return tuple(regrouped)
