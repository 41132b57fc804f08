"""The `fusile` dialect: immutable arrays, and the few primitives in which all of NumPy is spelled.

Nothing here broadcasts, promotes or wraps a negative index: the frontend makes each of those explicit. Sizes that must
agree must be the same expression. The exceptions are the bounds of `slice`, `update_slice` and `window`, and the size
of a `reshape`: these are rejected only when provably wrong, because the frontend's guards may be what makes them hold.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusile.dialects import groups, reindexing, segments
from fusile.dialects.elementwise import ELEMENTWISE, REDUCIBLE, Elementwise, check_combine, identity
from fusile.dialects.opdef import Kind, OpDef, Role, require
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, FLOAT64, INT64, DType, Shape, TensorType, complex_dtype, kind_of, part_dtype

OVERWRITING = ("replace", "any")
"""A scatter's ways to ignore the old value. Of updates to one place the last stays, or any one of them does."""

SORTS = ("argsort", "sort", "argselect")


def _elementwise(row: Elementwise) -> OpDef:
    def infer(*operands: TensorType) -> TensorType:
        for operand in operands[1:]:
            if operand.shape != operands[0].shape:
                require(False, f"operands must have one shape, not {operands[0]} and {operand}")
        return TensorType(operands[0].shape, row.result_dtype(*(operand.dtype for operand in operands)))

    names = ("condition", "x", "y") if row.name == "where" else ("x", "y", "z")[: row.arity]
    return OpDef(row.name, names, infer, evaluate=row.evaluate, role=Role.MAP, cost=row.cost)


def check_bitcast(source: DType, target: DType) -> None:
    have_bits = source.kind not in "bc" and target.kind not in "bc"
    require(source.itemsize == target.itemsize and have_bits, f"{source} has no bitcast to {target}")


def _cast_type(x: TensorType, dtype: DType) -> TensorType:
    if (x.dtype.kind == "c") != (dtype.kind == "c"):
        require(False, f"{x.dtype} has no cast to {dtype}: use complex or real")
    return TensorType(x.shape, dtype)


def _complex_type(real: TensorType, imag: TensorType) -> TensorType:
    dtype = complex_dtype(real.dtype)
    require(real == imag and real.dtype == part_dtype(dtype), f"{real} and {imag} are not the parts of a complex array")
    return TensorType(real.shape, dtype)


def _complex(real: Any, imag: Any) -> Any:
    result = real.astype(complex_dtype(real.dtype))
    result.imag = imag
    return result


def _part_type(z: TensorType) -> TensorType:
    require(z.dtype.kind == "c", f"it is not defined for {z.dtype}")
    return TensorType(z.shape, part_dtype(z.dtype))


