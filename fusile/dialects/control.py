"""Control flow in the array dialect: `scf` ops, each of whose regions calls one function.

A function sees only its arguments: its parameters, and then whatever it captures from the function around it. These
classes are decoded views of the ops, as `reading.Op` is. `flow.FlowBuilder` makes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

from mlir import ir

from fusile.dialects.opdef import Kind, OpDef, require
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, INDEX, TRUTH, TensorType, Type

if TYPE_CHECKING:
    from fusile.dialects.reading import Function

CAPTURES = "fusile.captures"
"""On a call: how many of its last operands are captured."""
CHECKPOINT = "fusile.checkpoint"
"""On a call: a reverse derivative computes it again, and keeps nothing from inside it."""
RULE = "fusile.rule"
"""On a call: which of the builder's `rules` gives its derivative."""

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Body:
    """A function, with the values that it captures."""

    function: Function
    captures: list[ir.Value]

    @property
    def parameters(self) -> list[ir.Value]:
        return self.function.arguments[: len(self.function.arguments) - len(self.captures)]

    @property
    def results(self) -> list[ir.Value]:
        return self.function.results

    @property
    def stem(self) -> str:
        """Its function's name, without the number."""
        return self.function.name.rstrip("0123456789")

    def bind(self, arguments: Sequence[_T], outer: Callable[[ir.Value], _T]) -> dict[ir.Value, _T]:
        """What each of the function's arguments stands for, given what `outer` says the captured values do."""
        return dict(zip(self.function.arguments, [*arguments, *map(outer, self.captures)], strict=True))

    def moved(self, outer: Callable[[ir.Value], ir.Value]) -> Body:
        """The same function, over the counterparts of its captures."""
        return Body(self.function, list(map(outer, self.captures)))


class Rule(NamedTuple):
    """The custom derivative of a call. `write` makes its functions, in the present scope, each time that it is needed.

    A `jvp` rule has one, from the call's arguments and their tangents to its results and theirs. A `vjp` rule has two:
    from the arguments to the results and then residuals; and from the residuals and the results' cotangents to the
    arguments' cotangents. Every argument and result has a tangent of its own type, which is zeros if it has no other.
    """

    kind: Literal["jvp", "vjp"]
    write: Callable[[], list[Body]]
    is_linear: bool = False
    """For a `vjp` rule: the call is linear in its floats, and so is its own forward derivative."""
    reverse_only: bool = False
    """For a `vjp` rule: forward mode passes it over."""


@dataclass(eq=False)
class _Control:
    results: list[ir.Value]
    location: ir.Location


@dataclass(eq=False)
class Scan(_Control):
    """`length` turns. The body takes the carries and a row of each of `rows`. It gives the next carries, then rows.

    The results are the last carries, and then each of the body's rows stacked. `reverse` runs from the last row.
    """

    length: Size
    carries: list[ir.Value]
    rows: list[ir.Value]
    body: Body
    reverse: bool

    @property
    def operands(self) -> list[ir.Value]:
        return [*self.carries, *self.rows, *self.body.captures]

    @property
    def bodies(self) -> list[Body]:
        return [self.body]


@dataclass(eq=False)
class While(_Control):
    """Both functions take the carries. `test` gives a bool[], and `body` the next carries."""

    carries: list[ir.Value]
    test: Body
    body: Body

    @property
    def operands(self) -> list[ir.Value]:
        return [*self.carries, *self.test.captures, *self.body.captures]

    @property
    def bodies(self) -> list[Body]:
        return [self.test, self.body]


@dataclass(eq=False)
class If(_Control):
    """`predicate` is a bool[]. The branches have no parameters."""

    predicate: ir.Value
    then: Body
    otherwise: Body

    @property
    def operands(self) -> list[ir.Value]:
        return [self.predicate, *self.then.captures, *self.otherwise.captures]

    @property
    def bodies(self) -> list[Body]:
        return [self.then, self.otherwise]


@dataclass(eq=False)
class Call(_Control):
    """Before fusion, a function that derivatives treat specially. After it, a kernel."""

    arguments: list[ir.Value]
    body: Body
    is_checkpoint: bool
    rule: int | None

    @property
    def operands(self) -> list[ir.Value]:
        return [*self.arguments, *self.body.captures]

    @property
    def bodies(self) -> list[Body]:
        return [self.body]


Control: TypeAlias = Scan | While | If | Call


def _row_type(rows: TensorType, turn: Type, reverse: int) -> TensorType:
    require(
        isinstance(rows, TensorType) and rows.shape and turn == INDEX, "it takes an array with an axis, and an index"
    )
    return TensorType(rows.shape[1:], rows.dtype)


def _with_row_type(rows: TensorType, row: TensorType, turn: Type, reverse: int) -> TensorType:
    require(row == _row_type(rows, turn, reverse), f"{row} is not a row of {rows}")
    return rows


def _truth_type(x: Any) -> Type:
    require(x == ((), BOOL), f"it takes a bool[], not {x}")
    return TRUTH


GLUE = {
    op.name: op
    for op in [
        OpDef("count", (), lambda value: INDEX, {"value": Kind.SIZE}),
        OpDef("truth", ("x",), _truth_type),
        # The array that a scan's rows will fill.
        OpDef("stack", (), TensorType, {"shape": Kind.SHAPE, "dtype": Kind.DTYPE}),
        # With `reverse`, turns count from the last row.
        OpDef("row", ("rows", "turn"), _row_type, {"reverse": Kind.INT}),
        OpDef("with_row", ("rows", "row", "turn"), _with_row_type, {"reverse": Kind.INT}),
    ]
}
"""The ops that join `scf` to arrays. They are part of the view of a control op, and no pass sees them apart."""
