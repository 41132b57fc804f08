"""Rewriting bytecode so that calls, attributes, operators and loops pass through hooks.

NumPy's protocols miss `TABLE[x]`, `np.zeros(n)` and `math.sqrt(x)`, and say nothing of what a function reads. Patching
NumPy would show in other threads, and rewriting source fails where there is none. So the trace runs a private copy.

Every replacement leaves the stack as deep as the original instruction does, so the exception table stays right. A call
has a spare slot beside its callable, for a method's `self`; filling that slot turns `f(x)` into `hooks.call(f, x)`.
"""

from __future__ import annotations

import functools
import hashlib
import marshal
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from bytecode import BinaryOp, Bytecode, Instr, Label
from bytecode import __version__ as bytecode_version

from fusile.backends import cache
from fusile.errors import Place
from fusile.frontend.places import is_own_file
from fusile.frontend.rolling.finding import Site

_REWRITER = f"{sys.version} {bytecode_version} {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}"
_HOOK = "\0fusile hook"
_SPARE_SLOT_FIRST = sys.version_info < (3, 13)
_EXTRA_STACK = 8
_CALLS = ("PRECALL", "CALL")
_LEAVING = ("RETURN", "YIELD")
_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")

_Span = tuple[tuple[int, int], tuple[int, int]]

