"""The MLIR context of one compile, with both dialects registered through IRDL."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from mlir import ir
from mlir._mlir_libs._mlir import globals as mlir_globals
from mlir.dialects import irdl

from fusile.dialects import array, control, tile
from fusile.dialects.opdef import OpDef

DIALECTS = {"fusile": array.OPS | control.GLUE, "tile": tile.OPS}
DEFINITIONS = {f"{dialect}.{name}": op for dialect, ops in DIALECTS.items() for name, op in ops.items()}

_UPSTREAM = ["arith", "cf", "func", "irdl", "llvm", "math", "scf", "ub", "vector"]

# Otherwise the bindings try to import `mlir.dialects.<name>` for each op that they wrap. For our dialects that fails
# again every time, and for upstream's it takes longer than a compile. A module that is imported by name still works.
mlir_globals.dialect_search_modules = []

_USES = 32
"""A context never frees its types and attributes, so it is dropped after this many workspaces."""

_local = threading.local()
_Result = TypeVar("_Result")
_Memo = defaultdict[Callable[..., Any], dict[Hashable, Any]]


class _Context:
    """Making one takes as long as all the passes over a small program."""

    def __init__(self) -> None:
        self.mlir = ir.Context(load_on_create_dialects=_UPSTREAM)
        self.mlir.enable_multithreading(False)  # MLIR's threads would not survive a fork.
        with self.mlir, ir.Location.unknown():
            irdl.load_dialects(ir.Module.parse(_irdl()))
        self.memo: _Memo = defaultdict(dict)
        self.uses = 0


_idle: deque[_Context] = deque(maxlen=2)
atexit.register(_idle.clear)


@contextlib.contextmanager
def workspace() -> Iterator[None]:
    """Enter a context that nobody else is using. No MLIR object that is made inside may be used outside."""
    try:
        context = _idle.pop()
    except IndexError:
        context = _Context()
    outer, memo = dict(vars(_local)), _Memo(dict)
    try:
        _local.workspace, _local.context = memo, context.memo
        with context.mlir, ir.Location.unknown():
            yield
    finally:
        vars(_local).clear()
        vars(_local).update(outer)
        memo.clear()
        context.uses += 1
        if context.uses < _USES:
            _idle.append(context)


def per_workspace(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Memoise a function whose arguments or result belong to the current workspace, as ops and values do."""
    return _memoised(function, "workspace")


def per_context(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """The same for types and attributes, which are good for as long as their context."""
    return _memoised(function, "context")


def _memoised(function: Callable[..., _Result], scope: str) -> Callable[..., _Result]:
    @functools.wraps(function)
    def memoised(*arguments: Hashable) -> _Result:
        memo = getattr(_local, scope)[function]
        try:
            return memo[arguments]
        except KeyError:
            pass
        result = memo[arguments] = function(*arguments)
        return result

    return memoised


@functools.cache
def _irdl() -> str:
    fusile, tiles = ("".join(map(_declare, ops.values())) for ops in DIALECTS.values())
    return f"irdl.dialect @fusile {{ {fusile} }} irdl.dialect @tile {{ irdl.type @variable {{}} {tiles} }}"


def _declare(op: OpDef) -> str:
    """IRDL checks how many operands and results an op has. `verify` checks the rest, which IRDL cannot express."""
    lines, operands = [], []
    for number, name in enumerate(op.operands):
        lines.append(f"%t{number} = irdl.any")
        operands.append(f"{name[1:]}: variadic %t{number}" if name[0] == "*" else f"{name}: %t{number}")
    if operands:
        lines.append(f"irdl.operands({', '.join(operands)})")
    if op.has_result:
        lines += ["%result = irdl.any", "irdl.results(result: %result)"]
    return f"irdl.operation @{op.name} {{ {' '.join(lines)} }}\n"
