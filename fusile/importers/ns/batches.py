"""Which batches a method serves beyond the one that it declares.

A host passes any whole number of rows, and the file's fixed number is often only that of its author's own batch.
"""

from __future__ import annotations

from dataclasses import replace

from fusile.importers.ns.checked import Dropout, Embedding, Method, Network, Step, Type

_ALONG_AN_AXIS = ("softmax", "concat", "slice", "index", "scatter")


def takes_one_row(network: Network) -> bool:
    """Whether the input is the features of one row, as in `Tensor[4]`, so that `forward` is mapped over a batch."""
    shape, layers = network.input.shape, network.layers.values()
    is_alone = len(network.forward.parameters) == 1 and not any(isinstance(x, Embedding) for x in layers)
    return is_alone and len(shape) == 1 and shape[0] is not None


def with_any_rows(network: Network, method: Method) -> Method:
    """The method with `Dynamic` for a fixed number of rows on which nothing in it depends."""
    shapes = [type_.shape for type_ in method.parameters.values()]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1 or not _is_by_rows(network, method):
        return method
    if len(shapes[0]) == 1 and takes_one_row(network):
        return method
    parameters = {name: Type((None, *type_.shape[1:]), type_.dtype) for name, type_ in method.parameters.items()}
    return replace(method, parameters=parameters)


def _is_by_rows(network: Network, method: Method) -> bool:
    """Whether the parameters' first axis stays first in all that follows from them, and meets no other size."""
    ranks = [len(type_.shape) for type_ in method.parameters.values()]
    has_rows = [True] * len(ranks)
    for step in method.steps:
        carried = [has_rows[number] for number in step.operands if ranks[number]]
        if any(carried) and not _keeps_rows(network, step, carried, ranks[step.operands[0]]):
            return False
        ranks.append(len(step.shape))
        has_rows.append(any(carried) and bool(step.shape))
    return True


def _keeps_rows(network: Network, step: Step, carried: list[bool], rank: int) -> bool:
    """`carried` says which of the step's tensors have the rows, and `rank` is that of the first."""
    match step.op:
        case "@":
            return not carried[1]
        case "layer":
            return rank > 1 or isinstance(network.layers[str(step.constants[0])], Embedding | Dropout)
        case "forward":
            return all(carried) and _is_by_rows(network, network.forward)
        case "transpose":
            return rank > 2
        case "reshape":
            return False
    return all(carried) and not (step.op in _ALONG_AN_AXIS and step.constants[0] == 0)
