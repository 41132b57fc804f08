"""From a kernel's source to a binary that fits an architecture, with no device."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusile.backends.triton.runtime import compiler, loading
from fusile.backends.triton.runtime.architectures import MAX_THREADS, Architecture
from fusile.backends.triton.runtime.plan import ALIGNMENT, Kernel, Plan, Variant
from fusile.dialects.sizes import evaluate
from fusile.errors import Error, TraceError, make_error

Store: TypeAlias = Callable[[str, Callable[[], bytes]], bytes]
"""A cache. It takes the text that names an entry, and a function that makes the entry if there is none."""

_OUT_OF_RESOURCES = re.compile(
    r"exceeds triton maximum tensor numel|register allocation failed|insufficient registers|uses too much"
    r"|ran out of registers|out of resource|exceeds limit",
    re.IGNORECASE,
)
"""What Triton, `ptxas` and LLVM say of a kernel that is sound, but too large."""


class DoesNotFit(TraceError):
    """A kernel needs more of something than the architecture has."""


@dataclass(frozen=True)
class Binary:
    """A variant's machine code, which fits its architecture."""

    name: str
    image: bytes = field(repr=False)
    """A cubin or an hsaco."""
    threads: int
    shared_bytes: int
    """The dynamic shared memory that a launch must ask for."""
    hidden_pointers: int
    """How many null pointers a launch must pass after the kernel's own parameters."""
    registers: int
    """For each thread."""
    spilled_bytes: int
    """For each thread. An array on the stack, as in the sine of a huge argument, is not a spill."""
    occupancy: float
    """The share of a multiprocessor's warps that its programs can fill."""
    static_shared_bytes: int = 0
    tensor_columns: int = 0
    texts: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """`ttir`, `ttgir`, `llvm-ir`, and `ptx` or `amdgcn`."""

    @property
    def resources(self) -> str:
        """As in `38 registers, no spills, 8 KiB of shared memory, 75% occupancy`."""
        shared_bytes = self.shared_bytes + self.static_shared_bytes
        shared = f"{shared_bytes} bytes" if shared_bytes < 1024 else f"{shared_bytes / 1024:.3g} KiB"
        parts = [
            f"{self.registers} registers",
            f"{self.spilled_bytes} bytes spilled" if self.spilled_bytes else "no spills",
            f"{shared} of shared memory" if shared_bytes else "no shared memory",
            *([f"{self.tensor_columns} columns of tensor memory"] if self.tensor_columns else []),
            f"{self.occupancy:.0%} occupancy",
        ]
        return ", ".join(parts)


def build(source: str, variant: Variant, architecture: Architecture, store: Store | None = None) -> Binary:
    """Compile one function of the module `source`. It raises `DoesNotFit` if the architecture cannot run it."""
    kernel = variant.kernel
    with _blaming(variant, architecture):
        text = excerpt(source, kernel.name)

    def make() -> bytes:
        try:
            with loading.lock("triton"), _blaming(variant, architecture):
                fields = dataclasses.asdict(_compile(text, variant, architecture))
        except DoesNotFit as error:  # Finding this out costs as much as a compile, so it is kept too.
            fields = {"refusal": error.cause, "image": b""}
        image = fields.pop("image")
        return zlib.compress(json.dumps(fields).encode() + b"\n" + image, 1)

    signature = kernel.name, kernel.buffers, kernel.reach is None, variant.config, variant.is_wide, variant.aligned
    entry = make() if store is None else store(f"{compiler.identity()}\n{architecture!r}\n{signature}\n{text}", make)
    header, _, image = zlib.decompress(entry).partition(b"\n")
    fields = json.loads(header)
    if "refusal" in fields:
        raise DoesNotFit(fields["refusal"])
    return Binary(image=image, **fields)


def candidates(
    source: str,
    kernel: Kernel,
    addresses: Sequence[int],
    symbols: Mapping[str, int],
    architecture: Architecture,
    store: Store | None = None,
) -> Iterator[tuple[Variant, Binary]]:
    """The configs that fit, each compiled when it is asked for. Those that spill come last, the least first."""
    spilling, refusals = [], []
    symbols = {**dict.fromkeys(kernel.symbols, 0), **symbols}  # A loop's counter may have no value yet.
    for config in kernel.configs:
        variant = kernel.variant(config, addresses, symbols)
        try:
            binary = build(source, variant, architecture, store)
        except DoesNotFit as error:
            refusals.append(f"\n  With {config}, {error.cause}.")
            continue
        if binary.spilled_bytes:
            spilling.append((variant, binary))
        else:
            yield variant, binary
    if len(refusals) == len(kernel.configs):
        cause = f"No configuration of {kernel.name} fits {architecture}.{''.join(refusals)}"
        raise make_error(cause, 'split the function into smaller jitted ones, or use the target "cpu".')
    yield from sorted(spilling, key=lambda pair: pair[1].spilled_bytes)


def launches(plan: Plan, symbols: Mapping[str, int]) -> list[tuple[str, tuple[int, ...]]]:
    """Each launch's kernel, and addresses that are as aligned as its own if every array starts aligned."""
    symbols = {**dict.fromkeys(plan.counters, 0), **symbols}
    return [
        (step.kernel, tuple(evaluate(place.offset, symbols) % ALIGNMENT for place in step.buffers))
        for step in plan.launches
    ]


