"""`Program.export`: a C library for a CPU's program, and a bundle for a GPU's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fusile.dialects import sizes
from fusile.errors import make_error
from fusile.frontend.jit import jit
from fusile.frontend.program import Program
from fusile.passes.target import GpuTarget
from fusile.tools.arguments import parse_arguments
from fusile.tools.exporting import library


def export(program: Program, folder: str | os.PathLike[str], name: str | None, cpu: str | None) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in os.fspath(folder):
        raise make_error(f"{folder!r} is not a path.", "name the folder to write.", TypeError)
    path, target = Path(folder).expanduser(), program._compiled.target
    if not isinstance(target, GpuTarget):
        library.write(program, path, name, cpu)
    elif name is not None or cpu is not None:
        raise make_error(f"A bundle for {target.name} takes no name= or cpu=.", "leave them out.", ValueError)
    else:
        _bundle_with_example(program, target, path)
    return path


def _bundle_with_example(program: Program, target: GpuTarget, folder: Path) -> None:
    """A bundle holds an example, and a program has kept none. So arrays are made up, as the command's are."""
    from fusile.tools.bundle import write_bundle
    from fusile.tools.call import Call

    outline, hints = program._outline, program._hints
    types = {path: type_ for _, path, type_, _ in program._expected}
    names = [*outline.positional, *outline.keywords][len(program._bound_arguments) :]
    if others := [name for name in names if name not in types and name not in outline.constants]:
        cause = f"A bundle holds an example of each argument, and none can be made up for `{others[0]}`."
        raise make_error(cause, "export it with `fusile export`, which takes the example in --arg.")
    arrays = [name for name in names if name in types]
    spelled = [
        str(types[name]._replace(shape=tuple(sizes.evaluate(n, hints) for n in types[name].shape))) for name in arrays
    ]
    values: dict[str, Any] = {**outline.constants, **dict(zip(arrays, parse_arguments(spelled, (), filled=True)[0]))}
    dynamic = {name: {axis: str(n) for axis, n in enumerate(types[name].shape) if sizes.name_of(n)} for name in arrays}
    static = [name for name in names if name not in types]
    jitted = jit(
        program._function,
        "triton-interpreter" if target.is_interpreted else target.name,
        static,
        dynamic,
        tf32=target.tf32,
    )
    args = tuple(values[name] for name in names if name not in outline.keywords)
    write_bundle(Call(jitted, args, {name: values[name] for name in outline.keywords}), folder.absolute())
