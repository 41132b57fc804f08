"""The errors of the layers above the compiler. Each is an `fs.Error`, and of the class that Python would raise."""

from __future__ import annotations

import dataclasses

import fusile as fs


class BadValue(fs.Error, ValueError):
    """An argument, a shape or a file's contents cannot be used."""


class BadType(fs.Error, TypeError):
    """An argument is of the wrong kind."""


class FrozenError(fs.Error, dataclasses.FrozenInstanceError):
    """An assignment to a module."""


def bad_value(cause: str, fix: str | None = None) -> BadValue:
    return BadValue(cause + (f"\nFix: {fix}" if fix else ""))


def bad_type(cause: str, fix: str | None = None) -> BadType:
    return BadType(cause + (f"\nFix: {fix}" if fix else ""))
