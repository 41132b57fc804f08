"""Published models, beside transformers on PyTorch and ONNX Runtime."""
