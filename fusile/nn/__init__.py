"""Neural networks: layers, losses and training, as formulas over NumPy and the public interface of fusile."""

from fusile.nn.calling import apply
from fusile.nn.checkpoints import load, load_metadata, load_partial, save
from fusile.nn.linear import Linear
from fusile.nn.module import Module
from fusile.nn.paths import arrays, freeze, parameters, replace, unfreeze
from fusile.nn.sequential import Sequential

__all__ = [
    "Linear",
    "Module",
    "Sequential",
    "apply",
    "arrays",
    "freeze",
    "load",
    "load_metadata",
    "load_partial",
    "parameters",
    "replace",
    "save",
    "unfreeze",
]


def __dir__() -> list[str]:
    return __all__
