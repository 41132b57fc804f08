"""From the text or the bytes of a file to its syntax tree, by the LALR grammar in grammar.lark."""

from __future__ import annotations

import functools
import json
import re
from typing import TYPE_CHECKING, Any

from fusile.importers.ns import syntax
from fusile.importers.ns.faults import Fault, InvalidSource, one_of
from fusile.importers.ns.syntax import Position

if TYPE_CHECKING:
    from lark import Lark, Token

MAX_NESTING = 64
"""Brackets of any kind that may be open at once. Nothing else makes the checker recurse."""
MAX_ERRORS = 20
"""Each costs a pass over the file."""

OPERATORS = {"PLUS", "MINUS", "STAR", "SLASH", "AT", "ARROW"}
TERMINALS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "$END": "the end of the file"}


_HEADING = "Syntax error:"
_STATEMENTS = {"_LAYER", "_TYPE", "INPUT", "OUTPUT", "VAR", "LET", "RETURN"}
_HEADS = {"_NETWORK", "FORWARD", "TRAIN", "_GRAD"}
"""The first tokens of what has no block, and of what has one."""
_DEPTHS = {"network": 0, "layer": 1, "forward": 1, "train": 1}
"""The braces that are open where such a definition belongs."""
_RESUMPTION = re.compile(
    r"""(?://|\#).*|/\*[\s\S]*?(?:\*/|\Z)|".*?"|'.*?'"""
    r"|(?P<place>[{}]|^[ \t]*(?:layer|type|input|output|var|let|return|network|forward|train|grad)\b)",
    re.MULTILINE,
)
"""A brace, or a line that starts with a keyword, outside comments and strings."""


class _Stopped(Exception):
    """A syntax error, at `offset`. If it lies in a statement that can be left out, that begins at `start`."""

    def __init__(self, fault: Fault, offset: int = 0, start: int | None = None) -> None:
        self.fault, self.offset, self.start = fault, offset, start


def parse(source: str | bytes) -> syntax.File:
    """Raises `InvalidSource` with the syntax errors. After each, it parses again without that statement."""
    text, faults = _plain(source if isinstance(source, str) else _decode(source)), list[Fault]()
    while len(faults) < MAX_ERRORS:
        try:
            tree = _parse(text)
            if not faults:
                return tree
            break
        except _Stopped as stop:
            if faults and stop.fault.at <= faults[-1].at:
                break
            faults.append(stop.fault)
            if stop.start is None or (end := _end_of_statement(text, stop.start, stop.offset)) is None:
                break
            text = text[: stop.start] + re.sub(".", " ", text[stop.start : end]) + text[end:]
    raise InvalidSource(_HEADING, faults)


def _end_of_statement(text: str, start: int, offset: int) -> int | None:
    """None if it is the head of a block, all of which would be at fault without it.

    An open bracket is noticed only in the next statement, so the search begins with the line of the error.
    """
    line = text.rfind("\n", 0, offset) + 1
    places = (found for found in _RESUMPTION.finditer(text, line if line > start else offset) if found["place"])
    return None if (found := next(places, None)) is None or found[0] == "{" else found.start()


def _parse(text: str) -> syntax.File:
    from lark import UnexpectedCharacters, UnexpectedToken

    parser = _lark().parse_interactive(text)
    brackets: list[Token] = []
    start: int | None = 0
    try:
        for token in parser.lexer_thread.lex(parser.parser_state):
            parser.feed_token(token)
            if token in ("(", "[", "{"):
                brackets.append(token)
                if len(brackets) > MAX_NESTING:
                    raise _Stopped(Fault(_at(token), f"Nesting is too deep: the limit is {MAX_NESTING} open brackets"))
            elif token in (")", "]", "}"):
                brackets.pop()
            if token in ("{", "}"):
                start = token.end_pos
            elif token.type in _STATEMENTS | _HEADS:
                start = token.start_pos if token.type in _STATEMENTS else None
        return parser.feed_eof()
    except UnexpectedCharacters as error:
        at, offset, found = Position(error.line, error.column), error.pos_in_stream, f"the character {error.char!r}"
    except UnexpectedToken as error:
        if error.token.type != "$END":
            at, offset, found = _at(error.token), error.token.start_pos, repr(error.token.value[:40])
            if sum(bracket == "{" for bracket in brackets) > _DEPTHS.get(error.token, MAX_NESTING):
                start = None  # A closing brace is missing, so all that follows would be at fault.
        else:
            at, offset, found = _end_of(text.rstrip()), len(text), TERMINALS["$END"]
            if brackets:
                found += f", with the '{brackets[-1]}' at {_at(brackets[-1])} still open"
    raise _Stopped(Fault(at, f"Expected {_describe(parser.accepts())}, but found {found}"), offset or 0, start)


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, by a mark or by the zeros around an ASCII character.
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        at = _end_of(_plain(error.object[: error.start].decode(encoding)))
        message = f"The byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}"
        raise InvalidSource(_HEADING, [Fault(at, f"{message}; save the file as UTF-8")]) from None


