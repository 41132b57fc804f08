"""Numbers for the user's lines, and for the sets of them that a row of a stage may stand for."""

from __future__ import annotations

from typing import TypeAlias

Line: TypeAlias = tuple[str, int]


class Marks:
    """A mark is a small integer, so it can pass through any compiler as a line number. 0 stands for no line."""

    def __init__(self) -> None:
        self.ids: dict[Line, int] = {}
        """The page's number for each line."""
        self.lines: list[set[int]] = [set()]
        """Of each mark."""
        self._marks: dict[tuple[str, Line], int] = {}

    def id_of(self, line: Line) -> int:
        return self.ids.setdefault(line, len(self.ids))

    def of(self, line: Line | None, kernel: str = "") -> int:
        """Each kernel has marks of its own, since its code may also serve an equal kernel from other lines."""
        if line is None:
            return 0
        if (kernel, line) not in self._marks:
            self._marks[kernel, line] = len(self.lines)
            self.lines.append({self.id_of(line)})
        return self._marks[kernel, line]

    def share(self, mark: int, line: Line | None) -> None:
        if mark and line:
            self.lines[mark].add(self.id_of(line))
