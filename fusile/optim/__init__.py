"""Optimizers, schedules, clipping and weight averaging, as formulas over NumPy."""

from fusile.optim.base import Optimizer
from fusile.optim.rules import SGD, Adagrad, Adam, AdamW, Lion, RMSProp

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Lion", "Optimizer", "RMSProp"]


def __dir__() -> list[str]:
    return __all__
