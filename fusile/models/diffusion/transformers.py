"""Transformers over patches that take a time and a label."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.diffusion.inputs import batch_for, for_each, sample_shape
from fusile.models.diffusion.patches import from_patches, position_table, to_patches
from fusile.nn.checks import layer_error, whole
from fusile.nn.diffusion_blocks import EPS
from fusile.nn.errors import bad_value
from fusile.nn.module import Array


class _PatchTransformer(nn.Module):
    """Patches are projected to tokens and given fixed positions. The output starts as zeros.

    The condition is the embedding of the time plus that of the label. The label `classes` stands for none.
    """

    buffers = ("positions",)
    _block: ClassVar[Callable[..., nn.Module]]
    _norm: ClassVar[Callable[..., nn.Module]]
    patch_embedding: nn.Linear
    positions: Array
    time_embedding: nn.TimeEmbedding
    label_embedding: nn.Embedding | None
    blocks: tuple[nn.Module, ...]
    norm: nn.Module
    head: nn.Linear
    shape: tuple[int, ...]
    patch_size: int
    classes: int | None

    def __init__(
        self,
        shape: Sequence[int],
        patch_size: int,
        width: int,
        depth: int,
        heads: int,
        *,
        mlp_ratio: float = 4,
        classes: int | None = None,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        self.shape, self.patch_size = sample_shape(shape), whole("patch_size", patch_size)
        self.classes = None if classes is None else whole("classes", classes)
        channels, *sides = self.shape
        if any(side % patch_size for side in sides):
            raise bad_value(f"`patch_size` must divide each of the sides {tuple(sides)}, but is {patch_size}.")
        width, features = whole("width", width, max(1, 2 * len(sides))), channels * patch_size ** len(sides)
        patches, times, labels, head, *keys = fs.random.split(key, 4 + whole("depth", depth))

        self.patch_embedding = nn.Linear(features, width, dtype=dtype, key=patches)
        self.positions = position_table([side // patch_size for side in sides], width).astype(dtype)
        self.time_embedding = nn.TimeEmbedding(width, dtype=dtype, key=times)
        self.label_embedding = None if classes is None else nn.Embedding(classes + 1, width, dtype=dtype, key=labels)
        self.blocks = tuple(type(self)._block(width, heads, mlp_ratio=mlp_ratio, dtype=dtype, key=own) for own in keys)
        self.norm = type(self)._norm(width, eps=EPS, dtype=dtype)
        self.head = fs.tree.map(np.zeros_like, nn.Linear(width, features, dtype=dtype, key=head))

    def __call__(self, x: Array, t: Any, labels: Array | None = None, key: Array | None = None) -> Array:
        """x and the result have the shape (batch, *shape). t and the labels are scalars, or have the shape (batch,)."""
        x = batch_for(self, x)
        condition = self.time_embedding(for_each(self, "t", t, x))
        if self.label_embedding is not None:
            labels = self.classes if labels is None else labels
            condition = condition + self.label_embedding(for_each(self, "labels", labels, x))
        elif labels is not None:
            raise layer_error(self, "has no use for `labels`.", "build it with classes=.")
        tokens = self.patch_embedding(to_patches(x, self.patch_size))
        tokens = self._transform(tokens + self.positions.astype(tokens.dtype), condition)
        return from_patches(self.head(tokens), self.patch_size, self.shape)

    def _transform(self, tokens: Array, condition: Array) -> Array:
        raise NotImplementedError


class DiT(_PatchTransformer):
    """y = head(AdaLN(blocks(patches(x) + positions, c), c)), for DiT blocks and the condition c of the time and label.

    x and y have the shape (batch, *shape): the channels, then any number of sides. From "Scalable Diffusion Models
    with Transformers", with no learned variance.
    """

    _block, _norm = nn.DiTBlock, nn.AdaLN

    def _transform(self, tokens: Array, condition: Array) -> Array:
        for block in self.blocks:
            tokens = block(tokens, condition)
        return self.norm(tokens, condition)


class JiT(_PatchTransformer):
    """y = head(layer_norm(blocks(patches(x) + positions + c))), for pre-norm blocks and the condition c of a `DiT`.

    It is a plain vision transformer on pixels, after "Back to Basics: Let Denoising Generative Models Denoise". Where
    that modulates each block, this adds the condition once to the tokens. Let it predict the data if a patch holds
    more numbers than `width`, since noise would not fit through. x and y have the shape (batch, *shape).
    """

    _block, _norm = nn.JiTBlock, nn.LayerNorm

    def _transform(self, tokens: Array, condition: Array) -> Array:
        tokens = tokens + condition[..., None, :]
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens)