def _plain(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _at(token: Any) -> Position:
    return Position(token.line, token.column)


def _end_of(text: str) -> Position:
    return Position(text.count("\n") + 1, len(text) - text.rfind("\n"))


def _describe(terminals: set[str]) -> str:
    """What the parser would have accepted, in plain words."""
    words = []
    for phrase, group in (
        ("a statement", {"VAR", "LET", "RETURN", "_GRAD", "NAME", "INPUT", "OUTPUT"}),
        ("an expression", {"NAME", "NUMBER", "STRING", "LPAR", "PLUS", "MINUS"}),
        ("an operator", OPERATORS),
    ):
        if group <= terminals:
            words.append(phrase)
            terminals = terminals - group
    if "an operator" in words:  # A name that ends an expression could also have begun a call or a named argument.
        terminals = terminals - {"LPAR", "COLON", "EQUAL", "NAME"}
    if "SEMICOLON" in terminals:  # Separators are optional there, and so never what is missing.
        terminals = terminals - {"SEMICOLON", "COMMA"}
    return one_of(words + sorted(TERMINALS.get(name) or _spelling(name) for name in terminals))


def _spelling(terminal: str) -> str:
    return repr(_lark().get_terminal(terminal).pattern.value.partition(r"\b")[0])


def _require_closed(comment: Token) -> Token:
    if not comment[2:].endswith("*/"):
        raise _Stopped(Fault(_at(comment), "This comment is never closed: expected '*/'"))
    return comment


@functools.cache
def _lark() -> Lark:
    from lark import Lark

    callbacks = {"BLOCK_COMMENT": _require_closed}
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", transformer=_Builder(), lexer_callbacks=callbacks)


class _Builder:
    """A method for each rule of the grammar. The parser calls it as it reduces, so no tree is ever walked."""

    def start(self, items: list[Any]) -> syntax.File:
        aliases = tuple(item for item in items if isinstance(item, syntax.Alias))
        return syntax.File(aliases, tuple(item for item in items if isinstance(item, syntax.Network)))

    def alias(self, items: list[Any]) -> syntax.Alias:
        name, value = items
        return syntax.Alias(_at(name), name.value, value)

    def network(self, items: list[Any]) -> syntax.Network:
        name, *members = items
        return syntax.Network(_at(name), name.value, tuple(members))

    def port(self, items: list[Any]) -> syntax.Port:
        name, annotation = items
        return syntax.Port(_at(name), name.value, annotation)

    def layer(self, items: list[Any]) -> syntax.Layer:
        name, definition = items
        if isinstance(definition, syntax.Name):
            definition = syntax.Call(definition.at, definition.text, ())
        return syntax.Layer(_at(name), name.value, definition)

    def method(self, items: list[Any]) -> syntax.Method:
        name, parameters, returns, body = items
        return syntax.Method(_at(name), name.value, parameters, returns, body)

    def parameters(self, items: list[Any]) -> tuple[Any, ...]:
        return tuple(items)

    sizes = parameters

    def parameter(self, items: list[Any]) -> syntax.Parameter:
        name, annotation = items
        return syntax.Parameter(_at(name), name.value, annotation)

    def tensor(self, items: list[Any]) -> syntax.Tensor:
        keyword, sizes, dtype = items
        return syntax.Tensor(_at(keyword), sizes, dtype)

    def block(self, items: list[Any]) -> tuple[syntax.Statement, ...]:
        return tuple(statement for item in items for statement in (item if isinstance(item, tuple) else [item]))

    def declaration(self, items: list[Any]) -> syntax.Assignment:
        keyword, name, annotation, value = items
        return syntax.Assignment(_at(name), keyword.value, name.value, annotation, value)

    def assignment(self, items: list[Any]) -> syntax.Assignment:
        name, value = items
        return syntax.Assignment(_at(name), None, name.value, None, value)

    def result(self, items: list[Any]) -> syntax.Return:
        keyword, value = items
        return syntax.Return(_at(keyword), value)

    def chain(self, items: list[Any]) -> syntax.Expression:
        first, *links = items
        return syntax.Chain(first.at, first, tuple(links)) if links else first

    def link(self, items: list[Any]) -> syntax.Link:
        operator, operand = items
        return syntax.Link(_at(operator), operator.value, operand)

    def signed(self, items: list[Any]) -> syntax.Expression:
        *signs, operand = items
        return syntax.Negation(_at(signs[0]), operand) if signs.count("-") % 2 else operand

    def call(self, items: list[Any]) -> syntax.Call:
        callee, *arguments = items
        return syntax.Call(_at(callee), callee.value, tuple(arguments))

    def positional(self, items: list[Any]) -> syntax.Argument:
        return syntax.Argument(items[0].at, None, items[0])

    def named(self, items: list[Any]) -> syntax.Argument:
        keyword, value = items
        return syntax.Argument(_at(keyword), keyword.value, value)

    def name(self, items: list[Any]) -> syntax.Name:
        return syntax.Name(_at(items[0]), items[0].value)

    def number(self, items: list[Any]) -> syntax.Number:
        text = items[0].value
        # Python refuses to read a very long integer. As a float it reaches the checker, which says what is wrong.
        return syntax.Number(_at(items[0]), int(text) if text.isdigit() and len(text) <= 30 else float(text))

    def string(self, items: list[Any]) -> syntax.String:
        return syntax.String(_at(items[0]), items[0].value[1:-1])
