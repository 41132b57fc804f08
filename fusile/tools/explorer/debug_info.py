"""Taking debug locations out of a compiler's text, and keeping for each row the mark that they give it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

_PIECE = r'"(?:[^"\\]|\\.)*"|[^"()]'
_NESTED = functools.reduce(lambda inner, _: rf"\((?:{_PIECE}|{inner})*+\)", range(4), r"\(\)")
_LOCATION = re.compile(rf" loc{_NESTED}")
_ALIAS = re.compile(r"^(#loc\d*) = (.*)\n", re.MULTILINE)
_ALIAS_USE = re.compile(r"#loc\d*")
_POSITION = re.compile(r'"(?:[^"\\]|\\.)*":\d+:\d+')

_DI_LOCATION = re.compile(r"^(!\d+)( = (?:distinct )?!DILocation\(line: )(\d+)(.*)", re.MULTILINE)
_DEFINED_AT = re.compile(r"(, (?:line|scopeLine): )\d+")
_INLINED_AT = re.compile(r"inlinedAt: (!\d+)")
_ATTACHMENT = re.compile(r",? !dbg (!\d+)")
_DEBUG_NODE = re.compile(r'!llvm\.dbg|!\d+ = (?:distinct )?!DI|!\d+ = .*"Debug Info Version"')

_DEBUG_ROW = re.compile(r"\s*\.(?:file\s+\d|cfi_sections)|(?:\.L|\$L__)(?:tmp|func_begin)\d+:")
_INSTRUCTION = re.compile(r"\s+[@a-z]")


class Listing(NamedTuple):
    rows: list[str]
    marks: list[int]

    @staticmethod
    def joined(parts: Iterable[Listing]) -> Listing:
        whole = Listing([], [])
        for rows, marks in parts:
            whole.rows.extend(rows)
            whole.marks.extend(marks)
        return whole


def read_mlir(text: str, mark_of: Callable[[str], int]) -> Listing:
    """`mark_of` takes a position such as `"file":3:0`. In a function that was inlined, it is the call's."""
    aliases = dict(_ALIAS.findall(text))

    @functools.cache
    def resolve(location: str) -> int:
        if uses := _ALIAS_USE.findall(_POSITION.sub("", location)):
            return resolve(aliases[uses[-1 if "callsite(" in location else 0]])
        positions = _POSITION.findall(location)
        return mark_of(positions[-1 if "callsite(" in location else 0]) if positions else 0

    listing, opened = Listing([], []), []
    for row in _ALIAS.sub("", text).strip("\n").split("\n"):
        locations, row = _LOCATION.findall(row), _LOCATION.sub("", row)
        opens, closes = row.endswith("{"), row.lstrip().startswith("}")
        mark = resolve(locations[-1]) if locations and not opens else 0
        if opens and not closes:
            opened.append(len(listing.rows))
        elif closes and not opens and opened:  # An op with regions has its location after the last.
            listing.marks[opened.pop()], mark = mark, 0
        listing.rows.append(row)
        listing.marks.append(mark)
    return listing


def with_marks_as_lines(llvm_ir: str, mark_of: Callable[[int], int]) -> str:
    """LLVM IR in which each location's line is the mark of the outermost call that it was inlined at."""
    nodes = {name: (int(line), _INLINED_AT.search(rest)) for name, _, line, rest in _DI_LOCATION.findall(llvm_ir)}

    def marked(found: re.Match[str]) -> str:
        line, caller = nodes[found[1]]
        while caller:
            line, caller = nodes[caller[1]]
        return f"{found[1]}{found[2]}{mark_of(line)}{found[4]}"

    # A function's prologue takes the line of its definition.
    return _DEFINED_AT.sub(r"\g<1>0", _DI_LOCATION.sub(marked, llvm_ir))


def read_llvm(text: str) -> Listing:
    """Of LLVM IR whose line numbers are marks."""
    marks, listing = {name: int(line) for name, _, line, _ in _DI_LOCATION.findall(text)}, Listing([], [])
    for row in text.strip().split("\n"):
        if not _DEBUG_NODE.match(row):
            attached = _ATTACHMENT.search(row)
            listing.rows.append(_ATTACHMENT.sub("", row) if attached else row)
            listing.marks.append(marks.get(attached[1], 0) if attached else 0)
    return listing


def read_assembly(text: str) -> Listing:
    """Of a CPU's assembly, PTX or AMDGCN whose line numbers are marks."""
    listing, mark, is_debug_section, is_inline = Listing([], []), 0, False, False
    for row in text.strip("\n").split("\n"):
        directive, *operands = row.split(None, 3) or [""]
        if directive in (".section", ".text", ".amdgpu_metadata"):
            is_debug_section = ".debug_" in row
        if row.endswith(" inline asm"):  # In PTX, LLVM counts its rows as further lines of the source.
            is_inline = "begin" in row
        if directive == ".loc":
            mark = mark if is_inline else int(operands[1])
        elif not is_debug_section and not _DEBUG_ROW.match(row):
            mark = 0 if "func_end" in row else mark
            listing.rows.append(row)
            listing.marks.append(mark if _INSTRUCTION.match(row) else 0)
    return listing
