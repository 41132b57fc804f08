"""Whole architectures, their published weights, and text generation."""

__all__: list[str] = []


def __dir__() -> list[str]:
    return __all__
