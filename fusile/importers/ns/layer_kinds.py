"""The definitions of layers: from every spelling of their parameters to one complete form."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fusile.importers.ns import checked, syntax
from fusile.importers.ns.arguments import Spellings, match_arguments
from fusile.importers.ns.constants import ACTIVATIONS, TRUTHS, Constants, describe, folded
from fusile.importers.ns.sizes import MAX_ELEMENTS

FAULTY = 0
"""Stands for a size that was reported, so that the layer's other sizes are still checked where it is used."""

D_MODEL = ("d_model", "dim")
PARAMETERS: dict[type[checked.Layer], tuple[Spellings, ...]] = {
    checked.Dense: (("in", "in_features"), ("out", "out_features"), ("activation",)),
    checked.Dropout: (("rate", "p"),),
    checked.LayerNorm: (D_MODEL,),
    checked.Embedding: (("vocab_size",), D_MODEL),
    checked.Attention: (D_MODEL, ("num_heads", "heads"), ("causal",)),
    checked.MoE: (D_MODEL, ("experts", "num_experts"), ("ffn_dim",), ("initial_experts",)),
}
OPTIONAL = {"activation", "rate", "num_heads", "causal", "ffn_dim", "initial_experts"}
KINDS = {kind.__name__: kind for kind in PARAMETERS} | {
    "Linear": checked.Dense,
    "MultiHeadAttention": checked.Attention,
    "MixtureOfExperts": checked.MoE,
}


def define_layers(nodes: Iterable[syntax.Layer], constants: Constants) -> dict[str, checked.Layer]:
    """A layer of an unknown kind is a bare `checked.Layer`."""
    faults = constants.faults
    layers: dict[str, checked.Layer] = {}
    owners: dict[str, str] = {}
    mixture, total = None, 0
    for node in nodes:
        layer = _Definition(node, constants).layer()
        if node.name in layers:
            faults.add(node.at, f"Duplicate layer '{node.name}'")
            layers[node.name] = checked.Layer(node.name)  # Nobody can tell which of them a use means.
            continue
        layers[node.name] = layer
        if isinstance(layer, checked.MoE):
            if mixture:
                faults.add(node.at, f"A network has at most one MoE layer, and '{mixture}' is one already")
            mixture = mixture or node.name
        for weight in layer.weights:
            if owners.setdefault(weight, node.name) != node.name:
                faults.add(node.at, f"Duplicate weight '{weight}': layer '{owners[weight]}' has one of that name")
        before, total = total, total + sum(map(math.prod, layer.weights.values()))
        if before <= MAX_ELEMENTS < total:
            faults.add(node.at, f"The network is too large: {total} weights are above the limit of {MAX_ELEMENTS}")
    return layers


class _Definition:
    def __init__(self, node: syntax.Layer, constants: Constants) -> None:
        self.name, self.call = node.name, node.definition
        self.constants, self.faults = constants, constants.faults
        self.given: dict[str, syntax.Expression] = {}

    def layer(self) -> checked.Layer:
        kind = KINDS.get(self.call.callee)
        if kind is None:
            self.faults.unknown(self.call.at, "layer type", self.call.callee, KINDS, listed=True)
            return checked.Layer(self.name)
        optional = {"d_model"} if kind is checked.LayerNorm else OPTIONAL
        self.given = match_arguments(self.call, PARAMETERS[kind], optional, self.faults)
        match kind:
            case checked.Dense:
                return checked.Dense(self.name, self.size("in"), self.size("out"), self.activation())
            case checked.Dropout:
                return checked.Dropout(self.name, self.rate())
            case checked.LayerNorm:
                return checked.LayerNorm(self.name, self.size("d_model") or None)
            case checked.Embedding:
                return checked.Embedding(self.name, self.size("vocab_size"), self.size("d_model"))
            case checked.Attention:
                return self.attention()
            case _:
                return self.mixture()

    def attention(self) -> checked.Attention:
        width, heads = self.size("d_model"), self.size("num_heads", default=1)
        if heads != FAULTY and width % heads:
            self.faults.add(self.given["num_heads"].at, f"d_model {width} is not divisible by num_heads {heads}")
        return checked.Attention(self.name, width, heads, self.truth("causal"))

    def mixture(self) -> checked.MoE:
        width, capacity = self.size("d_model"), self.size("experts")
        alive = self.size("initial_experts", default=capacity)
        if capacity != FAULTY and alive > capacity:
            message = f"initial_experts {alive} is above the capacity of {capacity} experts"
            self.faults.add(self.given["initial_experts"].at, message)
        return checked.MoE(self.name, width, capacity, self.size("ffn_dim", default=4 * width), alive)

    def size(self, name: str, default: int = FAULTY) -> int:
        if (node := self.given.get(name)) is None:
            return default
        value = self.constants.evaluate(node)
        if value == "Dynamic" and KINDS[self.call.callee] is checked.LayerNorm:  # It has no weight to size.
            return default
        return self.constants.size(value, node.at, f"'{name}' of layer '{self.name}'") or FAULTY

    def rate(self) -> float:
        if (node := self.given.get("rate")) is None:
            return checked.DROPOUT_RATE
        return self.constants.rate(self.constants.evaluate(node), node.at) or 0.0

    def activation(self) -> str:
        if (node := self.given.get("activation")) is None:
            return "identity"
        word = self.word(node)
        if word is not None and folded(word) not in ACTIVATIONS:
            self.faults.unknown(node.at, "activation", word, [*checked.ACTIVATIONS, "swish"], listed=True)
        return ACTIVATIONS.get(folded(word or ""), "identity")

    def truth(self, name: str) -> bool:
        if (node := self.given.get(name)) is None:
            return False
        word, truths = self.word(node), TRUTHS | {"1": True, "0": False}
        if word is not None and word.lower() not in truths:
            self.faults.add(node.at, f"'{name}' must be true or false, not {word!r}")
        return truths.get((word or "").lower(), False)

    def word(self, node: syntax.Expression) -> str | None:
        if isinstance(node, syntax.Name) and node.text not in self.constants.values:
            return node.text
        value = self.constants.evaluate(node)
        return value if value is None or isinstance(value, str) else describe(value)