def _bitcast_type(x: TensorType, dtype: DType) -> TensorType:
    check_bitcast(x.dtype, dtype)
    return TensorType(x.shape, dtype)


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    reindexing.check_axes(axes, len(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _concatenate_type(x: TensorType, y: TensorType, axis: int) -> TensorType:
    agree = x.dtype == y.dtype and _without(x.shape, (axis,)) == _without(y.shape, (axis,))
    require(agree, f"operands may differ only along axis {axis}, not as {x} and {y}")
    return TensorType((*x.shape[:axis], x.shape[axis] + y.shape[axis], *x.shape[axis + 1 :]), x.dtype)


def _update_slice_type(base: TensorType, update: TensorType, starts: Shape, steps: tuple[int, ...]) -> TensorType:
    require(base.dtype == update.dtype, f"cannot write {update} into {base}")
    reindexing.check_region(base.shape, starts, steps, update.shape)
    return base


def _update_slice(base: Any, update: Any, starts: tuple[int, ...], steps: tuple[int, ...]) -> Any:
    result = base.copy()
    result[reindexing.region(starts, steps, update.shape)] = update
    return result


def _reduce_type(x: TensorType, combine: str, axes: tuple[int, ...]) -> TensorType:
    require(combine in REDUCIBLE, f"combine must be one of {', '.join(REDUCIBLE)}, not {combine!r}")
    check_combine(combine, x.dtype)
    return TensorType(_without(x.shape, axes), x.dtype)


def _reduce(x: Any, combine: str, axes: tuple[int, ...]) -> Any:
    wide = FLOAT64 if kind_of(x.dtype) == "f" and combine != "multiply" else x.dtype
    return getattr(np, combine).reduce(x.astype(wide), axes, wide, initial=identity(combine, wide)).astype(x.dtype)


def _argreduce_type(x: TensorType, combine: str, axis: int) -> TensorType:
    require(combine in ("maximum", "minimum"), f"combine must be maximum or minimum, not {combine!r}")
    check_combine(combine, x.dtype)
    return TensorType(_without(x.shape, (axis,)), INT64)


def _argreduce(x: Any, combine: str, axis: int) -> Any:
    if x.shape[axis] == 0:
        return np.zeros(x.shape[:axis] + x.shape[axis + 1 :], INT64)
    return (np.argmax if combine == "maximum" else np.argmin)(_comparable(x), axis)


def _comparable(x: Any) -> Any:
    """ml_dtypes does not order NaN as NumPy does."""
    return x.astype(FLOAT64) if kind_of(x.dtype) == "f" else x


def _cumulate_type(x: TensorType, combine: str, axis: int) -> TensorType:
    check_combine(combine, x.dtype)
    reindexing.check_axes((axis,), len(x.shape))
    return x


def _cumulate(x: Any, combine: str, axis: int) -> Any:
    return getattr(np, combine).accumulate(x, axis, x.dtype)


def _argsort_type(x: TensorType, axis: int) -> TensorType:
    reindexing.check_axes((axis,), len(x.shape))
    return TensorType(x.shape, INT64)


def _argsort(x: Any, axis: int) -> Any:
    return np.argsort(_comparable(x), axis, kind="stable")


def _sort_type(x: TensorType, axis: int, run: Size) -> TensorType:
    return TensorType(_argsort_type(x, axis).shape, x.dtype)


def _argselect_type(x: TensorType, axis: int, start: Size, count: Size) -> TensorType:
    shape = _argsort_type(x, axis).shape
    reindexing.check_region(shape[axis : axis + 1], (start,), (1,), (count,))
    return TensorType((*shape[:axis], count, *shape[axis + 1 :]), INT64)


@functools.lru_cache(maxsize=1024)
def split_subscripts(subscripts: str) -> tuple[str, str, str]:
    """The labels of a contraction's left operand, right operand and result."""
    labels = subscripts.replace("->", ",").split(",")
    require(len(labels) == 3 and "->" in subscripts, f"subscripts must look like 'ik,kj->ij', not {subscripts!r}")
    for label in "".join(labels):
        counts = sorted(part.count(label) for part in labels)
        require(counts[1:] == [1, 1], f"label {label!r} must appear once in two or three parts of {subscripts!r}")
    return labels[0], labels[1], labels[2]


def _contract_type(lhs: TensorType, rhs: TensorType, subscripts: str) -> TensorType:
    left, right, result = split_subscripts(subscripts)
    require(lhs.dtype == rhs.dtype != BOOL, f"operands must have one numeric dtype, not {lhs.dtype} and {rhs.dtype}")
    fits = (len(left), len(right)) == (len(lhs.shape), len(rhs.shape))
    sizes = dict(zip(left, lhs.shape))
    fits = fits and all(sizes.setdefault(label, size) == size for label, size in zip(right, rhs.shape))
    require(fits, f"{lhs} and {rhs} do not fit {subscripts!r}")
    return TensorType(tuple(sizes[label] for label in result), lhs.dtype)


def _contract(lhs: Any, rhs: Any, subscripts: str) -> Any:
    return np.einsum(subscripts, _comparable(lhs), _comparable(rhs)).astype(lhs.dtype)


def _gather_type(table: TensorType, *indices: TensorType, axes: tuple[int, ...]) -> TensorType:
    require(len(indices) == len(axes) > 0, f"it needs one index for each of the axes {list(axes)}")
    for index in indices:
        require(index == (indices[0].shape, INT64), f"indices must be int64 and of one shape, not {index}")
    return TensorType(indices[0].shape + _without(table.shape, axes), table.dtype)


def _clamped(table: Any, indices: tuple[Any, ...], axes: tuple[int, ...]) -> tuple[Any, tuple[Any, ...]]:
    """A view of `table` with `axes` in front, and the indices clamped to them."""
    front = np.moveaxis(table, axes, range(len(axes)))
    return front, tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, front.shape))


