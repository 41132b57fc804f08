"""`fusile ns`: checking a NeuralScript file, and compiling it to IR, a C library or a GPU bundle."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fusile.backends.compile import resolve_target
from fusile.errors import Error, make_error
from fusile.frontend.jit import compile_for, jit
from fusile.frontend.program import Program
from fusile.tools.highlight import print_ir

if TYPE_CHECKING:
    from fusile.importers.ns.entries import Entries

_DEFAULTS = {"mlir": "fused", "cuda": "sm_90", "rocm": "gfx942"}
"""Of the options whose value may be left out."""
_EXAMPLE_SIZE = 32
"""Of each `Dynamic` axis in a bundle's example."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, product = parser.add_argument, parser.add_mutually_exclusive_group().add_argument

    def optional(add: Any, name: str, metavar: str, summary: str) -> None:
        add(f"--{name}", nargs="?", const=True, metavar=metavar, help=f"{summary} (default: {_DEFAULTS[name]})")

    add("file", nargs="?", metavar="FILE.ns")
    add("--check", action="store_true", help="check the names and shapes, which is the default")
    optional(add, "mlir", "STAGE", "print the IR after a stage, such as traced, asm or all")
    product("--runtime", action="store_true", help="write libmodel.so and ns_runtime.h")
    optional(product, "cuda", "ARCH", "write a Triton bundle for an NVIDIA GPU")
    optional(product, "rocm", "ARCH", "write a Triton bundle for an AMD GPU")
    add("-o", "--output", metavar="PATH", help="the folder (default: out), or the file for --mlir")
    add("--network", metavar="NAME", help="one of several in the file")
    add("--train", action="store_true", help="print or bundle the training step, and not `forward`")
    add("--fp16", action="store_true", help="compute in half precision, over float32 weights")
    add("--cpu", help="the instruction set, such as avx2 or neon (default: this machine's)")
    add("--cpp", action="store_true", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    from fusile.importers.ns import loading
    from fusile.importers.ns.entries import Entries
    from fusile.importers.ns.faults import InvalidSource

    _complete(options)
    try:
        networks = loading.read(options.file)
    except InvalidSource as error:
        print(error, file=sys.stderr)  # Its heading starts a line, since scripts look for it.
        return 1
    compiles = options.mlir or options.runtime or options.gpu
    if compiles or options.network is not None:
        definition = loading.define(networks, options.network, options.file)
    if options.check or not compiles:
        print("Shape checking passed.")
    if compiles:
        try:
            program = _compile(Entries(definition, options.fp16), options)
        except MemoryError:
            raise Error(f"the weights of {definition.network.name} do not fit in memory") from None
        print(f"Fusion: {sum(len(kernel.ops) > 1 for kernel in program.kernels)} groups fused", file=sys.stderr)
    return 0


def _complete(options: argparse.Namespace) -> None:
    """Fill in what was left out, and refuse what cannot be meant."""
    if options.cpp:
        raise make_error(
            "--cpp is gone: fusile compiles a network straight to machine code, and writes no C++.",
            "use `--runtime -o out`, which writes out/libmodel.so and out/ns_runtime.h for a C or C++ host.",
        )
    for name in _DEFAULTS:
        # In `--mlir net.ns`, argparse takes the file for the option's value.
        if options.file is None and isinstance(value := getattr(options, name), str) and _looks_like_file(value):
            options.file = value
            setattr(options, name, True)
        if getattr(options, name) in (True, ""):
            setattr(options, name, _DEFAULTS[name])
    if options.file is None:
        raise make_error("No file is named.", "name one, as in `fusile ns net.ns --check`.")
    gpus = [(vendor, getattr(options, vendor)) for vendor in ("cuda", "rocm") if getattr(options, vendor)]
    options.gpu = next((f"{vendor}:{name.removeprefix(f'{vendor}:')}" for vendor, name in gpus), None)
    if options.gpu and options.cpu:
        raise make_error("--cpu names an instruction set, which a GPU has no use for.", "leave it out.")
    if options.output and not (options.check or options.mlir or options.runtime or options.gpu):
        raise make_error("-o does not say what to write.", "add --runtime, --mlir, --cuda or --rocm.")


def _looks_like_file(value: str) -> bool:
    return "." in value or Path(value).exists()


def _compile(entries: Entries, options: argparse.Namespace) -> Program:
    """Make all that was asked for, and give the program of `forward` or of the training step."""
    from fusile.backends.cpu import standalone
    from fusile.tools import ns_runtime

    name, folder = "train_step" if options.train else "infer", Path(options.output or "out").expanduser()
    specs = entries.specs(name)
    if options.runtime:
        program = ns_runtime.write(entries, folder, cpu=options.cpu)[name]
        print(f"Wrote {folder / 'libmodel.so'} and {folder / 'ns_runtime.h'}.", file=sys.stderr)
    else:
        target = resolve_target(options.gpu) if options.gpu else standalone.target_named(options.cpu)
        program = compile_for(target, getattr(entries, name), *specs)
    if options.mlir:
        _show(program, options.mlir, None if options.runtime else options.output)
    elif options.gpu:
        _bundle(entries, name, options.gpu, folder)
    return program


def _show(program: Program, stage: str, output: str | None) -> None:
    if stage == "all":
        text = "\n".join(f"// ----- {name}\n{text}" for name, text in program.stages.items())
    elif stage in program.stages:
        text = program.stages[stage]
    else:
        raise Error(f"there is no stage {stage!r}; the stages are {', '.join(program.stages)}")
    if output in (None, "-"):
        print_ir(text, is_python=stage == "triton")
        return
    try:
        Path(str(output)).expanduser().write_text(text, "utf-8")
    except OSError as error:
        raise make_error(f"{output} cannot be written: {error.strerror}.", "name another file.") from None


def _bundle(entries: Entries, name: str, target: str, folder: Path) -> None:
    """Its example has the weights that `load` draws. It serves any number of rows, as the C library does."""
    from fusile import tree
    from fusile.importers.ns.loading import initialised
    from fusile.tools.bundle import write_bundle
    from fusile.tools.call import Call

    model = initialised(entries.definition, None, entries.fp16)
    arguments = [list(model.weights.values()), model.alive]
    if name == "train_step":
        arguments += [tree.leaves(model.initial_state()), np.float32(1e-3)]
    specs = entries.inputs("train" if name == "train_step" else "forward")
    dynamic = {
        position: {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for position, spec in enumerate(specs, len(arguments))
    }
    arguments += _example(entries, [spec.shape for spec in specs], has_labels=name == "train_step")
    write_bundle(Call(jit(getattr(entries, name), target, dynamic=dynamic), tuple(arguments), {}), folder.absolute())
    runner = shlex.quote(str(folder / "run.py"))
    print(f"Wrote {entries.network.name} for {target}. To check and time it: python {runner}", file=sys.stderr)


def _example(entries: Entries, shapes: list[tuple[int | str, ...]], has_labels: bool) -> list[np.ndarray]:
    """Inputs that every layer accepts: valid ids if there is an Embedding, and one-hot labels."""
    from fusile.importers.ns.checked import Embedding

    vocabularies = [layer.vocab_size for layer in entries.network.layers.values() if isinstance(layer, Embedding)]
    random, arrays = np.random.default_rng(0), []
    for position, symbolic in enumerate(shapes):
        shape = [_EXAMPLE_SIZE if isinstance(size, str) else size for size in symbolic]
        values: Any = random.standard_normal(shape)
        if has_labels and position and len(shape) > 1:
            values = values == values.max(-1, keepdims=True)
        elif vocabularies:
            values = random.integers(min(vocabularies), size=shape)
        arrays.append(np.asarray(values, np.float32))
    return arrays
