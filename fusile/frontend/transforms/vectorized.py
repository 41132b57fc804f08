"""`np.vectorize` with results that only the program knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusile.frontend import operands
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_dtype, as_tracer
from fusile.frontend.arrays.dispatch import misuse, unsupported
from fusile.frontend.numpy.common import np_
from fusile.frontend.numpy.protocols import are_known
from fusile.frontend.trace import current, turns
from fusile.frontend.transforms.batching import vmap


def vectorized(options: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`options` is the `np.vectorize`, and `function` traces what it wraps."""
    if options.signature:
        raise unsupported("`np.vectorize` with a signature", "use fs.vmap.")
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    mapped = [key for key in given if key not in options.excluded]

    def results(elements: list[Any]) -> list[Tracer]:
        replaced = given | dict(zip(mapped, elements))
        found = function(*(replaced[n] for n in range(len(args))), **{key: replaced[key] for key in kwargs})
        made = list(map(as_tracer, found if isinstance(found, tuple) else (found,)))
        if any(x.ndim for x in made):
            raise misuse(ValueError, "setting an array element with a sequence.")
        return made

    if not mapped:
        return function(*args, **kwargs)
    arrays = np_.broadcast_arrays(*(as_tracer(operands.listed(given[key])) for key in mapped))
    rows = [array.ravel() for array in arrays]
    if options.otypes is None and not current().holds(rows[0].sizes[0] - 1):
        raise misuse(ValueError, "cannot call `vectorize` on size 0 inputs unless `otypes` is set")
    # NumPy finds the dtypes from its own scalars, and then computes with Python's numbers.
    dtypes = list(map(as_dtype, options.otypes or [x.dtype for x in results([row[0] for row in rows])]))
    if are_known(rows):  # The function may then branch on them.
        each = [results(list(elements)) for elements in turns(list(zip(*(row.tolist() for row in rows))))]
        columns = [as_tracer(column) for column in zip(*each)]
    else:
        columns = vmap(lambda *elements: results([x.item() for x in elements]))(*rows)
    if len(columns) != len(dtypes):
        raise misuse(ValueError, f"`otypes` has {len(dtypes)} entries, but the function gives {len(columns)} results")
    made = tuple(column.astype(dtype).reshape(arrays[0].shape) for column, dtype in zip(columns, dtypes))
    return made if len(made) > 1 else made[0]
