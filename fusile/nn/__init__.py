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
from fusile.nn.adapters.attaching import attach_lora, merge_lora
from fusile.nn.adapters.files import load_lora, save_lora
from fusile.nn.adapters.layers import LoRA
from fusile.nn.attention import attention
from fusile.nn.caches import KVCache, LatentCache
from fusile.nn.calling import apply
from fusile.nn.cells import GRUCell, LSTMCell, RNNCell, SLSTMCell
from fusile.nn.checkpoints import load, load_metadata, load_partial, save
from fusile.nn.codebook import VectorQuantizer
from fusile.nn.conditioning import conditioned
from fusile.nn.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from fusile.nn.convolution_layers import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from fusile.nn.delta_net import DeltaNetState, GatedDeltaNet, gated_delta_rule
from fusile.nn.diffusion_blocks import AdaLN, AdaLNZero, DiTBlock, JiTBlock
from fusile.nn.dropouts import ChannelDropout, Dropout, channel_dropout, dropout
from fusile.nn.embedding import Embedding
from fusile.nn.experts import MixtureOfExperts
from fusile.nn.folding import fold_batch_norm
from fusile.nn.gated_attention import GatedAttention
from fusile.nn.graph.builder import GraphBuilder
from fusile.nn.graph.dense import Dense
from fusile.nn.graph.merge import Add, Average, Concatenate, Maximum, Minimum, Multiply, Subtract
from fusile.nn.graph.model import Graph
from fusile.nn.latent_attention import MultiHeadLatentAttention
from fusile.nn.linear import Linear
from fusile.nn.linear_attention import LinearAttention, LinearAttentionState, linear_attention
from fusile.nn.losses import binary_cross_entropy, cross_entropy, huber, mae, mse
from fusile.nn.mlp import MLP, Flatten, SwiGLU, Unflatten
from fusile.nn.module import Module
from fusile.nn.multi_head import MultiHeadAttention
from fusile.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm, group_norm, layer_norm, rms_norm
from fusile.nn.paths import arrays, freeze, parameters, replace, unfreeze
from fusile.nn.pooling import (
    avg_pool1d,
    avg_pool2d,
    global_avg_pool1d,
    global_avg_pool2d,
    global_max_pool1d,
    global_max_pool2d,
    max_pool1d,
    max_pool2d,
)
from fusile.nn.pooling_layers import (
    AvgPool1d,
    AvgPool2d,
    GlobalAvgPool1d,
    GlobalAvgPool2d,
    GlobalMaxPool1d,
    GlobalMaxPool2d,
    MaxPool1d,
    MaxPool2d,
)
from fusile.nn.quantized.converting import quantize
from fusile.nn.quantized.matrix import QuantizedMatrix
from fusile.nn.recurrent import GRU, LSTM, RNN, SLSTM
from fusile.nn.residual import ResidualBlock
from fusile.nn.resizing import Resize, resize
from fusile.nn.rotary import rotary
from fusile.nn.sequential import Sequential
from fusile.nn.sparse import CSCMatrix, CSRMatrix
from fusile.nn.spectral import SpectralNorm
from fusile.nn.state_space import Mamba, MambaState, selective_scan
from fusile.nn.time_embedding import TimeEmbedding, sinusoidal_embedding
from fusile.nn.training import History, LossScale, Trainer, TrainingState, accuracy, descend, evaluate, fit, predict
from fusile.nn.window_attention import ShiftedWindowAttention

__all__ = [
    "AdaLN",
    "AdaLNZero",
    "Add",
    "Average",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "CSCMatrix",
    "CSRMatrix",
    "ChannelDropout",
    "Concatenate",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "DeltaNetState",
    "Dense",
    "DiTBlock",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRU",
    "GRUCell",
    "GatedAttention",
    "GatedDeltaNet",
    "GlobalAvgPool1d",
    "GlobalAvgPool2d",
    "GlobalMaxPool1d",
    "GlobalMaxPool2d",
    "Graph",
    "GraphBuilder",
    "GroupNorm",
    "History",
    "JiTBlock",
    "KVCache",
    "LSTM",
    "LSTMCell",
    "LatentCache",
    "LayerNorm",
    "Linear",
    "LinearAttention",
    "LinearAttentionState",
    "LoRA",
    "LossScale",
    "MLP",
    "Mamba",
    "MambaState",
    "MaxPool1d",
    "MaxPool2d",
    "Maximum",
    "Minimum",
    "MixtureOfExperts",
    "Module",
    "MultiHeadAttention",
    "MultiHeadLatentAttention",
    "Multiply",
    "QuantizedMatrix",
    "RMSNorm",
    "RNN",
    "RNNCell",
    "ResidualBlock",
    "Resize",
    "SLSTM",
    "SLSTMCell",
    "Sequential",
    "ShiftedWindowAttention",
    "SpectralNorm",
    "Subtract",
    "SwiGLU",
    "TimeEmbedding",
    "Trainer",
    "TrainingState",
    "Unflatten",
    "VectorQuantizer",
    "accuracy",
    "apply",
    "arrays",
    "attach_lora",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "binary_cross_entropy",
    "channel_dropout",
    "conditioned",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "descend",
    "dropout",
    "elu",
    "evaluate",
    "fit",
    "fold_batch_norm",
    "freeze",
    "gated_delta_rule",
    "gelu",
    "global_avg_pool1d",
    "global_avg_pool2d",
    "global_max_pool1d",
    "global_max_pool2d",
    "glu",
    "group_norm",
    "huber",
    "init",
    "layer_norm",
    "leaky_relu",
    "linear_attention",
    "load",
    "load_lora",
    "load_metadata",
    "load_partial",
    "log_softmax",
    "logsumexp",
    "mae",
    "max_pool1d",
    "max_pool2d",
    "merge_lora",
    "mse",
    "parameters",
    "predict",
    "quantize",
    "relu",
    "replace",
    "resize",
    "rms_norm",
    "rotary",
    "save",
    "save_lora",
    "selective_scan",
    "sigmoid",
    "silu",
    "sinusoidal_embedding",
    "softmax",
    "softplus",
    "swiglu",
    "tanh",
    "unfreeze",
]


def __dir__() -> list[str]:
    return __all__
