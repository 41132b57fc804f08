"""Data for training: small generated sets, readers of CSV and IDX files, splitting and standardising."""

from fusile.data.generated import blobs, circles, moons, ring, shapes, sine, spirals, xor
from fusile.data.idx import read_idx
from fusile.data.preparing import Standardizer, split
from fusile.data.table import Table, read_csv

__all__ = [
    "Standardizer",
    "Table",
    "blobs",
    "circles",
    "moons",
    "read_csv",
    "read_idx",
    "ring",
    "shapes",
    "sine",
    "spirals",
    "split",
    "xor",
]


def __dir__() -> list[str]:
    return __all__
