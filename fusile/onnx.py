"""Running ONNX models."""

__all__: list[str] = []
