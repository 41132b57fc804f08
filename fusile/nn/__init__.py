"""Neural networks: layers, losses and training, as formulas over NumPy and the public interface of fusile."""

from fusile.nn.calling import apply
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
    "parameters",
    "replace",
    "unfreeze",
]


def __dir__() -> list[str]:
    return __all__