def _gather(table: Any, *indices: Any, axes: tuple[int, ...]) -> Any:
    front, clamped = _clamped(table, indices, axes)
    return front[clamped] if table.size else np.zeros(indices[0].shape + front.shape[len(axes) :], table.dtype)


def _scatter_type(
    base: TensorType, updates: TensorType, *indices: TensorType, axes: tuple[int, ...], combine: str
) -> TensorType:
    expected = _gather_type(base, *indices, axes=axes)
    require(updates == expected, f"updates must be {expected}, not {updates}")
    if combine not in OVERWRITING:
        check_combine(combine, base.dtype)
    return base


def _scatter(base: Any, updates: Any, *indices: Any, axes: tuple[int, ...], combine: str) -> Any:
    result = base.copy()
    front, clamped = _clamped(result, indices, axes)
    if base.size and combine in OVERWRITING:
        front[tuple(index.ravel() for index in clamped)] = updates.reshape(-1, *front.shape[len(axes) :])
    elif base.size:
        getattr(np, combine).at(front, clamped, updates)
    return result


def _check_type(failed: TensorType, detail: TensorType, number: int) -> None:
    require((failed, detail) == (((), BOOL), ((), INT64)), f"it takes a bool[] and an int64[], not {failed}, {detail}")


def _iota_type(shape: Shape) -> TensorType:
    require(len(shape) == 1, "its result must have one axis")
    return TensorType(shape, INT64)


def _size_type(value: Size) -> TensorType:
    return TensorType((), INT64)


_SOURCES = [
    # Every element is `value`, a NumPy scalar.
    OpDef(
        "constant",
        (),
        lambda value, shape: TensorType(shape, value.dtype),
        {"value": Kind.SCALAR, "shape": Kind.SHAPE},
        lambda value, shape: np.broadcast_to(value, shape),
        role=Role.SOURCE,
    ),
    # 0, 1, 2, ... along its one axis.
    OpDef(
        "iota",
        (),
        _iota_type,
        {"shape": Kind.SHAPE},
        lambda shape: np.arange(shape[0], dtype=INT64),
        role=Role.SOURCE,
    ),
    # The value of a size expression.
    OpDef("size", (), _size_type, {"value": Kind.SIZE}, lambda value: np.int64(value), role=Role.SOURCE),
    # Memory that updates will cover before it is read. Only passes make it: `np.empty` is zeros.
    OpDef(
        "empty",
        (),
        lambda shape, dtype: TensorType(shape, dtype),
        {"shape": Kind.SHAPE, "dtype": Kind.DTYPE},
        lambda shape, dtype: np.zeros(shape, dtype),
        role=Role.SOURCE,
    ),
]

_CASTS = [
    OpDef("cast", ("x",), _cast_type, {"dtype": Kind.DTYPE}, lambda x, dtype: x.astype(dtype), role=Role.MAP),
    OpDef("bitcast", ("x",), _bitcast_type, {"dtype": Kind.DTYPE}, lambda x, dtype: x.view(dtype), role=Role.MAP),
    OpDef("complex", ("real", "imag"), _complex_type, evaluate=_complex, role=Role.MAP),
    OpDef("real", ("z",), _part_type, evaluate=np.real, role=Role.MAP),
    OpDef("imag", ("z",), _part_type, evaluate=np.imag, role=Role.MAP),
]

