"""Restates complex arrays as real ones, so that no later pass and no back end knows of them.

An array in the caller's memory is interleaved, and stays so through reindexing and updates, which then touch only what
they must. A computed one is a pair of arrays, which fuse and vectorise as any others do.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.array import OVERWRITING
from fusile.dialects.control import Body, Call, Control, If, Scan
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.types import interleaved_type, part_dtype
from fusile.passes.complex import functions
from fusile.passes.complex.arithmetic import Pair
from fusile.passes.complex.folds import FOLDS, FORMULAS
from fusile.passes.complex.forms import Form, Interleaved, Split, Splitter
from fusile.passes.complex.products import contract
from fusile.passes.fused import calls_whole
from fusile.passes.rewrite import main_of
from fusile.passes.target import Target
from fusile.passes.terms import Term

_Splits = dict[ir.Value, Split]


def split_complex(module: ir.Module, target: Target) -> ir.Module:
    """A complex argument or result of `main` becomes a real one with a last axis of 2, in the same memory."""
    main = main_of(module)
    if not _has_complex(main):
        return module
    r = Splitter(main, reading.symbols(module))
    arguments = r.unflatten(r.values.values(), map(_stored_form, main.arguments))
    results = _run(r, main, dict(zip(main.arguments, arguments)))
    r.finish(list(map(r.interleaved, results)), main.writes())
    return r.module


def _is_complex(value: ir.Value) -> bool:
    return type_of(value).dtype.kind == "c"


def _has_complex(function: Function) -> bool:
    return any(map(_is_complex, function.arguments)) or any(
        step.type is not None and step.type.dtype.kind == "c"
        if isinstance(step, Op)
        else any(_has_complex(body.function) for body in step.bodies)
        for step in function.steps
    )


def _stored_form(value: ir.Value) -> Form:
    return Interleaved if _is_complex(value) else Term


def _run(r: Splitter, function: Function, splits: _Splits) -> list[Split]:
    for step in function.steps:
        r.location = step.location
        if isinstance(step, Op):
            splits[step.result] = _op(r, step, [splits[x] for x in step.operands])
        else:
            splits.update(zip(step.results, _control(r, step, splits), strict=True))
    return [splits[x] for x in function.results]


def _op(r: Splitter, op: Op, operands: list[Any]) -> Split:
    name, attributes = op.name, op.attributes
    if not any(map(_is_complex, [*op.operands, *op.results])):
        made = r.term(name, *operands, **attributes)
        return r.without_round_trip(made) if name == "where" else made
    if name == "complex" and (whole := r.whole_of(Pair(*operands))):
        return whole
    if name == "constant":
        parts = attributes["value"].real, attributes["value"].imag
        return Pair(*(r.term(name, value=part, shape=op.type.shape) for part in parts))
    if name == "empty":
        return Interleaved(r.op(name, **interleaved_type(op.type)._asdict()))
    if name == "contract":
        return contract(r, *operands, **attributes)
    if _stays_interleaved(r, op, operands[0]):
        return Interleaved(r.op(name, *map(r.interleaved, operands), **_with_last_axis(op)))
    operands = [x if isinstance(x, Term) else r.pair(x) for x in operands]
    if name == "power" and None not in (exponent := [r.constant_of(part.value) for part in operands[1]]):
        n = complex(*exponent)
        is_whole = n.imag == 0 and n.real.is_integer() and abs(n.real) < functions.SMALL_EXPONENT
        return functions.whole_power(operands[0], int(n.real)) if is_whole else functions.general_power(*operands)
    if name in FORMULAS:
        return FORMULAS[name](*operands)
    if name in FOLDS:
        return FOLDS[name](r, *operands, **attributes)
    attributes = {"dtype": part_dtype(op.type.dtype)} if name == "cast" else attributes
    halves = zip(*((x, x) if isinstance(x, Term) else x for x in operands))
    return Pair(*(r.term(name, *half, **attributes) for half in halves))


def _stays_interleaved(r: Splitter, op: Op, first: Split) -> bool:
    if not isinstance(first, Interleaved):
        return _only_moves(op) and _writes_little(r, op)
    if op.name in ("reduce", "cumulate") and op.attributes["combine"] == "add" and op.type.shape:
        return r.fastest_axis(first) not in op.attributes.get("axes", [op.attributes.get("axis")])
    return _only_moves(op)


def _only_moves(op: Op) -> bool:
    """Whether it does to an interleaved array what it does to the complex one. A window would be the last axis."""
    if op.name == "scatter":
        return op.attributes["combine"] in ("add", "subtract", *OVERWRITING)
    return op.name in ("gather", "update_slice") or op.definition.role is Role.REINDEX and op.name != "window"


def _writes_little(r: Splitter, op: Op) -> bool:
    """Whether it is an update that is sure to be made in place, for which a pair would take two kernels."""
    if op.name != "update_slice":
        return op.name == "scatter"
    return 4 * r.typical(type_of(op.operands[1]).size) < r.typical(op.type.size)


def _with_last_axis(op: Op) -> dict[str, Any]:
    added = {"shape": 2, "starts": 0, "steps": 1, "permutation": len(op.type.shape)}
    added |= {"axes": len(op.type.shape)} if op.name == "broadcast" else {}
    return {key: (*value, added[key]) if key in added else value for key, value in op.attributes.items()}


def _carried_form(r: Splitter, bodies: Sequence[Body], number: int) -> Form:
    """The form of a body's result. One that is updated in place must not be converted on each turn."""
    if not _is_complex(bodies[0].results[number]):
        return Term
    for body in bodies:
        value = body.results[number]
        for step in reversed(body.function.steps):
            if value not in step.results:
                continue
            if not isinstance(step, Op):
                inner = step.bodies if isinstance(step, If) else [step.body]
                if _carried_form(r, inner, step.results.index(value)) is Interleaved:
                    return Interleaved
            elif _only_moves(step):
                if _writes_little(r, step):
                    return Interleaved
                value = step.operands[0]
    return Pair


