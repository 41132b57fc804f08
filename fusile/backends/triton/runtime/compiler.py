"""Running Triton's compiler, stage by stage.

`triton.compile` needs a cache folder that it can write, and drops what `ptxas` says of registers and spills. So this
drives the same stages itself. Call it with `loading.lock("triton")` held.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from fusile.backends.triton.runtime import loading
from fusile.backends.triton.runtime.architectures import Architecture
from fusile.backends.triton.runtime.plan import ALIGNMENT, INDEX, Variant

TYPES = {
    "bool": "i8",
    "bfloat16": "bf16",
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
"""Triton's name for each dtype in memory."""
_OPTIONS = {
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,  # NVIDIA's and AMD's switches for flushing subnormals to zero.
    "allow_flush_denorm": False,
    "sanitize_overflow": False,
}
_TOOLS = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH", "PTXAS_OPTIONS"


def identity() -> str:
    """Triton's version, and the settings in the environment that change its output."""
    triton = loading.import_triton()
    settings = triton._C.libtriton.get_cache_invalidating_env_vars()
    settings.pop("TRITON_INTERPRET", None)
    settings.update((name, os.environ[name]) for name in _TOOLS if name in os.environ)
    return f"Triton {triton.__version__} {sorted(settings.items())}"


class Compilation:
    """One variant on its way from source to a binary."""

    has_lines = False
    """Whether LLVM IR and the assembly keep debug locations."""

    def __init__(self, source: str, variant: Variant, architecture: Architecture) -> None:
        self._triton = triton = loading.import_triton()
        self._source, self._variant = source, variant
        if architecture.vendor == "cuda":
            self._target = triton.backends.compiler.GPUTarget("cuda", int(architecture.name[3:]), architecture.lanes)
        else:
            self._target = triton.backends.compiler.GPUTarget("hip", architecture.name, architecture.lanes)
        self._backend = triton.compiler.make_backend(self._target)
        config = variant.config
        self._options = self._backend.parse_options(
            {
                **_OPTIONS,
                "arch": architecture.name.replace("_", ""),
                "num_warps": config.warps,
                "num_stages": config.stages,
            }
        )
        self.metadata: dict[str, Any] = {"target": self._target, **vars(self._options)}
        """What the stages have found out so far, under Triton's names."""
        self.log = ""
        """What `ptxas` said."""
        self._module: Any = None
        self._stages: dict[str, Any] = {}

    def parse(self) -> None:
        """Run the front end and the verifier."""
        ir, backend = self._triton._C.libtriton.ir, self._backend
        with _for_compiling(self._triton):
            function = self._specialized(loading.load(self._source)[self._variant.kernel.name])
            self._context = ir.context()  # Modules do not keep it alive.
            ir.load_dialects(self._context)
            backend.load_dialects(self._context)
            hooks = backend.get_codegen_implementation(self._options), backend.get_module_map()
            self._module = function.make_ir(self._target, self._options, *hooks, self._context)
        backend.add_stages(self._stages, self._options, function.language)

    def lower(self, stage: str) -> Any:
        """Run the next stage, which has this name in Triton. It gives text, or at last the binary's bytes."""
        knobs, vendor = self._triton.knobs, sys.modules[type(self._backend).__module__]
        said: list[str] = []
        with (
            _replaced(vars(knobs.compilation), disable_line_info=not self.has_lines),
            _replaced(vars(knobs.nvidia), dump_ptxas_log=True),
            _replaced(vars(vendor), **{"print": said.append} if stage == "cubin" else {}),
        ):
            self._module = self._stages[stage](self._module, self.metadata)
        self.log += "".join(said)
        return self._module if isinstance(self._module, str | bytes) else self._module.str_nodebug()

    def _specialized(self, function: Any) -> Any:
        variant, language = self._variant, self._triton.language
        kernel = variant.kernel
        types = [f"*{TYPES[dtype]}" for dtype in kernel.buffers]
        types += ["i64" if variant.is_wide else "i32"] * len(kernel.symbols)
        constants: dict[str, Any] = dict(variant.config.blocks)
        if kernel.reach is not None:
            constants[INDEX] = language.int64 if variant.is_wide else language.int32
        names = function.arg_names
        if len(names) != len(types) + len(constants) or set(names[len(types) :]) != set(constants):
            passed = f"{len(kernel.buffers)} pointers, {len(kernel.symbols)} sizes and the constexprs {list(constants)}"
            raise TypeError(f"it takes ({', '.join(names)}), but its plan passes {passed}")
        signature = dict(zip(names, [*types, *["constexpr"] * len(constants)]))
        # There is no `tt.pointer_range`. With it AMD's back end takes offsets to be unsigned, and within 2 GiB.
        hints = {(at,): [["tt.divisibility", ALIGNMENT]] for at, is_aligned in enumerate(variant.aligned) if is_aligned}
        return self._triton.compiler.ASTSource(function, signature, constants, hints)


@contextlib.contextmanager
def _for_compiling(triton: Any) -> Iterator[None]:
    """Undo `TRITON_INTERPRET=1`, under which even `tl.sum` was made a function that cannot be compiled."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(vars(triton.knobs.runtime), interpret=False))
        if not isinstance(triton.language.sum, triton.JITFunction):
            kind = type(triton.language.sum)
            for name, module in list(sys.modules.items()):
                if name.startswith("triton.language"):
                    functions = {key: triton.jit(item.fn) for key, item in vars(module).items() if type(item) is kind}
                    stack.enter_context(_replaced(vars(module), **functions))
        yield


@contextlib.contextmanager
def _replaced(namespace: dict[str, Any], **values: Any) -> Iterator[None]:
    """Triton's own way to set a knob also writes to the environment, which child processes would inherit."""
    before = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del namespace[name]
        namespace.update(before)