# The product that derivatives use, in which a zero wins over infinity and NaN. Tiling spells it out.
_SCALE = Elementwise("scale", 2, "fc", 4, lambda x, y: np.where((x == 0) | (y == 0), x.dtype.type(0), x * y))

# x*y + z, rounded once if the machine can. Only passes make it.
_MULTIPLY_ADD = Elementwise(
    "multiply_add", 3, "f", 1, lambda x, y, z: (x.astype(np.longdouble) * y + z).astype(x.dtype)
)

_ALONG_AXIS = {"combine": Kind.TEXT, "axis": Kind.INT}

_STRUCTURED = [
    # It is binary because IRDL gives all of a variadic group one type.
    OpDef(
        "concatenate",
        ("x", "y"),
        _concatenate_type,
        {"axis": Kind.INT},
        lambda x, y, axis: np.concatenate((x, y), axis),
    ),
    # `base` with the region that `slice` would read replaced. Over a constant base, this is padding.
    OpDef(
        "update_slice",
        ("base", "update"),
        _update_slice_type,
        {"starts": Kind.SIZES, "steps": Kind.INTS},
        _update_slice,
    ),
    # Drops `axes`. No elements give the identity of `combine`.
    OpDef("reduce", ("x",), _reduce_type, {"combine": Kind.TEXT, "axes": Kind.INTS}, _reduce),
    # The index of the first NaN, or else of the first extremum.
    OpDef("argreduce", ("x",), _argreduce_type, _ALONG_AXIS, _argreduce),
    # Folds from the left, and keeps each partial result.
    OpDef("cumulate", ("x",), _cumulate_type, _ALONG_AXIS, _cumulate),
    # The stable order, with NaN last. A sort is a gather by it.
    OpDef("argsort", ("x",), _argsort_type, {"axis": Kind.INT}, _argsort),
    # That gather. Unless `run` is 0 it is a multiple of `tile.SORT_PADDING`, and stretches so long are sorted already.
    OpDef(
        "sort",
        ("x",),
        _sort_type,
        {"axis": Kind.INT, "run": Kind.SIZE},
        lambda x, axis, run: np.take_along_axis(x, _argsort(x, axis), axis),
    ),
    # A stretch of that order. Only `decompose` makes this and `sort`, for a CPU.
    OpDef(
        "argselect",
        ("x",),
        _argselect_type,
        {"axis": Kind.INT, "start": Kind.SIZE, "count": Kind.SIZE},
        lambda x, axis, start, count: _argsort(x, axis).take(range(start, start + count), axis),
    ),
    # A two-operand einsum in which no label repeats within a part, or appears in only one.
    OpDef("contract", ("lhs", "rhs"), _contract_type, {"subscripts": Kind.TEXT}, _contract),
    # The result has the indices' shape, then the axes of `table` that are not in `axes`. An index out of range is
    # clamped, so that memory is safe whatever the input. It is `check` that reports it.
    OpDef("gather", ("table", "*indices"), _gather_type, {"axes": Kind.INTS}, _gather),
    # Writes where `gather` reads, in C order of the indices. `combine` is in `OVERWRITING`, or elementwise.
    OpDef(
        "scatter", ("base", "updates", "*indices"), _scatter_type, {"axes": Kind.INTS, "combine": Kind.TEXT}, _scatter
    ),
    # Stops the program if `failed`, and reports `number` and `detail`, from which the frontend words the error.
    OpDef("check", ("failed", "detail"), _check_type, {"number": Kind.INT}, has_result=False),
]

OPS = {
    op.name: op
    for op in [
        *_SOURCES,
        *map(_elementwise, [*ELEMENTWISE.values(), _SCALE, _MULTIPLY_ADD]),
        *_CASTS,
        *reindexing.OPS,
        *_STRUCTURED,
        *groups.OPS,
        *segments.OPS,
    ]
}
