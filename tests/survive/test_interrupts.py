"""Ctrl-C at any moment raises KeyboardInterrupt, after which everything still works."""

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import llvm
from tests.survive.processes import compile_one, in_child

SIDE = 2**22
ONES = np.broadcast_to(np.float32(1), (2**12, 2**26))
LINE = np.arange(SIDE, dtype=np.float32)
ENDLESS = {
    "loop": (lambda x: fs.while_loop(lambda x: x[0] >= 0, lambda x: x + 1, x), LINE[:3]),
    "product": (lambda x: x @ x.T, ONES),
    "pairs": (lambda x: np.abs(x[:, None] - x).sum(1), LINE),
    "total": (lambda x: np.abs(x[:, None] - x).sum(), LINE),
}
"""Each would take longer than a child is given."""


def is_interrupted(function, *arguments):
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        function(*arguments)
    return True


def still_works(number):
    """On another thread too, which a lock that was left taken would stop."""
    compile_one(number)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(compile_one, number).result()


@pytest.mark.parametrize("name", ENDLESS)
def test_native_code_stops(name):
    def scenario(function, x):
        program, total = fs.jit(function).compile(x), fs.jit(np.sum)
        assert is_interrupted(program, x)
        assert total(np.ones(2**20)) == 2**20

    in_child(scenario, *ENDLESS[name])


def test_a_kernel_stops_when_its_sizes_are_far_from_those_that_it_was_compiled_for():
    program = fs.jit(ENDLESS["pairs"][0]).compile(fs.Spec("N", np.float32))
    in_child(is_interrupted, program, LINE[: 2**20])


def test_a_handler_that_returns_lets_a_kernel_finish():
    def scenario():
        x, seen = LINE[: 2**15], []
        count, total = fs.jit(lambda x: (x[:, None] < x).sum(1)).compile(x), fs.jit(np.sum).compile(x)
        signal.signal(signal.SIGPROF, lambda *_: seen.append(total(x)))
        signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
        assert np.array_equal(count(x), x[::-1])
        signal.setitimer(signal.ITIMER_PROF, 0)
        assert set(seen) == {total(x)}

    in_child(scenario)


def test_a_long_trace_stops():
    def steps(x, count):
        for n in range(count):
            x = x + np.linalg.matrix_power(np.eye(2), n).sum()
        return x

    def scenario():
        jitted = fs.jit(steps)
        assert is_interrupted(jitted, LINE[:3], 10**9)
        assert jitted(LINE[:3], 1).tolist() == [2, 3, 4]
        still_works(0)

    in_child(scenario)


def test_a_compile_stops_while_other_threads_generate_code():
    def scenario():
        emit, once = llvm._emit, iter([signal.SIGINT])
        llvm._emit = lambda *arguments: os.kill(os.getpid(), next(once, 0)) or emit(*arguments)
        jitted, x = fs.jit(lambda x: (x.cumsum(), x[:31].sum(), x[:47].max())), LINE[:61]
        with pytest.raises(KeyboardInterrupt):
            jitted(x)
        assert jitted(x)[1:] == (465, 46)
        still_works(0)

    in_child(scenario)


_DELICATE = ("llvmlite", "contextlib", "llvm.py", "objects.py", "cache.py", "context.py", "jit.py", "trace.py")
"""The code that holds locks, native objects or the thread's state."""


def watched(action, visit):
    """Call `visit` with each point at which Python could run a signal's handler."""

    def profile(frame, event, _):
        if event in ("call", "c_return") and any(part in frame.f_code.co_filename for part in _DELICATE):
            visit((frame.f_code, frame.f_lasti, frame.f_back.f_code))

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("step", [29, pytest.param(1, marks=pytest.mark.slow)])
def test_a_compile_can_be_interrupted_anywhere(step):
    numbers, points = itertools.count(1000), {}

    def action():
        compile_one(next(numbers))

    def interrupt(chosen):
        def visit(point):
            if point == chosen:
                raise KeyboardInterrupt

        try:
            watched(action, visit)
        except KeyboardInterrupt as error:
            return error

    def scenario():
        sys.unraisablehook = lambda _: None  # Python drops what is raised in a finaliser.
        action()
        watched(action, points.setdefault)
        count = 0
        for point in list(points)[::step]:
            last = interrupt(point)  # A prompt keeps the traceback, and so the frames, until the next error.
            count += last is not None
            try:
                still_works(0)
                del last
                compile_one(0)
            except Exception as error:
                raise AssertionError(point) from error
        assert count > len(points) // step // 2

    in_child(scenario)
