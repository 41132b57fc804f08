"""fusile beside NumPy, PyTorch and JAX. Run it with `make bench` or `python -m benchmarks --help`."""