def _control(r: Splitter, step: Control, splits: _Splits) -> list[Split]:
    def run(body: Body, arguments: Sequence[Split]) -> list[Split]:
        return _run(r, body.function, body.bind(arguments, splits.__getitem__))

    def fill(body: Body, taken: list[Form], given: list[Form], *parameters: ir.Value) -> list[ir.Value]:
        return r.flatten(run(body, r.unflatten(parameters, taken)), given)

    if isinstance(step, Call) and calls_whole(step):
        return [Term(r, r.whole(step, lambda x: r.interleaved(splits[x])))]
    if isinstance(step, Call):
        return run(step.body, [splits[x] for x in step.arguments])
    if isinstance(step, If):
        forms = [_carried_form(r, step.bodies, number) for number in range(len(step.results))]
        arms = [r.body([], functools.partial(fill, body, [], forms), "branch") for body in step.bodies]
        return r.unflatten(r.if_(r.interleaved(splits[step.predicate]), *arms), forms)

    forms = [_carried_form(r, [step.body], number) for number in range(len(step.carries))]
    carries = r.flatten((splits[x] for x in step.carries), forms)
    types = list(map(r.type_of, carries))
    if not isinstance(step, Scan):
        test = r.body(types, functools.partial(fill, step.test, forms, [Term]), "test", repeats=True)
        turn = r.body(types, functools.partial(fill, step.body, forms, forms), "loop", repeats=True)
        return r.unflatten(r.while_(carries, test, turn), forms)
    row_forms = [type(splits[x]) for x in step.rows]
    rows = r.flatten((splits[x] for x in step.rows), row_forms)
    given = [*forms, *map(_stored_form, step.results[len(forms) :])]
    write = functools.partial(fill, step.body, forms + row_forms, given)
    turn = r.body(types + r.row_types(rows), write, "loop", True, step.body.function.counter)
    return r.unflatten(r.scan(step.length, carries, rows, turn, step.reverse), given)
