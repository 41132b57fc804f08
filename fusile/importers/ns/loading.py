"""From a .ns file to a model with its first weights."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np

import fusile as fs
from fusile import nn
from fusile.importers.ns.checked import Embedding, Layer, Network
from fusile.importers.ns.checker import check
from fusile.importers.ns.definition import Definition
from fusile.importers.ns.model import Model
from fusile.importers.ns.parser import parse
from fusile.nn.errors import bad_type, bad_value, file_error
from fusile.nn.module import Array
from fusile.nn.tensor_files import Location


def load(path: Location, network: str | None = None, *, key: Array | None = None, fp16: bool = False) -> Model:
    """The network of a .ns file as a module. `network` names one of several.

    `key` draws the first weights, and is `fs.random.key(0)` unless given. With `fp16` it computes in half precision,
    over weights that stay float32.
    """
    return initialised(define(read(path), network, path), key, fp16)


def initialised(definition: Definition, key: Array | None, fp16: bool) -> Model:
    layers, mixture = definition.network.layers.values(), definition.mixture
    shapes = [(layer, name, shape) for layer in layers for name, shape in layer.weights.items()]
    keys = fs.random.split(fs.random.key(0) if key is None else key, len(shapes))
    try:
        weights = OrderedDict((name, _drawn(layer, shape, own)) for (layer, name, shape), own in zip(shapes, keys))
    except MemoryError:
        raise bad_value(f"The weights of {definition.network.name} do not fit in memory.") from None
    alive = np.arange(mixture.num_experts) < mixture.initial_experts if mixture else None
    return Model(definition, weights, alive, bool(fp16))


def read(path: Location) -> Mapping[str, Network]:
    """Every network of a file, checked."""
    if not isinstance(path, str | os.PathLike):
        raise bad_type(f"The path of a .ns file must be a string or a Path, but is a {type(path).__name__}.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            source = file.read()
    except (OSError, ValueError) as error:
        raise file_error(f"read {path}", error) from None
    return check(parse(source))


def define(networks: Mapping[str, Network], name: str | None, path: Location) -> Definition:
    """The network of that name, or the only one."""
    if name is None and len(networks) == 1:
        (name,) = networks
    if not isinstance(name, str) or name not in networks:
        cause = f"{path} has several networks" if name is None else f"{path} has no network {name!r}"
        raise bad_value(f"{cause}.", f"name one of {', '.join(networks)}, with --network or `network=`.")
    return Definition(networks[name], os.path.expanduser(path))


def _drawn(layer: Layer, shape: tuple[int, ...], key: Array) -> Array:
    """As the layers of `fs.nn` start."""
    if isinstance(layer, Embedding):
        return nn.init.normal(key, shape)
    return nn.init.uniform(key, shape, -(shape[-2] ** -0.5), shape[-2] ** -0.5)
