"""Optimizers, schedules, clipping and weight averaging, as formulas over NumPy."""

from fusile.optim.averaging import Averaged, averaged_model
from fusile.optim.base import Optimizer
from fusile.optim.clipping import Clipped, clip_by_global_norm, global_norm
from fusile.optim.muon import Muon
from fusile.optim.rules import SGD, Adagrad, Adam, AdamW, Lion, RMSProp
from fusile.optim.schedules import (
    constant_schedule,
    cosine_schedule,
    exponential_schedule,
    linear_schedule,
    piecewise_schedule,
    step_schedule,
    warmup_schedule,
)

__all__ = [
    "Adagrad",
    "Adam",
    "AdamW",
    "Averaged",
    "Clipped",
    "Lion",
    "Muon",
    "Optimizer",
    "RMSProp",
    "SGD",
    "averaged_model",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_schedule",
    "exponential_schedule",
    "global_norm",
    "linear_schedule",
    "piecewise_schedule",
    "step_schedule",
    "warmup_schedule",
]


def __dir__() -> list[str]:
    return __all__
