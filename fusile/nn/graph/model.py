"""A built graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusile.nn.calling import call
from fusile.nn.checks import layer_error
from fusile.nn.graph.merge import Shape, listed_arrays
from fusile.nn.graph.nodes import Node, arguments
from fusile.nn.graph.summary import summarise
from fusile.nn.module import Array, Module
from fusile.nn.sequential import keys_for


class Graph(Module):
    """Layers that are wired as a `GraphBuilder` was told. A layer's path is its position.

    It takes one input as an array and several as one tuple or list, and returns its outputs likewise. Get one from
    `GraphBuilder.build`: the constructor is internal.
    """

    _inline = "layers"
    layers: tuple[Callable[..., Any], ...]
    _nodes: tuple[Node, ...]
    _outputs: tuple[int, ...]

    def __call__(self, inputs: Array | Sequence[Array], key: Array | None = None) -> Any:
        given = self._checked(listed_arrays(self, inputs))
        # A key for each call and none for the inputs, so that a chain draws what its Sequential does.
        keys = keys_for(key, len(self._nodes) - len(given))
        values: list[Any] = []
        for node in self._nodes:
            if node.layer is None:
                values.append(given.pop(0))
            else:
                read = [values[position] for position in node.reads]
                values.append(call(self.layers[node.layer], *arguments(read, node.is_packed), key=keys.pop(0)))
        outputs = tuple([values[position] for position in self._outputs])
        return outputs[0] if len(outputs) == 1 else outputs

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        """In the order in which the inputs were added. None is a free size."""
        return tuple([node.shape for node in self._nodes if node.layer is None])

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        """In the order that `build` was given. None is a size that follows from a free one."""
        return tuple([self._nodes[position].shape for position in self._outputs])

    def summary(self) -> str:
        """A table with a row for each node, and the totals of parameters."""
        return summarise(self.layers, self._nodes)

    def _checked(self, given: list[Any]) -> list[Any]:
        shapes = self.input_shapes
        if len(given) != len(shapes):
            one = len(shapes) == 1
            fix = "pass one array." if one else "pass them as one tuple of arrays, as in graph((a, b))."
            raise layer_error(self, f"takes {len(shapes)} input{'' if one else 's'}, but was given {len(given)}.", fix)
        for position, (x, shape) in enumerate(zip(given, shapes)):
            if x.ndim != len(shape):
                fault = "the numbers of axes differ"
            elif wrong := [axis for axis, size in enumerate(shape) if size is not None and size != x.shape[axis]]:
                fault = f"axis {wrong[0]} differs"
            else:
                continue
            # Keras leaves the batch axis out of an input's shape.
            hint = f"declare the batch axis too, as in input({(None, *shape)})." if x.shape[1:] == shape else None
            cause = f"takes the shape {shape} as input {position}, but was given {x.shape}: {fault}."
            raise layer_error(self, cause, hint)
        return given
