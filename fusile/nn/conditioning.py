"""Telling a network the class of each sample."""

from __future__ import annotations

import numpy as np

import fusile as fs
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array


def conditioned(x: Array, labels: Array | None, classes: int | None) -> Array:
    """`x` of shape (batch, channels, ...) with the one-hot label appended: (batch, channels + classes, ...).

    `labels` is integers of shape (batch,), or one for all. They become features of a matrix, and constant planes of an
    image. With no `classes` and no `labels` this is `x`, so one formula serves a model with and without them.
    """
    if classes is None:
        if labels is not None:
            raise bad_value("`labels` were given, but `classes` is None.", "build with classes=, or pass no labels.")
        return x
    classes = whole("classes", classes)
    if labels is None:
        raise bad_value(f"There are {classes} `classes`, but no `labels`.", "pass an integer label for each sample.")
    x, labels = as_array("x", x), checked_labels(labels, classes)
    if x.ndim < 2 or labels.ndim and labels.shape != x.shape[:1]:
        cause = f"`labels` of shape {labels.shape} cannot be appended to `x` of shape {x.shape}."
        raise bad_value(cause, "pass `x` as (batch, features) or (batch, channels, ...), and `labels` as (batch,).")
    hot = (labels[..., None] == np.arange(classes)).astype(x.dtype)
    planes = np.broadcast_to(hot[(..., *[None] * (x.ndim - 2))], (x.shape[0], classes, *x.shape[2:]))
    return np.concatenate([x, planes], axis=1)


def checked_labels(labels: Array, classes: int) -> Array:
    labels = as_array("labels", labels)
    if labels.dtype.kind not in "iu":
        raise bad_type(f"`labels` has the dtype {labels.dtype}.", "pass integers, not one-hot rows.")
    cause = f"`labels` must be from 0 to {classes - 1}, but one is {{}}."
    fs.require((labels >= 0) & (labels < classes), cause, labels)
    return labels
