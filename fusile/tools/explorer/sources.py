"""The user's code on the page: each function that has an op, in colour, and no more of its file than that."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from fusile.frontend.calls import Inlined
from fusile.frontend.places import is_library_file, is_own_file
from fusile.tools.explorer.marks import Line, Marks
from fusile.tools.explorer.markup import escaped

_STYLES = [
    (Comment, "comment"),
    (String, "string"),
    (Number, "number"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (Name.Function, "symbol"),
    (Name.Decorator, "type"),
]
_Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Sources:
    """Make it once `marks` has all the lines that have ops."""

    def __init__(self, function: Any, marks: Marks) -> None:
        self._marks, self._with_ops = marks, set(marks.ids)
        wanted: dict[str, list[int]] = defaultdict(list)
        for file, line in [*_first_line(function), *marks.ids]:
            wanted[file].append(line)
        self._files = {file: _File(file, lines) for file, lines in wanted.items()}
        self.names = _short_names(list(self._files))
        self._calls = self._lines_of_callees()

    def html(self) -> str:
        if not self._files:
            return '<p class="empty">No line of your code makes an op.</p>'
        return "".join(
            f'<div role="group" aria-label="{name}"><h3>{name}</h3>{"".join(self._rows(file))}</div>'
            for file, name in ((file, escaped(name)) for file, name in self.names.items())
        )

    def _rows(self, file: str) -> Iterator[str]:
        coloured, previous = self._files[file].coloured(), None
        for number in self._files[file].shown:
            line = file, number
            own = [line] * (line in self._with_ops)
            ids = " ".join(str(self._marks.id_of(each)) for each in [*own, *sorted(self._calls.get(line, ()))])
            data = f' role="option" aria-selected="false" data-lines="{ids}"' * bool(ids)
            data += f' data-id="{self._marks.id_of(line)}"' if own else ""
            gap = " after-gap" * (previous not in (None, number - 1))
            text = coloured[number - 1] if 0 < number <= len(coloured) else "<i>The source is not available.</i>"
            place = escaped(f"{self.names[file]}:{number}")
            yield f'<div class="line{gap}" data-place="{place}"{data}><b>{number}</b><code>{text}</code></div>'
            previous = number

    def _lines_of_callees(self) -> dict[Line, set[Line]]:
        """An op has only its innermost line. So a line that names a helper also stands for all of the helper's."""
        bodies, mentions = defaultdict[str, set[Line]](set), dict[Line, set[str]]()
        for path, file in self._files.items():
            for definition in file.definitions:
                bodies[definition.name] |= {(path, line) for line in _span(definition)}
            mentions |= {(path, line): names for line, names in file.mentions.items()}

        @functools.cache
        def reached(name: str) -> set[Line]:
            names, pending = {name}, [name]
            while pending:
                more = {other for line in bodies.get(pending.pop(), ()) for other in mentions.get(line, ())} - names
                names |= more
                pending += more
            return {line for each in names for line in bodies.get(each, ())} & self._with_ops

        return {
            line: {each for name in names if name in bodies and line not in bodies[name] for each in reached(name)}
            - {line}
            for line, names in mentions.items()
        }


class _File:
    def __init__(self, path: str, lines: Iterable[int]) -> None:
        self._rows = linecache.getlines(path)
        try:
            tree = ast.parse("".join(self._rows))
        except (SyntaxError, ValueError):  # It has been edited since it was imported.
            tree = ast.Module([], [])
        wanted = set(lines)
        kept = [statement for statement in _outer_statements(tree) if not wanted.isdisjoint(_span(statement))]
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and not wanted.isdisjoint(_span(node))]
        self.shown = sorted(wanted.union(*map(_span, kept), (node.lineno for node in classes)))
        nodes = [node for statement in kept for node in ast.walk(statement)]
        self.definitions = [node for node in nodes if isinstance(node, _Definition)]
        self.mentions: defaultdict[int, set[str]] = defaultdict(set)
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            for part in (call.func, *call.args):
                if isinstance(part, ast.Name) or isinstance(part, ast.Attribute) and not _is_numpys(part):
                    self.mentions[part.lineno].add(part.id if isinstance(part, ast.Name) else part.attr)

    def coloured(self) -> list[str]:
        rows = [""]
        for kind, text in PythonLexer(stripnl=False).get_tokens("".join(self._rows)) if self._rows else ():
            style = next((style for family, style in _STYLES if kind in family), None)
            for number, piece in enumerate(map(escaped, text.split("\n"))):
                rows += [""] * (number > 0)
                rows[-1] += f'<span class="{style}">{piece}</span>' if style and piece else piece
        return rows[:-1]


def _is_numpys(attribute: ast.Attribute) -> bool:
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("np", "numpy")


def _outer_statements(node: ast.AST) -> Iterator[ast.stmt]:
    """The functions and simple statements that no function holds."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Definition) or isinstance(child, ast.stmt) and not hasattr(child, "body"):
            yield child
        else:
            yield from _outer_statements(child)


def _span(statement: ast.stmt) -> range:
    first = min(part.lineno for part in [statement, *getattr(statement, "decorator_list", [])])
    return range(first, (statement.end_lineno or first) + 1)


def _first_line(function: Any) -> list[Line]:
    """Of the jitted function itself, which is shown even if its helpers make all the ops."""
    while isinstance(function, Inlined | functools.partial):
        function = function._function if isinstance(function, Inlined) else function.func
    code = getattr(inspect.unwrap(function), "__code__", None) or getattr(type(function).__call__, "__code__", None)
    is_users = code is not None and not is_library_file(code.co_filename) and not is_own_file(code.co_filename)
    return [(code.co_filename, code.co_firstlineno)] if code and is_users else []


def _short_names(files: list[str]) -> Mapping[str, str]:
    """As few of each path's last parts as tell it from the others, so that a page can be passed on."""

    def tail(file: str, count: int) -> str:
        return os.sep.join(file.split(os.sep)[-count:])

    def shortest(file: str) -> str:
        tails = (tail(file, count) for count in range(1, file.count(os.sep) + 2))
        unique = (each for count, each in enumerate(tails, 1) if sum(tail(x, count) == each for x in files) == 1)
        return next(unique, file)

    return {file: shortest(file) for file in files}
