"""Making a case that fails as small as it will go."""

import dataclasses
import re
import time

import numpy as np

from tests.fuzz.arguments import Array
from tests.fuzz.reference import VARIABLE

_MOST_TRIALS, _MOST_SECONDS = 300, 60


def shrink(case, fails):
    """Take each simplification under which `fails(case)` still holds, until there is none or time is up."""
    trials, before, deadline = 0, None, time.monotonic() + _MOST_SECONDS
    while before is not case:
        before = case
        for simplify in (_fewer_calls, _fewer_results, _fewer_statements, _fewer_arguments, _smaller, _plainer):
            position = 0
            while position < len(candidates := list(simplify(case))) and trials < _MOST_TRIALS:
                if time.monotonic() > deadline:
                    return case
                trials += 1
                if fails(candidates[position]):
                    case = candidates[position]
                else:
                    position += 1
    return case


def _fewer_calls(case):
    if case.transform:
        yield dataclasses.replace(case, transform="")
    for number in range(len(case.calls) if len(case.calls) > 1 else 0):
        yield dataclasses.replace(case, calls=case.calls[:number] + case.calls[number + 1 :])


def _fewer_results(case):
    for name in case.results:
        yield dataclasses.replace(case, results=[other for other in case.results if other != name])


def _fewer_statements(case):
    """Each statement goes, with its body. What used its result uses one of its operands, or goes too."""
    lines = case.source.splitlines()
    for start in reversed(range(len(lines))):
        depth, stop = len(lines[start]) - len(lines[start].lstrip()), start + 1
        while stop < len(lines) and lines[stop].startswith(" " * (depth + 1)):
            stop += 1
        rest, assigned = lines[:start] + lines[stop:], re.match(r" *(?:def )?([vf]\d+)(?: = |\()", lines[start])
        if not assigned:
            yield dataclasses.replace(case, source="\n".join(rest))
            continue
        name = re.compile(rf"\b{assigned[1]}\b")
        results = [other for other in case.results if other != assigned[1]]
        yield dataclasses.replace(
            case, source="\n".join(line for line in rest if not name.search(line)), results=results
        )
        if any(map(name.search, [*rest, *case.results])):
            for operand in list(dict.fromkeys(VARIABLE.findall(lines[start])))[1:3]:
                results = list(dict.fromkeys(name.sub(operand, other) for other in case.results))
                yield dataclasses.replace(case, source=name.sub(operand, "\n".join(rest)), results=results)


def _fewer_arguments(case):
    used = VARIABLE.findall(
        " ".join([case.source, *case.results, *(x for x in case.calls[0].values() if type(x) is str)])
    )
    if not case.calls[0].keys() <= set(used):
        yield dataclasses.replace(case, calls=[{k: x for k, x in call.items() if k in used} for call in case.calls])


def _with_arrays(case, change, only=None):
    calls = [
        {name: change(x) if isinstance(x, Array) and only in (None, name) else x for name, x in call.items()}
        for call in case.calls
    ]
    return dataclasses.replace(case, calls=calls)


def _arrays(case):
    return [(name, x) for call in case.calls for name, x in call.items() if isinstance(x, Array)]


def _smaller(case):
    """All axes of one length shrink together, so that the shapes still fit."""
    for size in sorted({size for _, x in _arrays(case) for size in x.values.shape if size > 1}, reverse=True):
        for part in dict.fromkeys([(0, size // 2), (size // 2, size), (0, size - 1), (1, size)]):

            def cut(x, size=size, part=part):
                key = [slice(*part) if length == size else slice(None) for length in x.values.shape]
                return dataclasses.replace(x, values=x.values[(*key, ...)])

            yield _with_arrays(case, cut)


def _plainer(case):
    """C's layout, and ones for values: all of them, and then each half."""
    for name, x in dict(_arrays(case)[::-1]).items():
        for option in (option for option, value in vars(x).items() if option != "values" and value):
            yield _with_arrays(case, lambda x, option=option: dataclasses.replace(x, **{option: ()}), name)
        places = np.flatnonzero(x.values != 1)
        for part in [places, *np.array_split(places, 2)][: 3 if len(places) > 1 else len(places)]:

            def with_ones(x, part=part):
                values = x.values.copy()
                values.flat[part[part < values.size]] = 1
                return dataclasses.replace(x, values=values)

            yield _with_arrays(case, with_ones, name)
