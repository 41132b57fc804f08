"""Restates the ops that would make poor kernels as they stand, in terms of others."""

from __future__ import annotations

from functools import partial

from mlir import ir

from fusile.dialects.array import OPS
from fusile.dialects.opdef import Role
from fusile.dialects.segments import OWNERS
from fusile.passes import simplify
from fusile.passes.decompose.contractions import split_contraction, sum_products, transpose_once
from fusile.passes.decompose.joins import write_parts
from fusile.passes.decompose.loops import Loops
from fusile.passes.decompose.orders import Orders, share_long_sort
from fusile.passes.decompose.panels import pack_before_loop
from fusile.passes.decompose.scatters import unorder_scatter
from fusile.passes.decompose.segments import Segments
from fusile.passes.decompose.sorts import merge_sorted_runs
from fusile.passes.decompose.stencils import update_out_of_place
from fusile.passes.decompose.sums import (
    accumulate_in_float32,
    search_best_chunk,
    split_argreduce,
    split_cumulate,
    split_reduction,
)
from fusile.passes.decompose.symmetry import mirror_product
from fusile.passes.idioms.convolution import rules as convolution
from fusile.passes.layout import (
    follow_memory_order,
    gather_before_broadcast,
    transpose_before_broadcast,
    transpose_before_gather,
    transpose_before_loop,
)
from fusile.passes.rewrite import Rule, rewrite
from fusile.passes.target import GpuTarget, Target


def decompose(module: ir.Module, target: Target) -> ir.Module:
    """Follow memory order, split what is long and serial, make thin contractions sums, and write joins in pieces."""
    rules: dict[str, list[Rule]] = {name: list(rules) for name, rules in simplify.RULES.items()}
    for name, definition in OPS.items():
        if definition.role is Role.MAP:
            rules[name].append(transpose_before_loop)
        if definition.role is Role.MAP or name == "reduce":
            rules[name].append(follow_memory_order)
        if definition.role is Role.MAP and not isinstance(target, GpuTarget):
            rules[name].append(gather_before_broadcast)
    rules["transpose"].append(transpose_before_broadcast)
    rules["reduce"] += [accumulate_in_float32, partial(split_reduction, target=target)]
    rules["update_slice"].append(update_out_of_place)
    loops, segments = Loops(), Segments()
    rules[OWNERS].append(segments.count)
    rules["contract"].append(loops.multiply_all_rows)
    if isinstance(target, GpuTarget):
        # Tensor cores take 16-bit operands as they are.
        rules["contract"] += [partial(sum_products, target=target), partial(split_contraction, target=target)]
        rules["argreduce"].append(partial(split_argreduce, target=target))
        rules["cumulate"].append(partial(split_cumulate, target=target))
        rules["scatter"].append(unorder_scatter)
        rules["argsort"].append(partial(merge_sorted_runs, target=target))
    else:
        rules["argreduce"].append(search_best_chunk)
        rules["scatter"] += [segments.fold, segments.deal]
        orders = Orders(module)
        rules["argsort"].append(orders.select_ranks)
        rules["gather"] += [orders.sort_values, transpose_before_gather]
        rules["sort"].append(partial(share_long_sort, target=target))
        rules["contract"] += [accumulate_in_float32, convolution.gather_places, convolution.split_long_sum]
        of_matrices: list[Rule] = [partial(rule, target=target) for rule in (sum_products, split_contraction)]
        of_matrices += [mirror_product, partial(pack_before_loop, target=target), transpose_once]
        rules["contract"] += map(convolution.unless_convolution, of_matrices)
    return rewrite(module, rules, merge=True, at_roots={"concatenate": write_parts}, scan=loops.index_rows)
