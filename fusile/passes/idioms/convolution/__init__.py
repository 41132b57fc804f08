"""Convolution, written as pad, window and contract."""
