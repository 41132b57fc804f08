"""The Triton back end: prints the tile dialect as Triton source, for NVIDIA and AMD GPUs."""
