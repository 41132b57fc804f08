"""Finds the products whose operand is an exponential of another product, and what else belongs with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, Step, type_of
from fusile.dialects.sizes import Size
from fusile.dialects.types import kind_of
from fusile.passes.idioms.attention import softmax
from fusile.passes.idioms.attention.reader import SEEN_THROUGH, Reader, is_constant, is_whole, restates
from fusile.passes.idioms.attention.terms import Axes, Labels, Miss, Term, Terms, extent, within
from fusile.passes.target import ENOUGH_ROWS

FEWEST = 32
"""Keys, and for a gradient queries too, below which the scores take no more memory than the operands."""
_WIDEST_HEAD = 256
_MOST_INNER, _MOST_OUTER = 3, 2
"""Products that one matrix of weights is made from, and that one kernel makes from it."""
_WORTH_SKIPPING = 256
"""Keys, for which the tiles that a finite mask hides cost more than checking that it does."""


@dataclass(eq=False)
class Match:
    """Ops that are to be one kernel."""

    terms: Terms
    last: Op
    """It takes the place of this op."""
    replaced: set[ir.Value]
    results: dict[ir.Value, tuple[Term, Axes]]
    """The replaced values that other ops use."""
    products: list[Term]
    softmax: softmax.Softmax | None = None
    """None if it sums no row, as in a gradient."""

    @property
    def loaded(self) -> set[ir.Value]:
        return {x.detail[0] for x in within(term for term, _ in self.results.values()) if x.name == "load"}


class NearMiss(NamedTuple):
    op: Op
    reason: str


class Search:
    def __init__(
        self,
        steps: Sequence[Step],
        results: Sequence[ir.Value],
        typical: Callable[[Size], int],
        outer: Mapping[ir.Value, Op] | None = None,
        may_cross: bool = False,
    ) -> None:
        """`outer` has the ops around the function, and those that make its captures.

        With `may_cross`, one kernel may sum along both axes of its weights.
        """
        self._may_cross = may_cross
        self.matches: list[Match] = []
        self.near_misses: list[NearMiss] = []
        self.producers = {**(outer or {}), **{op.result: op for op in steps if isinstance(op, Op)}}
        self._steps, self._results, self._typical = steps, set(results), typical
        families = _families(steps)
        if not families:
            return
        self._positions = {step: n for n, step in enumerate(steps)}
        self._users: dict[ir.Value, list[Step]] = defaultdict(list)
        for step in steps:
            for operand in dict.fromkeys(step.operands):
                self._users[operand].append(step)
        for inner, outers in families:
            try:
                self.matches += self._match(inner, outers)
            except Miss as miss:
                if self._is_like_attention(inner, outers):
                    self.near_misses.append(NearMiss(outers[0], str(miss)))

    def _match(self, inner: list[Op], outers: list[Op]) -> list[Match]:
        scored = self._scored(inner)
        if any(0 in type_of(x).shape for op in inner + outers for x in op.operands):
            raise Miss("it is empty")
        if len(inner) > _MOST_INNER:
            raise Miss(f"its scores are made of {len(inner)} products")
        if any(kind_of(op.type.dtype) != "f" for op in inner + outers):
            raise Miss("one of its products is of integers")
        if any(op.result in match.replaced for op in inner for match in self.matches):
            raise Miss("its scores are the result of other attention")
        weights = [x for x in outers[0].operands if x in scored]
        tails = [self._epilogue(op, scored) for op in outers]
        scored.update(op.result for tail in tails for op in tail)
        if any(scored.issuperset(op.operands) for op in outers):
            raise Miss("both operands of its last product come from its scores")
        reader = Reader(self.producers, scored, {x for match in self.matches for x in match.results}, self._typical)

        def read() -> list[Term]:
            reader.start(weights[0])
            products = [reader.follow(op.result) for op in outers]
            for tail in tails:
                reader.follow(tail[-1].result)
            for value in self._reductions(reader.axes, {op.result for tail in tails for op in tail}):
                reader.follow(value)
            return products

        products = reader.settle(read)
        replaced, roots = set(reader.axes), [tail[-1] for tail in tails]
        used = [x for x in reader.axes if x in self._results or not all(_is_in(op, replaced) for op in self._users[x])]
        results = {x: (reader.follow(x), reader.axes[x]) for x in used}
        has_softmax = any(x.name == "reduce" and x.is_scored for x in within(term for term, _ in results.values()))
        for product in products:
            self._require_gain(product, has_softmax)
        rows = products[0].operands[0].labels - products[0].summed
        if not all(is_whole(x, axes) for x, (_, axes) in results.items()) or any(
            term.labels != rows for x, (term, _) in results.items() if self.producers[x] not in roots
        ):
            raise Miss("its scores or its weights are also used elsewhere, so they must be stored")

        if not has_softmax:
            matches = self._plain(reader.terms, replaced, results, dict(zip(roots, products)))
        elif len(outers) > 1:
            raise Miss(f"its weights are used in {len(outers)} products")
        else:
            is_long = min(self._typical(extent(x)) for x in sides(products[0])[:2]) >= _WORTH_SKIPPING
            found = softmax.restate(reader.terms, products[0], [term for term, _ in results.values()], is_long)
            results = {x: (term, reader.axes[x]) for x, term in zip(results, found.results)}
            matches = [Match(reader.terms, roots[0], replaced, results, [found.weighted], found)]
        if any(not replaced.isdisjoint(match.replaced) for match in self.matches):
            raise Miss("it shares its rows' sums with other attention")
        for match in matches:
            self._require_order(match)
        return matches

    def _plain(
        self, terms: Terms, replaced: set[ir.Value], results: dict[ir.Value, tuple[Term, Axes]], roots: dict[Op, Term]
    ) -> list[Match]:
        """Products that sum along the same axis share a kernel."""
        by_axis: dict[Labels, list[Op]] = defaultdict(list)
        for root in sorted(roots, key=self._positions.__getitem__):
            by_axis[roots[root].summed].append(root)
        groups = [ops[n : n + _MOST_OUTER] for ops in by_axis.values() for n in range(0, len(ops), _MOST_OUTER)]
        if self._may_cross and len(groups) == len(by_axis) == 2 and self._can_cross(list(roots.values())):
            groups = [sorted(roots, key=self._positions.__getitem__)]
        return [
            Match(terms, ops[-1], replaced, {op.result: results[op.result] for op in ops}, [roots[op] for op in ops])
            for ops in groups
        ]

    def _can_cross(self, products: list[Term]) -> bool:
        """One program then takes a whole matrix of weights, so there must be enough of those."""
        sums, grid = {x.summed for x in products}, products[0].operands[0].labels
        batch = grid.difference(*sums)
        return (
            len(batch) + sum(map(len, sums)) == len(grid)
            and self._typical(extent(batch)) >= ENOUGH_ROWS
            and all(x.operands[0].labels == grid and x.operands[1].labels & grid <= batch | x.summed for x in products)
            and all(len(own := x.labels - grid) == 1 and isinstance(extent(own), int) for x in products)
        )

    def _scored(self, inner: list[Op]) -> set[ir.Value]:
        """The scores, and what is computed from them short of another product."""
        scored = {op.result for op in inner}
        pending = list(scored)
        while pending:
            for op in self._users[pending.pop()]:
                if isinstance(op, Op) and op.result not in scored and (_keeps_axes(op) or op.name == "reduce"):
                    scored.add(op.result)
                    pending.append(op.result)
        return scored

    def _epilogue(self, outer: Op, scored: set[ir.Value]) -> list[Op]:
        """The product, and the ops after it that divide it by its rows' sums, round it or lay it out."""
        tail = [outer]
        while (value := tail[-1].result) not in self._results and len(self._users[value]) == 1:
            (op,) = self._users[value]
            if not isinstance(op, Op) or op.definition.role is not Role.MAP and op.name != "transpose":
                break
            if not all(x == value or x in scored or is_constant(x, self.producers) for x in op.operands):
                break
            tail.append(op)
        return tail

    def _reductions(self, read: Mapping[ir.Value, Axes], tails: set[ir.Value]) -> list[ir.Value]:
        """Those of the scores, whether or not the product needs them."""
        size = type_of(next(iter(read))).size
        grids = [x for x in read if x not in tails and type_of(x).size == size]
        return [op.result for x in grids for op in self._users[x] if isinstance(op, Op) and op.name == "reduce"]

    def _require_gain(self, product: Term, has_softmax: bool) -> None:
        grid = product.operands[0]
        inner = [x for x in within([grid]) if x.name == "contract"]
        if not product.summed or not sides(product)[2] or not all(x.summed for x in inner):
            raise Miss("its keys or its values have one element")
        if not has_softmax and not any(map(_is_shifted_exp, within([grid]))):
            raise Miss("it has no softmax")
        if any(x.labels != grid.labels or x.operands[0].is_scored for x in inner):
            raise Miss("its scores are repeated along another axis")
        keys, queries, *widths = (self._typical(extent(x)) for x in (*sides(product), *(x.summed for x in inner)))
        if max(widths) > _WIDEST_HEAD:
            raise Miss(f"its heads are wider than {_WIDEST_HEAD}, so that two plain products are faster")
        if keys < FEWEST or queries < FEWEST and not has_softmax:
            raise Miss("it has so few queries or keys that storing the scores costs nothing")

    def _require_order(self, match: Match) -> None:
        """What uses a result before the kernel's place must be able to wait for it."""
        waiting = set(match.replaced)
        first = min(self._positions[self.producers[x]] for x in match.replaced)
        for step in self._steps[first : self._positions[match.last]]:
            if not waiting.isdisjoint(step.operands):
                waiting.update(step.results)
        if any(not waiting.isdisjoint(other.loaded) for other in (match, *self.matches)):
            raise Miss("its rows' sums or maxima are needed before its product can be")

    def _is_like_attention(self, inner: list[Op], outers: list[Op]) -> bool:
        """A gated activation sums no row, and a classifier's gradient multiplies by the same operands again.

        In a stack of layers, the last product of one is the first of the next.
        """
        raised = [op for x in self._scored(inner) if (op := self.producers[x]).name == "exp"]
        users = [op for exp in raised for op in self._users[exp.result] if isinstance(op, Op)]
        gated = [op for x in users if x.name in ("multiply", "where", "cast") for op in self._users[x.result]]
        is_classifier = len(inner) == 1 and not set(inner[0].operands).isdisjoint(x for y in outers for x in y.operands)
        is_summed = any(isinstance(op, Op) and op.name == "reduce" for op in users + gated)
        return is_summed and not is_classifier and set(inner).isdisjoint(outers)


