"""docs/numpy.md lists exactly what is implemented."""

import functools
import re
from pathlib import Path

import numpy as np
import scipy.special

from fusile.frontend.arrays.dispatch import ATTRIBUTES, FUNCTIONS, METHODS
from fusile.frontend.numpy import lookup

PAGE = (Path(__file__).parents[3] / "docs" / "numpy.md").read_text()


def listed(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [row.split("|")[2] for row in section.splitlines() if row.startswith("|")]
    return set(re.findall(r"`([\w.]+)`", " ".join(rows)))


def resolved(name):
    member = functools.reduce(getattr, name.split("."), np)
    return member if callable(member) else type(member).__getitem__


def test_functions_and_ufuncs():
    ufuncs = {f for f in vars(np).values() if isinstance(f, np.ufunc) and lookup(f)}
    assert set(map(resolved, listed("Functions"))) == (set(FUNCTIONS) | ufuncs) - {
        np.shares_memory,
        np.may_share_memory,
    }


def test_methods_and_attributes():
    registered = {name for name in [*METHODS, *ATTRIBUTES] if not name.startswith("_")}
    assert listed("Arrays") == registered | {"shape", "ndim", "size", "dtype"}


def test_scipy():
    assert listed("SciPy") == {name for name in scipy.special.__all__ if lookup(getattr(scipy.special, name))}
