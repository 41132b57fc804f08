"""Collecting layers and their calls, and checking them all at once."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile.nn.embedding import Embedding
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.graph.dense import Dense
from fusile.nn.graph.merge import Merge
from fusile.nn.graph.model import Graph
from fusile.nn.graph.nodes import Node, arguments, kind_of
from fusile.nn.graph.shapes import Type, result_of
from fusile.nn.paths import is_float
from fusile.nn.sequential import Sequential


class _Position(int):
    """A position that knows which list it is in, so that another builder's node, or a layer's id, is no node here."""

    among: list[Any]


class _Input(NamedTuple):
    shape: Any
    dtype: Any


class _Call(NamedTuple):
    layer: Any
    reads: tuple[Any, ...]


class GraphBuilder:
    """A list of layers, and a list of nodes: the inputs, and the calls of those layers. Only `build` can fail.

    A node and a layer's id are positions in these lists. `seed` decides the first weights of the layers that `build`
    sizes.
    """

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._layers: list[Any] = []
        self._nodes: list[_Input | _Call] = []

    def input(self, shape: Sequence[int | None], dtype: Any = np.float32) -> int:
        """The node of a new input. None marks a free size. `dtype` is what layers are tried on: nothing is cast."""
        return _append(self._nodes, _Input(tuple(shape) if isinstance(shape, list) else shape, dtype))

    def layer(self, layer: Callable[..., Any]) -> int:
        """Store a module or a function, and return its id."""
        return _append(self._layers, layer)

    def apply(self, id: int, nodes: int | Sequence[int]) -> int:
        """The node of a call of that layer. All calls of one id share its weights."""
        return _append(self._nodes, _Call(id, _listed(nodes)))

    def add(self, layer: Callable[..., Any], nodes: int | Sequence[int]) -> int:
        """Store a layer and call it."""
        return self.apply(self.layer(layer), nodes)

    def build(self, outputs: int | Sequence[int]) -> Graph:
        """Check the wiring, infer every shape, and size each `Dense` from its first use. The builder stays as it is."""
        wanted = _listed(outputs)
        self._check_wiring(wanted)
        key, layers = fs.random.key(self._seed), list(self._layers)
        for position, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise bad_type(f"Layer {position} is {layer!r}.", "pass a module or a function.")
        nodes: list[Node] = []
        types: list[Any] = []
        for position, entry in enumerate(self._nodes):
            if isinstance(entry, _Input):
                types.append(_input_type(position, entry))
                nodes.append(Node(None, (), False, types[-1].shape))
                continue
            id, reads = int(entry.layer), tuple(map(int, entry.reads))
            read = [types[node] for node in reads]
            try:
                is_packed = _is_packed(layers[id], len(read))
                if isinstance(layers[id], Dense) and layers[id].kernel is None and isinstance(read[0], Type):
                    layers[id] = layers[id]._sized(read[0].shape, fs.random.fold_in(key, id))
                result = result_of(layers[id], arguments(read, is_packed))
            except Exception as error:
                heading = f"Node {position} cannot call layer {id} ({kind_of(layers[id])}) on {_shapes(read)}."
                message = f"{heading}{_first_use(id, nodes, types)}\n{error}"
                raise bad_value(message + _dtype_hint(layers[id], read)) from error
            types.append(result)
            shape = result.shape if isinstance(result, Type) else [part.shape for part in result]
            nodes.append(Node(id, reads, is_packed, shape))
        for output in wanted:
            if not isinstance(types[output], Type):
                fix = "take each from it with a layer such as operator.itemgetter(0)."
                raise bad_value(f"The output at node {output} is a tuple of {len(types[output])} arrays.", fix)
        return Graph(tuple(layers), tuple(nodes), tuple(map(int, wanted)))

    def _check_wiring(self, outputs: tuple[Any, ...]) -> None:
        nodes = self._nodes
        if not nodes:
            raise bad_value("The builder is empty.", "add an input, and the layers that read it.")
        if not outputs:
            raise bad_value("The graph has no outputs.", "pass one or more nodes to `build`.")
        use_node = "pass a node that this builder's `input`, `apply` or `add` returned."
        for output in outputs:
            if not _is_among(output, nodes):
                raise bad_value(f"The output {output!r} is an unknown node.", use_node)
        calls = {position: node for position, node in enumerate(nodes) if isinstance(node, _Call)}
        for position, call in calls.items():
            for read in call.reads:
                if not _is_among(read, nodes):
                    raise bad_value(f"Node {position} reads {read!r}, an unknown node.", use_node)
                if read >= position:
                    cause = f"Node {position} reads {'itself' if read == position else f'the later node {read}'}."
                    raise bad_value(cause, "add a node before those that read it.")
            if not _is_among(call.layer, self._layers):
                fix = "give `apply` an id that this builder's `layer` returned, or give the layer itself to `add`."
                raise bad_value(f"Node {position} calls {call.layer!r}, an unknown layer.", fix)
        if len(calls) == len(nodes):
            raise bad_value("The graph has no input.", "add one with `input(shape)`.")
        needed = set(outputs)
        for position, call in reversed(calls.items()):
            if position in needed:
                needed.update(call.reads)
        for position in range(len(nodes)):
            if position not in needed:
                kind = kind_of(self._layers[calls[position].layer]) if position in calls else "Input"
                raise bad_value(f"Node {position} ({kind}) reaches no output.", "use it, or leave it out.")


def _append(among: list[Any], item: Any) -> int:
    position = _Position(len(among))
    position.among = among
    among.append(item)
    return position


def _listed(nodes: Any) -> tuple[Any, ...]:
    return tuple(nodes) if isinstance(nodes, list | tuple | range) else (nodes,)


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_among(position: Any, among: list[Any]) -> bool:
    return _is_whole(position) and position < len(among) and getattr(position, "among", among) is among


def _input_type(position: int, entry: _Input) -> Type:
    if not isinstance(entry.shape, tuple) or not all(size is None or _is_whole(size) for size in entry.shape):
        fix = "give a tuple of sizes with the batch axis among them and None for a free one, such as (None, 4)."
        raise bad_value(f"The input at node {position} has the shape {entry.shape!r}.", fix)
    dtype = fs.Spec((), entry.dtype).dtype
    return Type(tuple(None if size is None else int(size) for size in entry.shape), dtype)


def _takes_a_tuple(layer: Any) -> bool:
    layer = inspect.unwrap(layer)  # It may be jitted.
    if isinstance(layer, Sequential) and len(layer):
        return _takes_a_tuple(layer[0])
    return isinstance(layer, Merge | Graph)


def _is_packed(layer: Any, count: int) -> bool:
    """Whether `layer` gets its inputs as one tuple. If not, none may land in its `key`, or in a ufunc's `out`."""
    if _takes_a_tuple(layer):
        return count != 1
    least, most = _input_counts(layer)
    if not least <= count <= most:
        amount = f"at least {least}" if count < least < most else f"at most {most}" if least < most else str(least)
        fix = "merge them first, or use a function with a parameter for each." if count > most else None
        raise bad_value(f"It takes {amount} input{'' if amount.split()[-1] == '1' else 's'}, but has {count}.", fix)
    return False


def _input_counts(layer: Any) -> tuple[int, float]:
    if isinstance(layer, np.ufunc):
        return layer.nin, layer.nin
    try:
        parameters = inspect.signature(layer).parameters.values()
    except (TypeError, ValueError):
        return 0, np.inf
    least = most = 0
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return least, np.inf
        if parameter.name == "key" or parameter.kind > parameter.VAR_POSITIONAL:
            break
        least, most = least + (parameter.default is parameter.empty), most + 1
    return least, most


def _shapes(types: list[Any]) -> str:
    return " and ".join(map(repr, types)) or "nothing"


def _dtype_hint(layer: Any, read: list[Any]) -> str:
    if isinstance(layer, Embedding) and any(is_float(x) for x in read):
        return " For an input of the graph, declare it: input(shape, dtype=int)."
    return ""


def _first_use(id: int, nodes: list[Node], types: list[Any]) -> str:
    for position, node in enumerate(nodes):
        if node.layer == id:
            return f" Node {position} first called it on {_shapes([types[read] for read in node.reads])}."
    return ""
