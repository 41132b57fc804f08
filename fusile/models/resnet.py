"""ResNet: stages of convolutions with batch norms, in blocks that each add to their input."""

from __future__ import annotations

import math
from typing import ClassVar, Literal

import numpy as np

from fusile import nn
from fusile.models.activations import Activation, activate
from fusile.models.architecture import Architecture
from fusile.models.configs import Depth, Size
from fusile.models.labels import Labelled
from fusile.models.weights import Weights
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, widened
from fusile.nn.module import Array, assembled
from fusile.nn.paths import is_float

_NARROWING = 4
"""How many times fewer channels a bottleneck has inside."""


class ResNetConfig(Labelled):
    """The options of a ResNet. The defaults are those of ResNet-50."""

    _ignored = ("stage_names", "out_features", "out_indices")  # What a backbone returns.
    initializer_range: ClassVar[float] = 0.01
    """The spread of a fresh head. Each convolution has its own."""

    num_channels: Size = 3
    embedding_size: Size = 64
    hidden_sizes: tuple[Size, ...] = (256, 512, 1024, 2048)
    depths: tuple[Depth, ...] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Activation = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.depths) != len(self.hidden_sizes) or not self.depths:
            sizes = f"{list(self.depths)} and {list(self.hidden_sizes)}"
            raise bad_value(f"`depths` and `hidden_sizes` must each have one number for each stage, but are {sizes}.")
        if self.layer_type == "bottleneck" and min(self.hidden_sizes) < _NARROWING:
            raise bad_value(f"A bottleneck needs `hidden_sizes` of {_NARROWING} or more, not {min(self.hidden_sizes)}.")


