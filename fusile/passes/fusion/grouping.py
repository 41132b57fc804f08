"""One walk from the last op to the first, which puts each op into the kernels that read it, or else stores it.

By the time an op is reached, every place that reads it is known, with the exact index. A stored value is, in order of
preference, another result of the first kernel that reads it, another result of a sibling with the same inputs, or the
root of a new kernel. Kernels run in the order of their roots, so a value always exists before it is read.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.control import Call, Control, If
from fusile.dialects.groups import GROUPED, OUTER
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Function, Op
from fusile.dialects.reindexing import Index
from fusile.dialects.segments import DEAL, SEGMENTED
from fusile.dialects.sizes import is_nonnegative, name_of
from fusile.dialects.types import Shape
from fusile.passes.fused import calls_whole
from fusile.passes.fusion.group import TILES, Group, Loops, Use, names, trips
from fusile.passes.fusion.policy import Policy, can_take_sibling, is_per_row, reduces_last_axis
from fusile.passes.indexing import IN_PLACE, REDUCTIONS, Access, Step, Variables, root_shape, step_back, step_from_root
from fusile.passes.target import Target

_TILE = 256
"""About how wide a contraction's tile is."""
_SIBLINGS_TRIED = 4


def group_ops(
    main: Function, ops: list[reading.Step], written: set[ir.Value], hints: dict[str, int], target: Target
) -> list[Group | reading.Step]:
    """The kernels in order, and between them what needs none: checks, reshapes of stored values, and control flow.

    `written` are the arguments whose memory receives a result.
    """
    policy = Policy(main.arguments, written, ops, hints, target)
    untouchable = set(main.arguments) - written
    staged: set[ir.Value] = set()
    while True:
        steps = _Grouping(main, ops, hints, policy, staged).steps
        # An update that reads the memory that it writes must be computed first, as NumPy's is.
        clashes = {
            operand
            for step in steps
            if isinstance(step, Group) and step.is_special and step.root.name in IN_PLACE
            if step.root.operands[0] not in untouchable and not may_overwrite(step, step.root.operands[0])
            for operand in step.root.operands[1:]
        }
        if clashes <= staged:
            return steps
        staged |= clashes


def may_overwrite(group: Group, value: ir.Value) -> bool:
    """Whether the kernel is still right if it stores a result in the memory that it reads `value` from."""
    if value not in group.reads:
        return True
    if group.is_special and (group.root.name != "update_slice" or value != group.root.operands[0]):
        return False
    stored = set(group.results.values())
    if group.is_special:
        stored = {step_from_root(group.root, group.domain, group.variables)[0]}
    # An element is then read only for its own new value, unless a sum runs over the loops that store it.
    in_one_pass = len(stored) == 1 and all(group.summed.isdisjoint(group.variables.loops_in(at)) for at in stored)
    return all(
        (in_one_pass and not access.guarded and (access.at in stored or _is_in_pair(group, access.at, *stored)))
        or (group.is_special and _misses(group, access.at))
        for access in group.reads[value]
    )


def _is_in_pair(group: Group, index: Index, stored: Index) -> bool:
    """Whether it is one of two elements that are stored together, as a complex number's parts are. See `Nest.whole`."""
    is_pair = bool(stored) and group.variables.extents.get(name_of(stored[-1]) or "") == 2 and not group.summed
    return is_pair and len(index) == len(stored) and index[:-1] == stored[:-1] and isinstance(index[-1], int)


def _misses(group: Group, index: Index) -> bool:
    """Whether `index` is provably outside the region that an update writes."""
    attributes, extents = group.root.attributes, group.variables.extents
    for position, start, step, length in zip(index, attributes["starts"], attributes["steps"], root_shape(group.root)):
        low, high = (start, start + step * (length - 1))[:: 1 if step > 0 else -1]
        if is_nonnegative(low - 1 - position, extents) or is_nonnegative(position - high - 1, extents):
            return True
    return False


