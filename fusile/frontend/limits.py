"""The limits of docs/limits.md, other than those on a trace's length, and the errors for going past them."""

from __future__ import annotations

import functools
import itertools
import mmap
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fusile.backends import stack
from fusile.dialects.sizes import Call, Size, calls_in, remembered, symbol, terms_of
from fusile.errors import Error, TraceError, make_error
from fusile.frontend.places import user_place, user_place_of

MOST_AXES = 64
"""NumPy's own limit."""
MOST_ARGUMENTS = 20_000
MOST_SIZE_STEPS = 64
"""Of `//`, `min` and `max`. Slicing and joining can double their number each time, and proofs take longer still."""
_MOST_FRAMES = 10_000
"""However high the recursion limit is set. Before Python 3.12 they take machine stack too, whose end is a crash."""
_COMPILER_BYTES = 32 << 20

_Function = TypeVar("_Function", bound=Callable[..., Any])


def within_means(compile_: _Function) -> _Function:
    """Give a trace more stack if it runs out, and name the user's line if it still does, or runs out of memory."""

    @functools.wraps(compile_)
    def compile_within_means(*args: Any, **kwargs: Any) -> Any:
        try:
            _require_address_space()
            if sys.getrecursionlimit() < stack.DEEP_FRAMES:
                try:
                    return compile_(*args, **kwargs)
                except RecursionError:
                    pass
            with stack.deepened():
                return compile_(*args, **kwargs)
        except Error:
            raise
        except RecursionError as error:
            cause = "The calls, or the containers of an argument or a result, nest too deeply to be traced."
            fix = "flatten them. Write a recursion that ends on an array's value as fs.while_loop."
            raise make_error(cause, fix, RecursionError, user_place_of(error)) from None
        except MemoryError as error:
            cause = f"There is not enough memory to trace and compile this function. {error}".rstrip()
            fix = "use smaller arrays. One whose values Python needs is made whole when the function is traced."
            raise make_error(cause, fix, MemoryError, user_place_of(error)) from None

    return cast(_Function, compile_within_means)


def require_stack() -> None:
    try:
        sys._getframe(_MOST_FRAMES)
    except ValueError:
        return
    raise RecursionError


def require_rank(rank: int, kind: type[Exception] = ValueError) -> None:
    if rank > MOST_AXES:
        cause = f"An array would have {rank} axes, and NumPy's have at most {MOST_AXES}."
        raise _refusal(cause, "merge axes with reshape, or squeeze those of size 1.", kind)


def require_few_arguments(count: int) -> None:
    if count > MOST_ARGUMENTS:
        cause = f"The function reads more than {MOST_ARGUMENTS:,} separate arrays and numbers."
        raise _refusal(cause, "stack those of one shape into one array, outside the function.")


def require_simple(size: Size) -> None:
    if not isinstance(size, int) and not _is_simple(size):
        cause = f"A symbolic size here takes more than {MOST_SIZE_STEPS} divisions, minima and maxima to compute."
        raise _refusal(cause, "give that axis a fixed size, or pad it to a size that the slices divide evenly.")


@remembered
def _is_simple(size: Size) -> bool:
    calls = (atom for atoms, _ in terms_of(size) for atom in atoms if isinstance(atom, Call))
    return not any(any(itertools.islice(calls_in(symbol(call)), MOST_SIZE_STEPS, None)) for call in calls)


def _require_address_space() -> None:
    """MLIR and LLVM abort the process when an allocation fails, as one does under a tight `ulimit -v`."""
    try:
        mmap.mmap(-1, _COMPILER_BYTES, mmap.MAP_PRIVATE).close()
    except OSError:
        raise MemoryError(f"The compiler needs {_COMPILER_BYTES >> 20} MiB to work in.") from None


def _refusal(cause: str, fix: str, kind: type[Exception] | None = None) -> TraceError:
    return make_error(cause, fix, kind, user_place())