class Layer(nn.Module):
    """A convolution that keeps the size but for its stride, a batch norm, and an activation."""

    normalized_by = {"convolution": "normalization"}
    convolution: nn.Conv2d
    normalization: nn.BatchNorm
    activation: Activation

    def __init__(
        self, weights: Weights, name: str, inputs: int, outputs: int, size: int, stride: int, activation: Activation
    ) -> None:
        std = math.sqrt(2 / outputs) / size
        weight = weights.take(f"{name}.convolution.weight", (outputs, inputs, size, size), std=std)
        window = {"stride": (stride, stride), "padding": (size // 2, size // 2), "dilation": (1, 1)}
        self.convolution = assembled(nn.Conv2d, weight=weight, bias=None, **window, groups=1)
        self.normalization = _batch_norm(weights, f"{name}.normalization", outputs)
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        return activate(self.activation, self.normalization(self.convolution(x)))


def _batch_norm(weights: Weights, name: str, channels: int) -> nn.BatchNorm:
    weights.tensors.pop(f"{name}.num_batches_tracked", None)
    fills = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
    arrays = {part: weights.take(f"{name}.{part}", (channels,), fill=fill) for part, fill in fills.items()}
    statistics = {part: widened(arrays[part])[0] for part in nn.BatchNorm.buffers}
    return assembled(nn.BatchNorm, **arrays | statistics, eps=1e-5, momentum=0.1)


class Block(nn.Module):
    shortcut: Layer | None
    """None where the input has the result's shape already."""
    layer: nn.Sequential
    activation: Activation

    def __init__(
        self, config: ResNetConfig, weights: Weights, name: str, inputs: int, outputs: int, stride: int
    ) -> None:
        self.shortcut = None
        if inputs != outputs or stride != 1:
            self.shortcut = Layer(weights, f"{name}.shortcut", inputs, outputs, 1, stride, "linear")
        if config.layer_type == "basic":
            shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        else:
            inner = outputs // _NARROWING
            first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            shapes = [(inputs, inner, 1, first), (inner, inner, 3, second), (inner, outputs, 1, 1)]
        # Inside a block transformers always uses ReLU, whatever `hidden_act` says.
        self.layer = nn.Sequential(
            [
                Layer(weights, f"{name}.layer.{number}", *shape, "relu" if number < len(shapes) - 1 else "linear")
                for number, shape in enumerate(shapes)
            ]
        )
        self.activation = config.hidden_act

    def __call__(self, x: Array) -> Array:
        return activate(self.activation, self.layer(x) + (x if self.shortcut is None else self.shortcut(x)))


class Stage(nn.Module):
    layers: nn.Sequential

    def __init__(self, config: ResNetConfig, weights: Weights, name: str, number: int) -> None:
        inputs, outputs = (config.embedding_size, *config.hidden_sizes)[number : number + 2]
        stride = 2 if number or config.downsample_in_first_stage else 1
        shapes = [(inputs, outputs, stride), *[(outputs, outputs, 1)] * (config.depths[number] - 1)]
        self.layers = nn.Sequential([Block(config, weights, f"{name}.layers.{n}", *x) for n, x in enumerate(shapes)])

    def __call__(self, x: Array) -> Array:
        return self.layers(x)


class Stem(nn.Module):
    embedder: Layer

    def __init__(self, config: ResNetConfig, weights: Weights, name: str) -> None:
        channels = config.num_channels, config.embedding_size
        self.embedder = Layer(weights, f"{name}.embedder", *channels, 7, 2, config.hidden_act)

    def __call__(self, x: Array) -> Array:
        return nn.max_pool2d(self.embedder(x), 3, stride=2, padding=1)


class ResNet(Architecture, init=False):
    """Maps pixels of shape (batch, channels, height, width) to the last stage's features, in the same layout.

    `ResNet(config, key=key)` has random weights.
    """

    _config_type = ResNetConfig
    config: ResNetConfig
    embedder: Stem
    encoder: dict[str, nn.Sequential]

    def _build(self, weights: Weights) -> None:
        config = self.config
        prefix, stages = weights.prefix("resnet."), range(len(config.depths))
        self.embedder = Stem(config, weights, f"{prefix}embedder")
        self.encoder = {
            "stages": nn.Sequential([Stage(config, weights, f"{prefix}encoder.stages.{n}", n) for n in stages])
        }

    def __call__(self, pixels: Array, key: Array | None = None) -> Array:
        """`fs.nn.apply` runs the batch norms on the batch's own statistics."""
        x, channels = as_array("pixels", pixels), self.config.num_channels
        if not is_float(x):
            cause = f"`pixels` must be floats, but has the dtype {x.dtype}."
            raise bad_type(cause, "scale and normalise them as the model's preprocessor_config.json says.")
        if x.ndim != 4 or x.shape[1] != channels:
            is_last = x.ndim > 2 and x.shape[-1] == channels
            fix = "pass np.moveaxis(pixels, -1, -3)." if is_last else "pass pixels[None]." if x.ndim == 3 else None
            raise bad_value(f"`pixels` must have the shape (batch, {channels}, height, width), but has {x.shape}.", fix)
        dtype = np.promote_types(self.embedder.embedder.convolution.weight.dtype, np.float32)
        return self.encoder["stages"](self.embedder(x.astype(dtype, copy=False)))

    def pool(self, features: Array) -> Array:
        """Each channel's mean, in the shape (batch, channels)."""
        return nn.global_avg_pool2d(features)


class ResNetForImageClassification(Architecture, init=False):
    """Maps pixels to logits of shape (batch, num_labels). With no labels, it gives the pooled features."""

    _config_type = ResNetConfig
    config: ResNetConfig
    resnet: ResNet
    classifier: nn.Sequential

    def _build(self, weights: Weights) -> None:
        config = self.config
        self.resnet = ResNet(config, weights)
        head = [weights.linear("classifier.1", config.hidden_sizes[-1], config.num_labels)] if config.num_labels else []
        self.classifier = nn.Sequential(nn.GlobalAvgPool2d(), *head)

    def __call__(self, pixels: Array, key: Array | None = None) -> Array:
        return self.classifier(self.resnet(pixels))
