"""Reading, merging and writing relocatable ELF files: what `ld -r` does, for machines that have no linker.

Only what LLVM writes for 64-bit little-endian targets is understood. No relocation is applied, so nothing here depends
on the architecture.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusile.dialects.opdef import require
from fusile.passes.target import CACHE_LINE

_IDENTITY = b"\x7fELF\x02\x01\x01"
_FILE = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOBITS = 1, 2, 3, 4, 8
_ALLOC, _MERGE, _INFO_LINK = 0x2, 0x10, 0x40
_LOCAL, _GLOBAL = 0, 1
_OBJECT, _SECTION_START = 1, 3


@dataclass(eq=False)
class Section:
    name: str
    kind: int
    flags: int = 0
    alignment: int = 1
    entry_size: int = 0
    content: bytearray = field(default_factory=bytearray)
    relocations: list[Relocation] = field(default_factory=list)


@dataclass(frozen=True)
class Symbol:
    name: str
    binding: int
    kind: int
    section: Section | None
    """None if it is defined elsewhere."""
    offset: int = 0
    size: int = 0


class Relocation(NamedTuple):
    offset: int
    symbol: int
    """Its position among the object's symbols."""
    kind: int
    addend: int


@dataclass(frozen=True)
class Object:
    machine: int
    sections: Sequence[Section]
    """Those that are loaded into memory."""
    symbols: Mapping[int, Symbol]

    @property
    def defined(self) -> frozenset[str]:
        return frozenset(s.name for s in self.symbols.values() if s.section and s.binding != _LOCAL)

    @property
    def undefined(self) -> frozenset[str]:
        return frozenset(s.name for s in self.symbols.values() if not s.section)

    def renamed(self, names: Mapping[str, str]) -> Object:
        symbols = {number: replace(s, name=names.get(s.name, s.name)) for number, s in self.symbols.items()}
        return replace(self, symbols=symbols)