class _Grouping:
    def __init__(
        self, main: Function, ops: list[reading.Step], hints: dict[str, int], policy: Policy, staged: set[ir.Value]
    ) -> None:
        self._hints, self._policy = hints, policy
        self._uses: dict[ir.Value, dict[tuple[Group, Access], Use]] = defaultdict(dict)
        self._recent: dict[Shape, list[Group]] = defaultdict(list)
        # The values that must be in memory, each with the position by which it must be there, and why.
        self._pinned = {value: (len(ops), "it reads the array that it is then written into") for value in staged}
        leaves = "it is a result" if main.name == "main" else "its loop or branch passes it on"
        self._pinned |= {value: (len(ops), leaves) for value in main.results}
        self._overwritten_at = {
            op.operands[0]: position
            for position, op in enumerate(ops)
            if isinstance(op, Op) and op.name in IN_PLACE and policy.needs_own_kernel(op)
        }
        self._replaced = {main.results[result]: main.arguments[to] for result, to in main.writes().items()}
        self.steps: list[Group | reading.Step] = []
        for position, op in reversed(list(enumerate(ops))):
            self._visit(position, op) if isinstance(op, Op) else self._visit_control(position, op)
        for argument in main.arguments:
            self._load(argument, list(self._uses[argument].values()))
        self.steps.reverse()

    def _visit_control(self, position: int, step: Control) -> None:
        for result in step.results:
            self._load(result, list(self._uses.pop(result, {}).values()))
        reader = "branch" if isinstance(step, If) else "chain of products" if isinstance(step, Call) else "loop"
        reader = "Fourier transform" if calls_whole(step) else reader
        for operand in step.operands:
            self._pin(operand, position, f"a {reader} reads it")
        self.steps.append(step)

    def _visit(self, position: int, op: Op) -> None:
        uses = list(self._uses.pop(op.result, {}).values())
        deadline, reason = self._pinned.get(op.result, (math.inf, None))
        if op.name == "reshape":
            reason = reason or self._policy.refusal(op, uses)
        if op.name in ("check", "empty") or op.name == "reshape" and reason:
            for operand in op.operands:
                self._pin(operand, position, reason or "it is checked before the program goes on")
            self._load(op.result, uses)
            self.steps.append(op)
            return
        if own := self._policy.needs_own_kernel(op):
            self._load(op.result, uses)
            self._start_special(position, op, own)
            return

        # Reading an array after it is updated in place would cost a copy of all of it.
        limit = min((at for x in op.operands if (at := self._overwritten_at.get(x, -1)) > position), default=math.inf)
        if any(use.group.position > limit for use in uses) and not reason:
            reason = "the array that it reads is then written in place"
        if op.definition.role is Role.SOURCE or not reason and not (reason := self._policy.refusal(op, uses)):
            for use in uses:
                self._inline(op, use)
            if not reason:
                return
            uses = []

        deadline = min(deadline, limit)
        home = (
            self._first_reader(op, uses, deadline)
            or self._sibling(op, uses, deadline)
            or self._start(position, op, reason)
        )
        home.group.results[op.result] = home.access.at
        home.group.origins |= self._policy.cones[op.result].origins
        home.group.is_update |= self._updates_argument(op)
        if is_per_row(home):
            home.group.rows = home.free
        self._inline(op, home)
        self._load(op.result, [use for use in uses if use.group is not home.group])

    def _updates_argument(self, op: Op) -> bool:
        return self._replaced.get(op.result) in self._policy.cones[op.result].inputs

    def _first_reader(self, op: Op, uses: Sequence[Use], deadline: float) -> Use | None:
        use = min(uses, key=lambda use: use.group.position, default=None)
        if use is None or use.group.position >= deadline or sum(other.group is use.group for other in uses) > 1:
            return None
        group = use.group
        if group.is_special or not self._policy.is_whole(op, use) or self._policy.refusal(op, [use]):
            return None
        if group.has_contraction:
            return use if use.loops == group.loops and use.free == names(group.loops) else None
        if group.reduces_last_axis is not None and self._policy.is_epilogue(op):
            return None
        if group.is_update and not use.free:
            return None  # Storing a scalar too would cost a copy of each array.
        if self._updates_argument(op) and not group.summed.isdisjoint(use.free):
            return None  # A sum cannot overwrite what it reads, so the new value would be copied there.
        if is_per_row(use):
            return None if self._policy.splits_rows_badly(use, 0) else use
        return use if (group.rows or names(group.loops)) <= use.free == names(use.enclosing) else None

    def _sibling(self, op: Op, uses: Sequence[Use], deadline: float) -> Use | None:
        deadline = min([deadline, *(use.group.position for use in uses)])
        origins = self._policy.cones[op.result].origins
        for group in self._recent[op.type.shape][: -_SIBLINGS_TRIED - 1 : -1]:
            if group.position < deadline and can_take_sibling(group) and not origins.isdisjoint(group.origins):
                use = Use(group, Access(group.domain), group.loops)
                if not self._policy.refusal(op, [use]):
                    return use
        return None

    def _start(self, position: int, op: Op, reason: str, is_special: bool = False) -> Use:
        variables = Variables(self._hints)
        domain = variables.domain(root_shape(op) if is_special else op.type.shape)
        group = Group(position, op, variables, domain, reason, is_special)
        self.steps.append(group)
        self._recent[op.type.shape].append(group)
        return Use(group, Access(domain), group.loops)

    def _start_special(self, position: int, op: Op, reason: str) -> None:
        use = self._start(position, op, reason, is_special=True)
        group = use.group
        group.results[op.result] = group.domain
        group.members.append(op)
        operands = op.operands
        if op.name in IN_PLACE:
            base, *operands = operands
            self._pin(base, position, "it is then written in place")
        if op.name in SEGMENTED:
            *operands, edges = operands
            self._pin(edges, position, "each segment's loop runs between two of its elements")
        if op.name == DEAL:
            *operands, factors = operands
            self._pin(factors, position, "each segment's loop multiplies by one of its rows")
        if op.name in GROUPED:
            *operands, ends = operands
            self._pin(ends, position, "each program of a grouped product looks up its rows in it")
            group.has_contraction = True
        step = step_from_root(op, group.domain, group.variables)[1]
        for operand, access in zip(operands, step.accesses):
            self._uses[operand][group, access] = Use(group, access, self._loops(op, use, step, access))

    def _inline(self, op: Op, use: Use) -> None:
        group = use.group
        if not group.members or group.members[-1] is not op:
            group.members.append(op)
        group.weight += 4 + op.definition.cost
        if op.name in REDUCTIONS:
            if is_per_row(use):
                group.rows = use.free
            if group.reduces_last_axis is None:
                group.reduces_last_axis = reduces_last_axis(op)
        group.has_contraction |= op.name == "contract"
        step = step_back(op, use.access, group.variables)
        group.summed.update(step.bound)
        for operand, access in zip(op.operands, step.accesses):
            self._uses[operand].setdefault((group, access), Use(group, access, self._loops(op, use, step, access)))

    def _loops(self, op: Op, use: Use, step: Step, access: Access) -> Loops:
        """The loops around the reading of an operand."""
        group = use.group
        if op.name in ("contract", *GROUPED):
            own = group.variables.loops_in(access.at)
            skipped = group.variables.loops_in(group.domain[:1] if op.name == OUTER else ())  # A row has one group.
            across = trips(group.loops_over(use.free - own - skipped))
            return ((TILES, -(-across // _TILE)), *group.loops_over(sorted(own)))
        if op.name in REDUCTIONS:
            return tuple(loop for loop in use.loops if loop[0] in use.free) + group.loops_over(step.bound)
        return use.loops

    def _pin(self, value: ir.Value, position: int, reason: str) -> None:
        self._pinned[value] = position, reason

    def _load(self, value: ir.Value, uses: Sequence[Use]) -> None:
        for use in uses:
            use.group.reads.setdefault(value, []).append(use.access)
