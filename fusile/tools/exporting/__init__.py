"""Ahead-of-time C libraries."""
