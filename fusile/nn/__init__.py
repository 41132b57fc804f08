"""Neural networks: layers, losses and training, as formulas over NumPy and the public interface of fusile."""

from fusile.nn import init
from fusile.nn.activations import (
    elu,
    gelu,
    glu,
    leaky_relu,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    swiglu,
    tanh,
)
from fusile.nn.calling import apply
from fusile.nn.checkpoints import load, load_metadata, load_partial, save
from fusile.nn.dropouts import ChannelDropout, Dropout, channel_dropout, dropout
from fusile.nn.embedding import Embedding
from fusile.nn.graph.builder import GraphBuilder
from fusile.nn.graph.dense import Dense
from fusile.nn.graph.merge import Add, Average, Concatenate, Maximum, Minimum, Multiply, Subtract
from fusile.nn.graph.model import Graph
from fusile.nn.linear import Linear
from fusile.nn.losses import binary_cross_entropy, cross_entropy, huber, mae, mse
from fusile.nn.mlp import MLP, Flatten, SwiGLU
from fusile.nn.module import Module
from fusile.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm, group_norm, layer_norm, rms_norm
from fusile.nn.paths import arrays, freeze, parameters, replace, unfreeze
from fusile.nn.sequential import Sequential
from fusile.nn.spectral import SpectralNorm

__all__ = [
    "Add",
    "Average",
    "BatchNorm",
    "ChannelDropout",
    "Concatenate",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "Graph",
    "GraphBuilder",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MLP",
    "Maximum",
    "Minimum",
    "Module",
    "Multiply",
    "RMSNorm",
    "Sequential",
    "SpectralNorm",
    "Subtract",
    "SwiGLU",
    "apply",
    "arrays",
    "binary_cross_entropy",
    "channel_dropout",
    "cross_entropy",
    "dropout",
    "elu",
    "freeze",
    "gelu",
    "glu",
    "group_norm",
    "huber",
    "init",
    "layer_norm",
    "leaky_relu",
    "load",
    "load_metadata",
    "load_partial",
    "log_softmax",
    "logsumexp",
    "mae",
    "mse",
    "parameters",
    "relu",
    "replace",
    "rms_norm",
    "save",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "swiglu",
    "tanh",
    "unfreeze",
]


def __dir__() -> list[str]:
    return __all__
