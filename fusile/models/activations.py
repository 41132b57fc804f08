"""Activations, by the names that configs give them."""

from __future__ import annotations

from typing import Literal

import numpy as np

from fusile import nn
from fusile.nn.module import Array

Activation = Literal[
    "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_accurate", "quick_gelu",
    "relu", "relu2", "relu6", "leaky_relu", "silu", "swish", "mish", "sigmoid", "tanh", "linear",
]  # fmt: skip


def activate(name: Activation, x: Array) -> Array:
    match name:
        case "gelu" | "gelu_python":
            return nn.gelu(x)
        case "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_accurate":
            return nn.gelu(x, "tanh")
        case "quick_gelu":
            return x * nn.sigmoid(1.702 * x)
        case "relu":
            return nn.relu(x)
        case "relu2":
            return np.square(nn.relu(x))
        case "relu6":
            return np.minimum(6, nn.relu(x))
        case "leaky_relu":
            return nn.leaky_relu(x)
        case "silu" | "swish":
            return nn.silu(x)
        case "mish":
            return x * nn.tanh(nn.softplus(x))
        case "sigmoid":
            return nn.sigmoid(x)
        case "tanh":
            return nn.tanh(x)
        case "linear":
            return x
