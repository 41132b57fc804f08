"""The `fusile` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import shlex
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fusile.backends.compile import resolve_target
from fusile.errors import Error, TraceError
from fusile.frontend.jit import Jitted, Method, jit
from fusile.frontend.places import is_library_file
from fusile.frontend.program import Program
from fusile.frontend.spec import Spec
from fusile.passes.target import GpuTarget
from fusile.tools import generate, info, ns, opt
from fusile.tools.arguments import load_function, parse_arguments
from fusile.tools.benchmark import benchmark
from fusile.tools.call import Call, as_jitted
from fusile.tools.highlight import print_ir


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_joined(sys.argv[1:] if arguments is None else arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The tables are not ASCII, and the locale may be.
    try:
        status = options.run(options) or 0
        sys.stdout.flush()
    except Error as error:
        print(f"fusile {options.command}: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader has seen enough, as `head` has.
            return 128 + signal.SIGPIPE
        print(f"fusile {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _joined(words: Sequence[str]) -> list[str]:
    """With each `--arg` joined to its value, since argparse takes a number such as -1e-3 for an option."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--arg"] and not word.startswith("--"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _dump(options: argparse.Namespace) -> None:
    args, kwargs = parse_arguments(options.arg, options.size, filled=False)
    with _users_code():
        program = _function(options).compile(*args, **kwargs)
    names = options.stage or ([] if options.explain else list(program.stages))
    for name in names:
        if name not in program.stages:
            raise Error(f"there is no stage {name!r}; the stages are {', '.join(program.stages)}")
    for name in names:
        print_ir(f"// ----- {name}\n" * (len(names) > 1) + program.stages[name], is_python=name == "triton")
    if options.explain:
        print(program.explain())


def _bench(options: argparse.Namespace) -> None:
    args, kwargs = parse_arguments(options.arg, options.size, filled=True)
    with _users_code():
        result = benchmark(_function(options), *args, **kwargs)
    print(result)


def _export(options: argparse.Namespace) -> None:
    if not options.output:
        raise Error("-o is empty: name the folder to write")
    with _users_code():
        loaded = load_function(options.function)
        is_compiled = isinstance(loaded, Program) and not isinstance(loaded._compiled.target, GpuTarget)
        function: Any = loaded if is_compiled and not options.arg and not options.target else _jitted(loaded, options)
    if isinstance(function, Program) or _unbound(function)._target_name.startswith("cpu"):
        _export_library(function, options)
    elif options.cpu is not None or options.name is not None:
        raise Error("--cpu and --name are for a C library, and this target is a GPU's: leave them out")
    else:
        _export_bundle(function, options)


def _export_library(function: Jitted | Method | Program, options: argparse.Namespace) -> None:
    from fusile.backends.cpu import standalone
    from fusile.tools.exporting import library

    if options.compact:
        raise Error("--compact is for a GPU's bundle: leave it out, or add a target such as --target cuda:sm_90")
    folder = Path(options.output).expanduser()
    with _users_code(), warnings.catch_warnings(record=True) as caught:
        if not isinstance(function, Program):
            args, kwargs = parse_arguments(options.arg, options.size, filled=_unbound(function)._autotune)
            if options.cpu is not None:  # Weights are packed, and loops rolled, for the target of the trace.
                options.target = standalone.target_named(options.cpu).name
                function = _jitted(function, options)
            function = function.compile(*args, **kwargs)
        name = library.write(function, folder, options.name, options.cpu)
    for warning in caught:
        print(f"fusile export: {warning.message}", file=sys.stderr)
    files = [file for file in (f"{name}.h", f"{name}.o", f"lib{name}.so") if (folder / file).exists()]
    print(f"Wrote {', '.join(files)} and a manifest to {folder}.")


def _export_bundle(function: Callable[..., Any], options: argparse.Namespace) -> None:
    from fusile.backends.triton.runtime.example import PERIOD
    from fusile.tools.bundle import write_bundle

    args, kwargs = parse_arguments(options.arg, options.size, filled=True, period=PERIOD if options.compact else None)
    folder = Path(options.output).expanduser()
    with _users_code():
        bundle = write_bundle(Call(function, tuple(args), kwargs), folder.absolute(), options.compact)
    print(
        f"Wrote {bundle.name} for {bundle.target}. To check and time it: python {shlex.quote(str(folder / 'run.py'))}"
    )


def _explore(options: argparse.Namespace) -> None:
    from fusile.tools.explorer.page import write_report
    from fusile.tools.explorer.timing import why_it_cannot_run

    args, kwargs = parse_arguments(options.arg, options.size, filled=False)
    sizes = [size for value in (*args, *kwargs.values()) if type(value) is Spec for size in value.shape]
    with _users_code():
        program = _function(options).compile(*args, **kwargs)
    can_run = not any(isinstance(size, str) for size in sizes) and not why_it_cannot_run(program)
    args, kwargs = parse_arguments(options.arg, options.size, filled=True) if can_run else ([], {})
    with _users_code():
        page = write_report(
            program, options.output or f"{options.function.rpartition(':')[2]}.html", tuple(args), kwargs
        )
    print(f"Wrote {page}. Open it in a browser.")


def _function(options: argparse.Namespace) -> Jitted | Method:
    """The function that the command line names, jitted with its own options but for those given here."""
    return _jitted(load_function(options.function), options)


def _jitted(function: Callable[..., Any], options: argparse.Namespace) -> Jitted | Method:
    own = _unbound(function)
    target, *rest = own._options
    target = target if options.target is None else options.target
    jitted = jit(own._function, target, *rest, tf32=options.tf32 or own._tf32, autotune=own._autotune)
    return Method(jitted, *function.args) if isinstance(function, Method) else jitted


def _unbound(function: Callable[..., Any]) -> Jitted:
    return as_jitted(function.func if isinstance(function, Method) else function)


def _opt(options: argparse.Namespace) -> None:
    target, piped = resolve_target(options.target, options.tf32), options.file == "-"
    try:
        source = sys.stdin.buffer.read() if piped else Path(options.file).read_bytes()
    except OSError as error:
        raise Error(f"{options.file}: {error.strerror}") from None
    text = opt.optimize(source, "<stdin>" if piped else options.file, options.passes, target)
    print_ir(text, is_python="lower" in options.passes and isinstance(target, GpuTarget))


def _info(options: argparse.Namespace) -> None:
    print(info.describe())


@contextlib.contextmanager
def _users_code() -> Iterator[None]:
    """What it prints stays out of our output, and what it raises is told in a line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error as error:
        callers = [(frame.filename, frame.lineno) for frame in traceback.extract_stack()]
        if isinstance(error, TraceError) and error.place and error.place[:2] in callers:
            error.place = None  # The fault is in the command line, and this is the script that started us.
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{frame.filename}:{frame.lineno}: " for frame in frames if not is_library_file(frame.filename)]
        place, cause = "".join(places[-1:]), str(error)
        if isinstance(error, SyntaxError) and error.lineno:
            place, cause = f"{error.filename}:{error.lineno}: ", error.msg
        raise Error(f"{place}{type(error).__name__}: {cause}") from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("fusile", description="Compile plain NumPy code to fused native kernels, and see inside.")
    parser.add_argument("--version", action="version", version=f"fusile {info.version('fusile')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(run=run)
        return subparser

    dump = command("dump", _dump, "print a function's IR after each stage of the compiler")
    bench = command("bench", _bench, "time a function beside NumPy, and each of its kernels")
    export = command("export", _export, "write a function as a C library, or as a bundle that checks itself on a GPU")
    explore = command("explore", _explore, "write an HTML page of a function's stages, graph and kernel times")
    for subparser in (dump, bench, export, explore):
        subparser.add_argument("function", metavar="FILE.py:NAME", help="a function, jitted or plain")
        subparser.add_argument(
            "--arg",
            action="append",
            default=[],
            help="the next argument: a type such as 'float32[B,19]', a .npy file, or a Python literal such as 0.5; "
            "start it with NAME= to pass it by keyword",
        )
        subparser.add_argument(
            "--size", action="append", default=[], metavar="B=64", help="give a value to a symbolic size"
        )
        subparser.add_argument(
            "--target", help="such as cpu:avx512 or cuda:sm_90; `fusile info` lists them (default: the function's own)"
        )
    dump.add_argument("--stage", action="append", help="print this stage, such as fused, asm or ptx (default: all)")
    dump.add_argument("--explain", action="store_true", help="say what fused, what did not, and why")
    export.add_argument("-o", "--output", required=True, metavar="FOLDER", help="a new or empty one, or an export")
    export.add_argument(
        "--cpu", help="the instruction set: sse4, avx2, avx512, neon or native (default: this machine's)"
    )
    export.add_argument("--name", help="the function's name in C, and the files' (default: its own)")
    export.add_argument(
        "--compact", action="store_true", help="in a bundle, store large arrays in a small part of their size"
    )
    explore.add_argument("-o", "--output", metavar="FILE", help="default: NAME.html")

    passes = command("opt", _opt, "verify IR text, and run passes on it")
    passes.add_argument("file", nargs="?", default="-", help="default: standard input")
    passes.add_argument(
        "--pass",
        dest="passes",
        action="append",
        default=[],
        choices=list(opt.PASSES),
        metavar="NAME",
        help=f"the next pass: {', '.join(opt.PASSES)}",
    )
    passes.add_argument("--target", default="cpu", help="such as cpu:avx512 or cuda:sm_90 (default: cpu)")
    for subparser in (dump, bench, export, explore, passes):
        subparser.add_argument("--tf32", action="store_true", help="let float32 contractions use TF32 on a GPU")

    ns.add_arguments(command("ns", ns.run, "check a NeuralScript network, or compile it"))
    generate.add_arguments(command("generate", generate.run, "continue a text with a language model"))
    command("info", _info, "show versions, the CPU, the threads and the disk cache")
    return parser
