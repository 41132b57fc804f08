"""ONNX graphs as NumPy formulas."""
