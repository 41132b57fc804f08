"""Matching the arguments of a call to the parameters of a layer or a function."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fusile.importers.ns import syntax
from fusile.importers.ns.faults import Faults

Spellings = tuple[str, ...]
"""The names of one parameter. The first is the one that messages and results use."""


def match_arguments(
    call: syntax.Call, parameters: Sequence[Spellings], optional: Collection[str], faults: Faults
) -> dict[str, syntax.Expression]:
    """The argument of each parameter that has one, given by name or by position."""
    canonical = {spelling: spellings[0] for spellings in parameters for spelling in spellings}
    found: dict[str, syntax.Expression] = {}
    before = len(faults)
    for position, argument in enumerate(call.arguments):
        if argument.keyword is None and position >= len(parameters):
            faults.add(argument.at, f"Too many arguments: {call.callee} takes {len(parameters)}")
            break
        name = canonical.get(argument.keyword or parameters[position][0])
        if name is None:
            faults.unknown(argument.at, f"{call.callee} parameter", str(argument.keyword), canonical, listed=True)
        elif name in found:
            faults.add(argument.at, f"Duplicate parameter: {call.callee} already has '{name}'")
        else:
            found[name] = argument.value
    if len(faults) == before:  # Otherwise what is missing is most likely what was misspelt.
        for name, *_ in parameters:
            if name not in found and name not in optional:
                faults.add(call.at, f"{call.callee} is missing its parameter '{name}'")
    return found
