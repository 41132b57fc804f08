"""fusile compiles plain NumPy code to fused native kernels."""
