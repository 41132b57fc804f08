"""NeuralScript networks as modules."""

from fusile.importers.ns.loading import load
from fusile.importers.ns.model import Model

__all__ = ["Model", "load"]
