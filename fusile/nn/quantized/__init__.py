"""Weights in few bits. Each format is a NumPy formula, which the compiler fuses into the product that reads it."""