def sides(product: Term) -> tuple[Labels, Labels, Labels]:
    """The labels of the keys, of the queries that share them, and of a value's elements."""
    weights, values = (x.labels for x in product.operands)
    return product.summed, weights - values, values - weights


def _is_shifted_exp(term: Term) -> bool:
    """Whether it is exp(scores - shift), for a shift of each row that is already known, as in a gradient."""
    match term:
        case Term("exp", (Term("subtract", (scores, shift)),)):
            return scores.is_scored and not shift.is_scored and frozenset() < shift.labels < scores.labels
    return False


def _is_in(step: Step, values: set[ir.Value]) -> bool:
    return isinstance(step, Op) and step.result in values


def _keeps_axes(op: Op) -> bool:
    return op.definition.role is Role.MAP or op.name in SEEN_THROUGH or restates(op)


def _families(steps: Sequence[Step]) -> list[tuple[list[Op], list[Op]]]:
    """Inner products, with the outer ones that take an exponential of them."""
    ops = [op for op in steps if isinstance(op, Op)]
    if sum(op.name == "contract" for op in ops) < 2 or not any(op.name == "exp" for op in ops):
        return []
    sources: dict[ir.Value, tuple[Op, ...]] = {}
    raised: set[ir.Value] = set()
    families: list[tuple[list[Op], list[Op]]] = []
    for op in ops:
        if op.name == "contract":
            if inner := [source for x in op.operands if x in raised for source in sources[x]]:
                family = next((f for f in families if not set(f[0]).isdisjoint(inner)), None)
                if family is None:
                    families.append(family := ([], []))
                family[0].extend(x for x in dict.fromkeys(inner) if x not in family[0])
                family[1].append(op)
            sources[op.result] = (op,)
        elif _keeps_axes(op) and (known := [x for x in op.operands if x in sources]):
            if op.name != "broadcast" or op.type.size == type_of(known[0]).size:
                sources[op.result] = tuple(dict.fromkeys(x for v in known for x in sources[v]))[-_MOST_INNER - 1 :]
                if op.name == "exp" or not raised.isdisjoint(known):
                    raised.add(op.result)
    return families