class _Header(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def of_data(name: str, content: bytes, machine: int) -> Object:
    section = Section(".rodata", _PROGBITS, _ALLOC, CACHE_LINE, content=bytearray(content))
    return Object(machine, [section], {1: Symbol(name, _GLOBAL, _OBJECT, section, 0, len(content))})


def read(file: bytes) -> Object:
    identity, _, machine, _, _, _, table, *_, count, names = _FILE.unpack_from(file)
    require(identity.startswith(_IDENTITY), "an object file is not 64-bit little-endian ELF")
    headers = [_Header(*row) for row in _SECTION.iter_unpack(file[table : table + count * _SECTION.size])]

    def content(header: _Header) -> bytes:
        return bytes(header.size) if header.kind == _NOBITS else file[header.offset : header.offset + header.size]

    def text(strings: int, offset: int) -> str:
        start = headers[strings].offset + offset
        return file[start : file.index(0, start)].decode()

    sections = {
        number: Section(text(names, h.name), h.kind, h.flags, h.alignment or 1, h.entry_size, bytearray(content(h)))
        for number, h in enumerate(headers)
        if h.flags & _ALLOC
    }
    symbols = {}
    for header in headers:
        if header.kind == _RELA and header.info in sections:
            rows = _RELOCATION.iter_unpack(content(header))
            sections[header.info].relocations += [Relocation(at, to, kind, addend) for at, kind, to, addend in rows]
        elif header.kind == _SYMTAB:
            for number, (name, info, _, place, offset, size) in enumerate(_SYMBOL.iter_unpack(content(header))):
                if place in sections or (number and not place):
                    binding, kind = divmod(info, 16)
                    symbols[number] = Symbol(text(header.link, name), binding, kind, sections.get(place), offset, size)
    return Object(machine, list(sections.values()), symbols)


def merge(parts: Sequence[Object], exports: frozenset[str]) -> Object:
    """Join like sections, bind each reference to its definition, and make all but the `exports` local."""
    sections, places = _join_sections(section for part in parts for section in part.sections)

    def moved(symbol: Symbol) -> Symbol:
        if symbol.section is None:
            return symbol
        section, start = places[symbol.section]
        if symbol.kind == _SECTION_START:
            return replace(symbol, section=section)
        binding = _GLOBAL if symbol.binding != _LOCAL and symbol.name in exports else _LOCAL
        return replace(symbol, binding=binding, section=section, offset=start + symbol.offset)

    shared: dict[str, Symbol] = {}
    for part in parts:
        for symbol in part.symbols.values():
            if symbol.section and symbol.binding != _LOCAL:
                require(symbol.name not in shared, f"{symbol.name} is defined twice")
                shared[symbol.name] = moved(symbol)
    require(exports <= shared.keys(), f"nothing defines {', '.join(sorted(exports - shared.keys()))}")

    bound = [
        {n: moved(s) if s.section else shared.setdefault(s.name, s) for n, s in part.symbols.items()} for part in parts
    ]
    distinct = dict.fromkeys(symbol for symbols in bound for symbol in symbols.values())
    numbers = {symbol: n for n, symbol in enumerate(sorted(distinct, key=lambda s: s.binding != _LOCAL), 1)}
    for part, symbols in zip(parts, bound):
        for section in part.sections:
            whole, start = places[section]
            for offset, number, kind, addend in section.relocations:
                if (old := part.symbols[number]).section and old.kind == _SECTION_START:
                    addend += places[old.section][1]
                whole.relocations.append(Relocation(start + offset, numbers[symbols[number]], kind, addend))
    return Object(parts[0].machine, sections, {number: symbol for symbol, number in numbers.items()})


def _join_sections(sections: Iterable[Section]) -> tuple[list[Section], dict[Section, tuple[Section, int]]]:
    """The joined sections, and where each of the given ones is in them."""
    joined: dict[object, Section] = {}
    places = {}
    for section in sections:
        # A linker takes padding in a table of constants for entries, so those join only if none is needed.
        key = (
            section.name,
            section.kind,
            section.flags,
            section.entry_size,
            section.flags & _MERGE and section.alignment,
        )
        whole = joined.setdefault(key, replace(section, content=bytearray(), relocations=[]))
        whole.alignment = max(whole.alignment, section.alignment)
        places[section] = whole, _append(whole.content, section.content, section.alignment)
    return list(joined.values()), places


def write(merged: Object) -> bytes:
    """The file of what `merge` returned, whose symbols are numbered from 1 with the local ones first."""
    strings = Section(".strtab", _STRTAB, content=bytearray(1))
    symbols = Section(".symtab", _SYMTAB, 0, 8, _SYMBOL.size, bytearray(_SYMBOL.size))
    stack_note = Section(".note.GNU-stack", _PROGBITS)  # Without it, a linker makes the stack executable.
    numbers = {section: n for n, section in enumerate([strings, symbols, stack_note, *merged.sections], 1)}
    links = {symbols: (numbers[strings], 1 + sum(s.binding == _LOCAL for s in merged.symbols.values()))}

    def name(text: str) -> int:
        return _append(strings.content, text.encode() + b"\0") if text else 0

    for s in merged.symbols.values():
        place = numbers[s.section] if s.section else 0
        symbols.content += _SYMBOL.pack(name(s.name), 16 * s.binding + s.kind, 0, place, s.offset, s.size)
    for section in merged.sections:
        if rows := [_RELOCATION.pack(r.offset, r.kind, r.symbol, r.addend) for r in section.relocations]:
            table = Section(f".rela{section.name}", _RELA, _INFO_LINK, 8, _RELOCATION.size, bytearray().join(rows))
            numbers[table], links[table] = len(numbers) + 1, (numbers[symbols], numbers[section])

    names = [name(section.name) for section in numbers]
    file, headers = bytearray(_FILE.size), bytearray(_SECTION.size)
    for label, each in zip(names, numbers):
        offset = _append(file, b"" if each.kind == _NOBITS else each.content, each.alignment)
        extent, link = (offset, len(each.content)), links.get(each, (0, 0))
        headers += _SECTION.pack(label, each.kind, each.flags, 0, *extent, *link, each.alignment, each.entry_size)
    start = _append(file, headers, 8)
    layout = _FILE.size, 0, 0, _SECTION.size, len(numbers) + 1, numbers[strings]
    _FILE.pack_into(file, 0, _IDENTITY, 1, merged.machine, 1, 0, 0, start, 0, *layout)
    return bytes(file)


def _append(whole: bytearray, part: bytes | bytearray, alignment: int = 1) -> int:
    """Where `part` then starts."""
    whole += bytes(-len(whole) % alignment)
    whole += part
    return len(whole) - len(part)
