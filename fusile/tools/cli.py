"""The `fusile` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from fusile.backends.compile import resolve_target
from fusile.errors import Error, TraceError
from fusile.frontend.jit import Jitted, Method, jit
from fusile.frontend.places import is_library_file
from fusile.tools import info, opt
from fusile.tools.arguments import load_function, parse_arguments
from fusile.tools.benchmark import benchmark
from fusile.tools.highlight import print_ir


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_joined(sys.argv[1:] if arguments is None else arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The tables are not ASCII, and the locale may be.
    try:
        options.run(options)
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
    return 0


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
        function = load_function(options.function)
        jitted = function if isinstance(function, Jitted | Method) else jit(function)
        program = jitted.compile(*args, target=options.target, **kwargs)
    names = options.stage or ([] if options.explain else list(program.stages))
    for name in names:
        if name not in program.stages:
            raise Error(f"there is no stage {name!r}; the stages are {', '.join(program.stages)}")
    for name in names:
        print_ir(f"// ----- {name}\n" * (len(names) > 1) + program.stages[name])
    if options.explain:
        print(program.explain())


def _bench(options: argparse.Namespace) -> None:
    args, kwargs = parse_arguments(options.arg, options.size, filled=True)
    with _users_code():
        result = benchmark(load_function(options.function), *args, **kwargs)
    print(result)


def _opt(options: argparse.Namespace) -> None:
    target, piped = resolve_target(options.target), options.file == "-"
    try:
        source = sys.stdin.buffer.read() if piped else Path(options.file).read_bytes()
    except OSError as error:
        raise Error(f"{options.file}: {error.strerror}") from None
    print_ir(opt.optimize(source, "<stdin>" if piped else options.file, options.passes, target))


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

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(run=run)
        return subparser

    dump = command("dump", _dump, "print a function's IR after each stage of the compiler")
    bench = command("bench", _bench, "time a function beside NumPy, and each of its kernels")
    for subparser in (dump, bench):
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
    dump.add_argument("--stage", action="append", help="print this stage, such as fused or asm (default: all)")
    dump.add_argument("--explain", action="store_true", help="say what fused, what did not, and why")
    dump.add_argument("--target", help="such as cpu:avx512; `fusile info` lists them (default: the function's own)")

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
    passes.add_argument("--target", default="cpu", help="such as cpu:avx512 (default: cpu)")

    command("info", _info, "show versions, the CPU, the threads and the disk cache")
    return parser