def check_source(source: str, variant: Variant, architecture: Architecture) -> None:
    """Raise unless Triton's front end and verifier accept the variant. It is much quicker than `build`."""
    with loading.lock("triton"), _blaming(variant, architecture):
        compiler.Compilation(excerpt(source, variant.kernel.name), variant, architecture).parse()


def excerpt(source: str, name: str) -> str:
    """The module without the functions that the function `name` does not use."""
    statements = _statements(source)
    if all(defined != name for defined, _, _ in statements):
        raise NameError("the source does not define it")
    wanted: set[str | None] = {None, name}
    while more := {use for defined, uses, _ in statements if defined in wanted for use in uses} - wanted:
        wanted |= more
    return "\n".join(text for defined, _, text in statements if defined in wanted)


@functools.lru_cache(maxsize=16)
def _statements(source: str) -> list[tuple[str | None, set[str], str]]:
    """For each statement of a module, the function that it defines, the names that it mentions, and its text."""
    lines, statements = source.split("\n"), []
    for node in ast.parse(source).body:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        uses = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        text = "\n".join(lines[first - 1 : node.end_lineno]) + "\n"
        statements.append((node.name if isinstance(node, ast.FunctionDef) else None, uses, text))
    return statements


@contextlib.contextmanager
def _blaming(variant: Variant, architecture: Architecture) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        said, link = [], error
        while True:  # Triton raises one error for each call on the way to the line at fault.
            said.append(str(link).strip() or type(link).__name__)
            if not isinstance(link.__cause__, Exception):
                break
            link = link.__cause__
        if lack := _OUT_OF_RESOURCES.search("\n".join(said)):
            raise DoesNotFit(f"it is too large to compile ({lack[0]})") from error
        cause = f"Triton cannot compile {variant.kernel.name} for {architecture} with {variant.config}: "
        fix = "give TMPDIR a folder that can be written, and check that Triton is installed whole."
        if not isinstance(error, OSError):
            fix = (
                'unless you edited the kernel, this is a bug in fusile or Triton. Report it, and use the target "cpu".'
            )
        raise make_error(cause + "\n".join(said), fix) from error


def _compile(source: str, variant: Variant, architecture: Architecture) -> Binary:
    limits, is_cuda = architecture.multiprocessor, architecture.vendor == "cuda"
    _require("threads", variant.config.warps * architecture.lanes, MAX_THREADS)
    compilation = compiler.Compilation(source, variant, architecture)
    compilation.parse()
    texts = {name: compilation.lower(name) for name in ("ttir", "ttgir")}
    texts["llvm-ir"] = compilation.lower("llir")

    facts = compilation.metadata
    warps, shared_bytes, columns = facts["num_warps"], facts["shared"], facts.get("tmem_size") or 0
    _require("threads", warps * architecture.lanes, MAX_THREADS)
    _require("bytes of shared memory", shared_bytes, architecture.shared_bytes)
    _require("columns of tensor memory", columns, limits.tensor_columns)
    if facts.get("global_scratch_size") or facts.get("profile_scratch_size") or facts["num_ctas"] != 1:
        raise DoesNotFit("it needs scratch memory or clusters of programs, which fusile's launches do not provide")

    assembly = "ptx" if is_cuda else "amdgcn"
    texts[assembly] = compilation.lower(assembly)
    image = compilation.lower("cubin" if is_cuda else "hsaco")
    usage = _nvidia_usage(compilation.log) if is_cuda else _amd_usage(texts[assembly])
    registers, scalar_registers, spilled_bytes, static_bytes = usage
    _require("bytes of shared memory", shared_bytes + static_bytes, architecture.shared_bytes)
    resident = limits.resident(warps, registers, scalar_registers, shared_bytes + static_bytes, columns)
    if not resident:
        raise DoesNotFit(f"its {warps} warps cannot have {registers} registers for each thread")

    (parameters,) = re.findall(rf"^define .*@{facts['name']}\((.*)", texts["llvm-ir"], re.MULTILINE)
    return Binary(
        name=facts["name"],
        image=image,
        threads=warps * architecture.lanes,
        shared_bytes=shared_bytes,
        hidden_pointers=parameters.count("%") - len(variant.aligned),
        registers=registers,
        spilled_bytes=spilled_bytes,
        occupancy=resident * warps / limits.warps,
        static_shared_bytes=static_bytes,
        tensor_columns=columns,
        texts=texts,
    )


def _require(what: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise DoesNotFit(f"it needs {needed:,} {what}, and the limit is {limit:,}")


def _nvidia_usage(log: str) -> tuple[int, int, int, int]:
    """Registers, scalar registers, spilled bytes and static shared bytes. `ptxas` omits the last if there are none."""
    static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
    return _figure(r"Used (\d+) registers", log), 0, _figure(r"(\d+) bytes spill stores", log), static_bytes


def _amd_usage(assembly: str) -> tuple[int, int, int, int]:
    """The same, from the kernel's metadata. Its vector registers include those that accumulate."""

    def figure(key: str) -> int:
        return _figure(rf"\.{key}:\s+(\d+)", assembly)

    # Registers may spill to other registers, which costs no trip to memory.
    spilled_bytes = min(4 * figure("vgpr_spill_count"), figure("private_segment_fixed_size"))
    return figure("vgpr_count"), figure("sgpr_count"), spilled_bytes, figure("group_segment_fixed_size")


def _figure(pattern: str, text: str) -> int:
    """The largest, since a kernel may call functions that have figures of their own."""
    found = re.findall(pattern, text)
    if not found:
        raise LookupError(f"its report of resources has nothing like {pattern!r}")
    return max(map(int, found))
