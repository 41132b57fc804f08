"""Control flow in eager mode: plain Python on NumPy, with the checks and the dtypes of the compiled forms."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.context import workspace
from fusile.dialects.types import TensorType
from fusile.frontend import pytrees
from fusile.frontend.history import History
from fusile.frontend.outside import Outside, Role
from fusile.frontend.trace import Trace, fail, mode
from fusile.frontend.transforms import agreement
from fusile.frontend.transforms.bodies import Split, invoke, invoke_for, is_weak, require_array, split
from fusile.frontend.transforms.transformed import run
from fusile.passes.target import NAMED_TARGETS

_Function = Callable[..., Any]


def cond(pred: Any, true_fun: _Function, false_fun: _Function, *operands: Any) -> Any:
    truth = _truth(pred, "pred")
    branches = [(true_fun, "true_fun()"), (false_fun, "false_fun()")][:: 1 if truth else -1]
    (function, name), (other, other_name) = branches
    result = invoke_for("cond", function, *_private(operands))
    taken = _described(result, name)
    if untaken := _foreseen(other, operands, other_name):
        taken = agreement.merged(*(taken, untaken)[:: 1 if truth else -1])
    return _conformed(result, taken)


def while_loop(cond_fun: _Function, body_fun: _Function, init_val: Any) -> Any:
    carry = _Carry(init_val, "init_val", "body_fun()")
    while _truth(invoke_for("while_loop", cond_fun, carry.copy()), "cond_fun()"):
        carry.advance(invoke_for("while_loop", body_fun, carry.copy()))
    return carry.last(body_fun)


def fori_loop(lower: Any, upper: Any, body_fun: _Function, init_val: Any) -> Any:
    for name, bound in (("lower", lower), ("upper", upper)):
        agreement.require_scalar(_described(bound, name), "iu", "an integer")
    carry = _Carry(init_val, "init_val", "body_fun()")
    for i in range(lower, upper):
        carry.advance(invoke_for("fori_loop", body_fun, i, carry.copy()))
    return carry.last(body_fun, int(lower))


def scan(traced: _Function, f: _Function, init: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    """`traced` is the scan that joins a trace."""
    count: Any = agreement.scan_length(_described(xs, "xs"), None if length is None else operator.index(length))
    if not count:  # Only a trace can tell the types of the rows that there would have been.
        return run("scan", traced, f, init, xs, length, reverse)
    carry, (rows, structure), ys = _Carry(init, "init", "f()[0]"), pytrees.flatten(xs), []
    for turn in range(count)[:: -1 if reverse else 1]:
        given = carry.copy(), structure.unflatten(x[turn].copy() for _, x in rows)
        following, y = agreement.require_pair(invoke_for("scan", f, *given))
        carry.advance(following)
        ys.append(y)
    row = _described(ys[0], "f()[1]")
    for y in ys[1:]:
        row = agreement.joined(row, _described(y, "f()[1]"), "return the same shapes and dtypes on each turn.")
    columns = zip(*(pytrees.flatten(y)[0] for y in ys[:: -1 if reverse else 1]))
    stacks = (np.array([leaf for _, leaf in column], type_.dtype) for column, type_ in zip(columns, row.types))
    return carry.copy(), row.structure.unflatten(stacks)


class _Carry:
    def __init__(self, tree: Any, name: str, following: str) -> None:
        self._tree, self._kept, self._following = tree, _described(tree, name), following
        self._has_turned = False

    def copy(self) -> Any:
        return _conformed(self._tree, self._kept)

    def advance(self, tree: Any) -> None:
        self._tree, self._kept = tree, agreement.carried(self._kept, _described(tree, self._following))
        self._has_turned = True

    def last(self, body: _Function, *index: int) -> Any:
        """The loop's result. A body that had no turn is traced for its types, until they settle."""
        while not self._has_turned and (following := _foreseen(body, (*index, self.copy()), self._following)):
            before, self._kept = self._kept, agreement.carried(self._kept, following)
            if (before.types, before.weak) == (self._kept.types, self._kept.weak):
                break
        return self.copy()


def _described(tree: Any, name: str) -> Split:
    found, structure = pytrees.flatten(tree)
    paths, leaves = [pytrees.spell(name, keys) for keys, _ in found], [leaf for _, leaf in found]
    for leaf, path in zip(leaves, paths):
        require_array(leaf, path)
        if type(leaf) is int and not -(2**63) <= leaf < 2**63:
            cause = f"`{path}` is {leaf}, but a Python int in a loop or a branch has 64 bits."
            raise fail(cause, "make it a float, or a NumPy integer if it should wrap.", OverflowError)
    types = [TensorType(array.shape, array.dtype.newbyteorder("=")) for array in map(np.asarray, leaves)]
    scalars, weak = [not isinstance(leaf, np.ndarray) for leaf in leaves], list(map(is_weak, leaves))
    return Split([], paths, structure, types, scalars, weak, name)


def _conformed(tree: Any, model: Split) -> Any:
    """A copy of `tree`, in the dtypes of `model`."""
    arrays = (np.array(leaf, type_.dtype) for (_, leaf), type_ in zip(pytrees.flatten(tree)[0], model.types))
    return model.structure.unflatten(
        array.item() if weak else array[()] if is_scalar else array
        for array, weak, is_scalar in zip(arrays, model.weak, model.scalars)
    )


def _private(tree: Any) -> Any:
    found, structure = pytrees.flatten(tree)
    return structure.unflatten(leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf for _, leaf in found)


def _truth(pred: Any, name: str) -> bool:
    agreement.require_scalar(_described(pred, name))
    return bool(pred)


def _foreseen(function: _Function, operands: tuple[Any, ...], name: str) -> Split | None:
    """The types that a branch or a body would give, by a trace that prints and stores nothing.

    None if it cannot be traced: eager mode is for code that does not compile yet, too.
    """
    with workspace(), contextlib.suppress(Exception):
        trace = Trace()
        trace.is_silent = True
        outside = trace.outside = Outside(trace, History(), next(iter(NAMED_TARGETS.values())), accepts_specs=False)
        with mode(trace):
            given = outside.root(_private(operands), "operands", Role.ARGUMENT)
            found = split(invoke(outside.root(function, name), *given), name)
            # A number in a dataclass or a size may be a stand-in, which must not outlive this trace.
            types = [TensorType(tuple(map(trace.hint, shape)), dtype) for shape, dtype in found.types]
        return Split([], found.paths, found.structure, types, found.scalars, found.weak, name)
    return None
