"""A network that has passed the checker: no aliases, no optional spellings, and methods as flat lists of steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fusile.importers.ns.syntax import Position

Shape = tuple[int | None, ...]
"""None is a size that only the run decides."""

ACTIVATIONS = ("identity", "relu", "leaky_relu", "gelu", "sigmoid", "tanh", "silu", "softmax")
LEAKY_SLOPE = 0.01
DROPOUT_RATE = 0.1


@dataclass(frozen=True)
class Type:
    shape: Shape
    dtype: str = "float32"
    """NumPy's name for it."""


@dataclass(frozen=True)
class Layer:
    name: str

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each weight, in the order in which they are stored."""
        return {}


@dataclass(frozen=True)
class Dense(Layer):
    """[..., in_features] -> [..., out_features]"""

    in_features: int
    out_features: int
    activation: str = "identity"
    """One of `ACTIVATIONS`."""

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}_w": (self.in_features, self.out_features)}


@dataclass(frozen=True)
class Dropout(Layer):
    rate: float
    """In [0, 1)."""


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalises the last axis."""

    d_model: int | None = None


@dataclass(frozen=True)
class Embedding(Layer):
    """[...] -> [..., d_model]"""

    vocab_size: int
    d_model: int

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}_w": (self.vocab_size, self.d_model)}


@dataclass(frozen=True)
class Attention(Layer):
    """[..., positions, d_model] -> the same"""

    d_model: int
    num_heads: int = 1
    causal: bool = False

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}_{part}_w": (self.d_model, self.d_model) for part in "qkvo"}


@dataclass(frozen=True)
class MoE(Layer):
    """[..., d_model] -> the same"""

    d_model: int
    num_experts: int
    ffn_dim: int
    initial_experts: int

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{self.name}_g_w": (self.d_model, self.num_experts),
            f"{self.name}_e1_w": (self.num_experts, self.d_model, self.ffn_dim),
            f"{self.name}_e2_w": (self.num_experts, self.ffn_dim, self.d_model),
        }


@dataclass(frozen=True)
class Step:
    """One operation. Axes are never negative; nor are bounds and indices, which count from the start.

    op                   operands      constants
    number               -             (value,), a float
    weight               -             (the weight's name,)
    layer                x             (the layer's name,)
    forward              its arguments
    + - * /              a, b                               equal shapes, or one is a scalar
    @                    a, b                               two matrices
    negate, transpose    x                                  transpose swaps the last two axes
    identity, relu, gelu, sigmoid, tanh, silu    x
    leaky_relu           x             (slope,)
    softmax              x             (axis,)
    dropout              x             (rate,)              active only in `train`
    cross_entropy        logits, one_hot                    the mean over rows
    concat               a, b, ...     (axis,)
    reshape              x             the sizes            at most one is -1
    slice                x             (axis, start, stop)
    index                x             (axis, i, ...)       keeps the axis, as `np.take` does with a list
    scatter              x, update     (axis, i, ...)       a copy of x with `update` at those indices
    """

    op: str
    operands: tuple[int, ...]
    """Numbers of values: a method's parameters come first, and then the result of each step."""
    constants: tuple[int | float | str, ...]
    shape: Shape
    at: Position


@dataclass(frozen=True)
class Method:
    parameters: Mapping[str, Type]
    """At least one. A `Dynamic` size that the body can only accept at one value has that value here."""
    steps: tuple[Step, ...]
    result: int
    """The number of the value that is returned."""
    at: Position


@dataclass(frozen=True)
class Network:
    name: str
    input: Type
    """The type of `forward`'s first parameter."""
    output: Type
    layers: Mapping[str, Layer]
    """In the order of definition."""
    forward: Method
    train: Method | None

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every weight, in the order in which they are stored."""
        return {name: shape for layer in self.layers.values() for name, shape in layer.weights.items()}
