"""The C header of an export."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping

from fusile.dialects.sizes import symbols_of
from fusile.dialects.types import DType, part_dtype
from fusile.tools.exporting.interface import MEANINGS, Parameter, Role, Status, Symbols, deciding
from fusile.tools.exporting.names import parameter_names

_WIDTH = 100
_MOST_CONDITIONS = 20
_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}

_HEADER = """\
{about}
#ifndef FUSILE_EXPORT_{name}_H
#define FUSILE_EXPORT_{name}_H

{includes}

#ifdef __cplusplus
extern "C" {{
#endif

/* What an exported function returns. All exports share these. */
#ifndef FUSILE_STATUS_V1
#define FUSILE_STATUS_V1
enum fusile_status {{
{statuses}
}};
#endif

{declarations}

#ifdef __cplusplus
}}
#endif

#endif
"""
_CALL = """\
It returns FUSILE_OK, or another fusile_status. After FUSILE_FAILED_CHECK or FUSILE_NO_MEMORY, what the written \
buffers hold is unspecified. After any other failure nothing has been written."""
_BUFFERS = """\
The caller owns every buffer, and none is used after the call. Arrays are dense and in row-major order. One with no \
elements may be null. A buffer that is written must not overlap any other. Any threads may call at once."""
_COUNT = "The elements of {}, or -1 if these values give it no size."
_MESSAGE = """\
Words for a status, never null. If the calling thread's last failure had this status, they give its cause and the line \
of Python, and are valid until that thread's next failure or its end."""
_PACKED = """\
The same call, with its {} parameters in an array, in the order above. For one that is passed by value, the array has \
its address."""


def header(
    name: str,
    parameters: list[Parameter],
    function: str,
    summary: str,
    instruction_set: str,
    origins: Mapping[str, list[str]],
    conditions: list[str],
) -> str:
    """`function` is the name in Python, and `summary` the start of its docstring.

    `origins` has, for each size that the user did not name, the paths of the scalars that it is computed from.
    `conditions` are what the trace assumed of the sizes and scalars.
    """
    symbols, names = Symbols(name), parameter_names(parameters)
    declared = [_declaration(*pair) for pair in zip(parameters, names)]
    about = (
        f"{name}.h: the Python function {function}, compiled by fusile for a CPU with {instruction_set}.",
        f"Link with -l{name}, or with {name}.o -lm -lpthread. This file is generated.",
    )
    used = symbols_of(*(size for parameter in parameters for size in parameter.type.shape))
    legend = [
        f"The size {symbol} comes from {', '.join(paths)}." for symbol, paths in origins.items() if symbol in used
    ]
    prose = (
        _wrapped(summary),
        _table(parameters, names),
        legend,
        _assumed(conditions),
        _wrapped(_BUFFERS),
        _wrapped(_CALL),
    )
    declarations = [_comment(*prose) + _prototype(f"int {name}", declared)]
    given = [declared[position] for position in deciding(parameters)]
    for parameter, output in zip(parameters, names):
        if parameter.role is Role.OUTPUT:
            prototype = _prototype(f"int64_t {symbols.count(output)}", given)
            declarations.append(_comment(_wrapped(_COUNT.format(output))) + prototype)
    declarations += [
        _comment(_wrapped(_MESSAGE)) + _prototype(f"const char *{symbols.message}", ["int status"]),
        _comment(_wrapped(_PACKED.format(len(names))))
        + _prototype(f"int {symbols.packed}", ["void *const *parameters"]),
    ]
    includes = ["stdbool.h"] * any(parameter.type.dtype == bool for parameter in parameters) + ["stdint.h"]
    return _HEADER.format(
        name=name,
        about=_comment(*map(_wrapped, about)),
        includes="\n".join(f"#include <{file}>" for file in includes),
        statuses="\n".join(map(_enumerator, Status)),
        declarations="\n\n".join(declarations),
    )


def _c_type(dtype: DType) -> str:
    name = (part_dtype(dtype) if dtype.kind == "c" else dtype).name
    return _C_TYPES.get(name, f"{name}_t")


def _declaration(parameter: Parameter, name: str) -> str:
    qualifier = "const " * (parameter.is_buffer and not parameter.is_written)
    return f"{qualifier}{_c_type(parameter.type.dtype)} {'*' * parameter.is_buffer}{name}"


def _prototype(start: str, parameters: list[str]) -> str:
    line = f"{start}({', '.join(parameters) or 'void'});"
    return line if len(line) <= _WIDTH or not parameters else f"{start}(\n    " + ",\n    ".join(parameters) + ");"


def _enumerator(status: Status) -> str:
    return f"    {f'FUSILE_{status.name} = {status.value}' + ',' * (status != max(Status)):30} /* {MEANINGS[status]} */"


def _table(parameters: list[Parameter], names: list[str]) -> list[str]:
    """A row for each parameter: its name, direction and type, and what else there is to say."""
    rows = [(name, *_described(parameter, name)) for parameter, name in zip(parameters, names)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(map(str.ljust, row, widths)) for row in rows]


def _described(parameter: Parameter, name: str) -> tuple[str, str, str]:
    dtype = parameter.type.dtype
    notes = [parameter.path] * (parameter.path != name)
    if parameter.holds:
        notes.append(f"holds {parameter.holds} on return")
    elif parameter.role is Role.INOUT:
        notes.append("donated, so unspecified on return" if parameter.is_donated else "updated in place")
    notes += ["each element is a real and an imaginary part"] * (dtype.kind == "c")
    notes += ["as bits"] * (_c_type(dtype) == "uint16_t" and dtype.kind != "u")
    direction = Role.INPUT if parameter.role is Role.NUMBER else parameter.role
    return direction, str(parameter.type) if parameter.is_buffer else dtype.name, "; ".join(notes)


def _assumed(conditions: list[str]) -> list[str]:
    rows = list(dict.fromkeys(conditions))
    if len(rows) > _MOST_CONDITIONS:
        rows[_MOST_CONDITIONS - 1 :] = [f"And {len(rows) - _MOST_CONDITIONS + 1} more."]
    return ["It returns FUSILE_BROKEN_ASSUMPTION unless these hold:"] * bool(rows) + [f"  {row}" for row in rows]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH - 6, break_on_hyphens=False)


def _comment(*paragraphs: Iterable[str]) -> str:
    lines = [_harmless(line) for paragraph in paragraphs if paragraph for line in ("", *paragraph)][1:]
    if len(lines) == 1:
        return f"/* {lines[0]} */\n"
    return "/*\n" + "".join(f" * {line}".rstrip() + "\n" for line in lines) + " */\n"


def _harmless(text: str) -> str:
    """It holds the user's names, which must not end the comment, start another, or make a trigraph."""
    printable = re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable).rstrip("\\ ")
