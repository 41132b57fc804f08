"""One group's product as a nest, which any schedule can take for a product with a symbolic number of rows."""

from __future__ import annotations

from fusile.dialects.groups import MATMUL
from fusile.dialects.reading import Function, type_of
from fusile.dialects.reindexing import Index, flatten
from fusile.dialects.sizes import Size, name_of, symbol
from fusile.passes.indexing import Access
from fusile.passes.tiling.nest import Groups, NestBuilder


class GroupedNestBuilder(NestBuilder):
    def _build(self, kernel: Function) -> None:
        *ops, root = kernel.ops()
        (lhs, rhs, ends), variables, number = root.operands, self._variables, len(kernel.arguments)
        (rows, depth), (count,), width = type_of(lhs).shape, type_of(ends).shape, root.type.shape[-1]

        # Any one group may have all of the rows, so the tiles are those of the dense product.
        length = variables.fresh(rows, ["length"])
        variables.hints = variables.hints | {length: variables.typical(variables.extents.pop(length))}
        group, first = variables.fresh(count, ["group"]), variables.fresh(rows, ["first"])
        edge, loop = variables.fresh(count + 2, ["edge"]), variables.fresh(symbol(length))
        row, (k, m) = symbol(first) + symbol(loop), variables.domain((depth, width))
        right: Index
        place: Index
        domain: Index
        summed: Size
        if root.name == MATMUL:
            right, place, domain, summed = (symbol(group), k, m), (row, m), (symbol(loop), m), k
        else:
            right, place, domain, summed = (row, m), (symbol(group), k, m), (k, m), symbol(loop)

        wanted = [(lhs, Access((row, k))), (rhs, Access(right))]
        self._expand(ops, wanted)
        self._location = root.location
        bound = (name,) if (name := name_of(summed)) else ()
        value = self._contract([self._value(*pair) for pair in wanted], root.type.dtype, bound)
        self._store(number, value, flatten(place, self._strides[number]), domain)
        end = self._value(ends, Access((symbol(edge) - 1,), guarded=True))
        self.nest.groups = Groups(count, rows, depth * width, end, edge, group, first, length, loop)
        self.nest.prune()