_OPERANDS = {
    **dict.fromkeys(("BINARY_OP", "COMPARE_OP"), (1, 2)),
    **dict.fromkeys(("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "MATCH_SEQUENCE", "MATCH_MAPPING"), (1,)),
    **dict.fromkeys(("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"), (1,)),
    **dict.fromkeys(("SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "BEFORE_WITH"), (1,)),
}
"""Instructions that call special methods, with the stack depths of the objects that own those methods."""

_CONTAINERS = {
    **dict.fromkeys(("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR"), 2),
    **dict.fromkeys(("BINARY_SLICE", "STORE_SLICE"), 3),
    **dict.fromkeys(("CONTAINS_OP", "TO_BOOL", "UNARY_NOT", "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"), 1),
    **{f"POP_JUMP_{way}_IF_{truth}": 1 for way in ("FORWARD", "BACKWARD") for truth in ("TRUE", "FALSE")},
}
"""Likewise, for instructions that need only part of a container."""


def rewrite(code: CodeType, hooks: ModuleType) -> CodeType:
    # Code objects from different files can compare equal.
    return _rewrite(code, code.co_filename, hooks)


@functools.lru_cache(maxsize=4096)
def _rewrite(code: CodeType, file: str, hooks: ModuleType) -> CodeType:
    if is_own_file(file):
        # A training step runs a hundred of our functions, and rewriting them would take as long as tracing it.
        name = f"{_REWRITER} {_described(code)}"
        template = marshal.loads(cache.store(name, lambda: marshal.dumps(_template(code)), prunes=False))
    else:
        template = _template(code)

    def linked(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return rewrite(constant, hooks)
        if type(constant) is not tuple or not constant or type(constant[0]) is not str or constant[0] != _HOOK:
            return constant
        hook, site = getattr(hooks, constant[1]), constant[2:]
        return functools.partial(hook, Site(Place(file, site[0], code.co_name), site[1])) if site else hook

    return template.replace(co_consts=tuple(map(linked, template.co_consts)))


def _described(code: CodeType) -> str:
    """Marshal's later formats depend on reference counts, and this one lacks slices, which are constants from 3.14."""
    constants = [_described(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return f"{marshal.dumps(code.replace(co_consts=()), 2).hex()} {constants!r}"


class _Hooks:
    """Constants that stand for the hooks in a template, which can then be saved. A loop's site may follow the name."""

    def __getattr__(self, name: str) -> tuple[str, str]:
        return _HOOK, name


def _template(code: CodeType) -> CodeType:
    hooks = _Hooks()
    bytecode = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    items = list(bytecode)
    instructions = [item for item in items if isinstance(item, Instr)]
    following = {id(a): b for a, b in zip(instructions, instructions[1:])}
    printed = _formatted_for_print(instructions)
    marks = _loop_marks(items, hooks, code.co_firstlineno)
    bytecode.clear()
    for position, item in enumerate(items):
        bytecode.extend(marks.get(position, ()))
        if not isinstance(item, Instr):
            bytecode.append(item)
            continue
        replacement = _replace(item, following.get(id(item)), hooks, id(item) in printed)
        for instruction in replacement:
            instruction.location = item.location
        bytecode.extend(replacement)
    return bytecode.to_code(stacksize=code.co_stacksize + _EXTRA_STACK, compute_exception_stack_depths=False)


def _loop_marks(items: list[Any], hooks: _Hooks, first_line: int) -> dict[int, list[Instr]]:
    """By position, what goes before each loop, and before each jump back to its head."""
    heads = {item: position for position, item in enumerate(items) if isinstance(item, Label)}
    jumps: dict[int, list[int]] = {}
    for position, item in enumerate(items):
        if isinstance(item, Instr) and isinstance(item.arg, Label) and item.name != "JUMP_BACKWARD_NO_INTERRUPT":
            jumps.setdefault(heads[item.arg], []).append(position)
    marks = {}
    for head, sources in jumps.items():
        if not (ends := [position for position in sources if position > head]):
            continue
        first, *body = (item for item in items[head : ends[-1] + 1] if isinstance(item, Instr))
        site = min(filter(None, (first.lineno, items[ends[-1]].lineno)), default=first_line), head
        leaves = any(
            item.name.startswith(_LEAVING) or isinstance(item.arg, Label) and not head <= heads[item.arg] <= ends[-1]
            for item in body
            if item.name != "FOR_ITER"
        )
        marks[head] = [_constant(None), *_apply((*hooks.start_loop, *site), 1), Instr("POP_TOP")]
        for end in ends:
            has_items = first.name == "FOR_ITER" and not leaves and items[end].name == "JUMP_BACKWARD"
            given = Instr("COPY", 1) if has_items else _constant(None)
            marks[end] = [given, *_apply((*hooks.end_turn, *site), 1), Instr("POP_TOP")]
        for position in (head, *ends):
            for instruction in marks[position]:
                instruction.location = (first if position == head else items[position]).location
    return marks


def _formatted_for_print(instructions: list[Instr]) -> set[int]:
    """The ids of the instructions that format an argument of `print`: with `%`, or as part of an f-string."""
    starts = {_span(item)[0] for item in instructions if item.name == "LOAD_GLOBAL" and item.arg == (True, "print")}
    if not starts:
        return set()
    found = set()
    for position, item in enumerate(instructions):
        if item.name in _FORMATS or item.name == "BINARY_OP" and item.arg == BinaryOp.REMAINDER:
            around = (
                other
                for other in instructions[position:]
                if other.name != "BUILD_STRING" and _encloses(_span(other), _span(item))
            )
            if (user := next(around, None)) and _span(user)[0] in starts and _ends_call(user):
                found.add(id(item))
    return found


def _ends_call(instruction: Instr) -> bool:
    """The names of a call's keywords are loaded, as a constant, under the span of the whole call."""
    return instruction.name in (*_CALLS, "CALL_KW", "KW_NAMES", "LOAD_CONST")


def _encloses(outer: _Span, inner: _Span) -> bool:
    return outer != inner and outer[0] <= inner[0] and inner[1] <= outer[1]


def _span(instruction: Instr) -> _Span:
    """The line and column at which the source of an instruction starts, and ends."""
    where = instruction.location
    if where is None:
        return (0, 0), (0, 0)
    return (where.lineno or 0, where.col_offset or 0), (where.end_lineno or 0, where.end_col_offset or 0)


def _replace(instruction: Instr, following: Any, hooks: _Hooks, is_printed: bool) -> list[Instr]:
    name = instruction.name
    argument: Any = instruction.arg
    following_name = following.name if following else None
    before_callable = [_constant(hooks.call), Instr("SWAP", 2)]
    match name:
        case "PUSH_NULL" if following_name == "CALL_FUNCTION_EX":
            return [_constant(None)]
        case "PUSH_NULL":
            return [_constant(hooks.call)] if _SPARE_SLOT_FIRST else before_callable
        case "LOAD_GLOBAL" if argument[0]:
            return [_constant(hooks.call), Instr(name, (False, argument[1]))]
        case "MAKE_FUNCTION" | "SET_FUNCTION_ATTRIBUTE" | "CALL" if following_name in _CALLS and not following.arg:
            # A decorator is called as if it were a method of what it decorates, so there is no spare slot.
            return [instruction, *_at_depth(hooks.decorator, 2)]
        case "CALL_FUNCTION_EX":
            has_keywords = sys.version_info >= (3, 14) or argument & 1
            return _apply(hooks.call_unpacking, 4 if has_keywords else 3)
        case "LOAD_ATTR" | "LOAD_METHOD":
            is_method, attribute = argument if isinstance(argument, tuple) else (name == "LOAD_METHOD", argument)
            return [_constant(attribute), *_apply(hooks.load_attribute, 2), *(before_callable if is_method else ())]
        case "LOAD_SUPER_ATTR":
            is_method, _, attribute = argument
            return [_constant(attribute), *_apply(hooks.load_from_super, 4), *(before_callable if is_method else ())]
        case "STORE_ATTR":
            return [_constant(argument), *_apply(hooks.assign_attribute, 3), Instr("POP_TOP")]
        case "DELETE_ATTR":
            return [_constant(argument), *_apply(hooks.delete_attribute, 2), Instr("POP_TOP")]
        case "IMPORT_FROM":
            return [instruction, Instr("COPY", 2), _constant(argument), *_apply(hooks.imported, 3)]
        case "IS_OP":
            return [*_apply(hooks.identical, 2), _constant(True), instruction]
        case "MATCH_CLASS":
            return [_constant(argument), *_apply(hooks.match_class, 4)]
        case "PUSH_EXC_INFO":
            return [instruction, *_apply(hooks.caught, 1)]
        case "COPY" if following_name == "LOAD_SPECIAL":
            return [*_apply(hooks.operand, 1), instruction]
        case _ if name in _FORMATS:
            has_spec = name == "FORMAT_WITH_SPEC" or name == "FORMAT_VALUE" and argument & 4
            return [*_at_depth(hooks.printed if is_printed else hooks.operand, 2 if has_spec else 1), instruction]
        case "BINARY_OP" if is_printed:
            return _apply(hooks.printed_remainder, 2)
        case "BINARY_OP" if getattr(argument, "name", None) == "SUBSCR":
            return [*_at_depth(hooks.container, 2), instruction]
    if name in _CONTAINERS:
        return [*_at_depth(hooks.container, _CONTAINERS[name]), instruction]
    return [*(step for depth in _OPERANDS.get(name, ()) for step in _at_depth(hooks.operand, depth)), instruction]


def _constant(value: Any) -> Instr:
    return Instr("LOAD_CONST", value)


def _apply(hook: Any, count: int) -> list[Instr]:
    """Replace the top `count` items of the stack by the hook's result for them."""
    sink = [Instr("SWAP", depth) for depth in range(count + 1, 1, -1)]
    prepare = [Instr("PRECALL", count - 1)] if sys.version_info < (3, 12) else []
    return [_constant(hook), *sink, *prepare, Instr("CALL", count - 1)]


def _at_depth(hook: Any, depth: int) -> list[Instr]:
    return _apply(hook, 1) if depth == 1 else [Instr("SWAP", depth), *_apply(hook, 1), Instr("SWAP", depth)]
