"""Scenarios that may crash, hang or change their process run in a forked child, which costs no import."""

import functools
import gc
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

import fusile as fs

needs_proc = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs /proc")


class Child:
    def __init__(self, scenario, *arguments, patience=300):
        self._log = tempfile.TemporaryFile("w+")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid == 0:
            try:
                # Python drops a KeyboardInterrupt that lands in JAX's callback, or in a finaliser of inherited garbage.
                gc.callbacks.clear()
                gc.freeze()
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(patience)
                scenario(*arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc(file=self._log)
                self._log.flush()
            finally:
                os._exit(1)

    def wait(self, expected=0):
        """`expected` is an exit status, or minus a signal's number."""
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self._log:
            self._log.seek(0)
            assert status == expected, self._log.read()


def in_child(scenario, *arguments):
    Child(scenario, *arguments).wait()


def in_new_interpreter(test):
    """For a test that measures its whole process, which a fork would inherit. Its parameters must be literals."""

    @functools.wraps(test)
    def run(**parameters):
        script = f"from {test.__module__} import {test.__name__} as test; test.__wrapped__(**{parameters!r})"
        root = Path(__file__).parents[2]
        outcome = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
        print(outcome.stdout)
        assert outcome.returncode == 0, outcome.stderr

    return run


def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def compile_one(number):
    """Compile a function that differs for each number, and check its answer."""
    x = np.arange(5.0)
    assert fs.jit(lambda x, k: x + k, static="k")(x, number).tolist() == (x + number).tolist()
