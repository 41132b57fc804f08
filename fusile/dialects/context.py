"""The MLIR context of one compile, with both dialects registered through IRDL."""

from __future__ import annotations

import contextlib
import functools
import threading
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

_local = threading.local()
_Result = TypeVar("_Result")


@contextlib.contextmanager
def workspace() -> Iterator[None]:
    """Enter a fresh context. No MLIR object that is made inside may be used outside."""
    context = ir.Context(load_on_create_dialects=_UPSTREAM)
    context.enable_multithreading(False)  # MLIR's threads would not survive a fork.
    outer, memo = getattr(_local, "memo", None), dict[Any, Any]()
    with context, ir.Location.unknown():
        irdl.load_dialects(ir.Module.parse(_irdl()))
        _local.memo = memo
        try:
            yield
        finally:
            _local.memo = outer
            memo.clear()


def per_workspace(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Memoise a function whose arguments or result belong to the current context."""

    @functools.wraps(function)
    def memoised(*arguments: Hashable) -> _Result:
        memo, key = _local.memo, (function, arguments)
        try:
            return memo[key]
        except KeyError:
            result = memo[key] = function(*arguments)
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
