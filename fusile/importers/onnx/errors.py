"""The errors of the importer."""

from __future__ import annotations

from collections.abc import Iterable

import fusile as fs
from fusile.nn.errors import BadValue, bad_value


class Unsupported(fs.Error, NotImplementedError):
    """Valid ONNX that is not built. An operator raises it with a noun phrase, such as "the mode 'x'"."""


class NeedsValues(fs.Error, ValueError):
    """A node needs, while it is traced, values that only the running program has.

    `names` are those of the graph's values, and `positions` those of the node's inputs. Whoever can make them known
    does so and tries again: a loop by unrolling, and a model by specialising on its inputs.
    """

    def __init__(self, message: str, names: Iterable[str] = (), positions: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.names, self.positions = tuple(names), tuple(positions)


class BadIndex(fs.Error, IndexError):
    """An index or an axis is out of range."""


def invalid(cause: str) -> BadValue:
    return bad_value(f"The ONNX model is not valid: {cause}.", "download or export it again.")
