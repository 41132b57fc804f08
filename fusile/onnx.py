"""Running ONNX models."""

from fusile.importers.onnx.model import Model, load

__all__ = ["Model", "load"]
