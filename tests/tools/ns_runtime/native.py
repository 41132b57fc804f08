"""Builds a network's library, and hosts for it: programs in C or C++, and one over ctypes."""

import ctypes
import os
import subprocess
from ctypes import c_char_p, c_float, c_int, c_size_t, c_void_p

import numpy as np

from fusile import ns
from fusile.importers.ns.entries import Entries
from fusile.tools import ns_runtime
from tests.backends.cpu.standalone.hosting import tool

_WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
_SIGNATURES = {
    "ns_runtime_init": (c_void_p, c_void_p, c_size_t),
    "ns_free": (None, c_void_p),
    "ns_model_get_weights": (c_int, c_void_p, c_void_p, c_size_t),
    "ns_model_output_numel": (c_size_t, c_void_p, c_size_t),
    "ns_eval_infer": (c_int, c_void_p, c_void_p, c_void_p, c_size_t),
    "ns_runtime_train_step": (c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_float),
    "ns_objective_loss": (c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "ns_save_checkpoint": (c_int, c_void_p, c_char_p),
    "ns_load_checkpoint": (c_int, c_void_p, c_char_p),
    "ns_expert_count": (c_size_t, c_void_p),
    "ns_expert_birth": (c_size_t, c_void_p, c_int),
    "ns_expert_merge": (c_size_t, c_void_p, c_int, c_int),
    "ns_expert_kill": (c_size_t, c_void_p, c_int),
    "ns_last_error": (c_char_p,),
}


class Library:
    def __init__(self, source, folder, cpu=None, fp16=False):
        tool("cc")
        self.model, self.folder = ns.load(source, fp16=fp16), folder
        ns_runtime.write(Entries(self.model._definition, fp16), folder, cpu)

    def host(self, source, compiler="gcc", *options, linked=("-lmodel", "-Wl,-rpath,$ORIGIN")):
        path, folders = self.folder / source.stem, ["-I", self.folder, "-L", self.folder]
        subprocess.run([tool(compiler), *_WARNINGS, *options, source, *folders, *linked, "-o", path], check=True)
        return path


class Hosted:
    """A model in C. `hosted.eval_infer(...)` is `ns_eval_infer(model, ...)`, and takes arrays and paths."""

    def __init__(self, library):
        self._library, self._count = ctypes.CDLL(str(library.folder / "libmodel.so")), library.model.weight_count
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        weights = library.model.flat_weights()
        self._handle = self._library.ns_runtime_init(weights.ctypes.data, weights.size)
        assert self._handle, self.error

    def __getattr__(self, name):
        return lambda *arguments: getattr(self._library, f"ns_{name}")(self._handle, *map(_passed, arguments))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.free()

    @property
    def error(self):
        return self._library.ns_last_error().decode()

    @property
    def weights(self):
        weights = np.empty(self._count, np.float32)
        assert self.model_get_weights(weights, weights.size) == 0, self.error
        return weights

    def infer(self, x):
        y = np.empty(self.model_output_numel(x.size), np.float32)
        assert self.eval_infer(x, y, x.size) == 0, self.error
        return y

    def loss(self, x, labels):
        assert self.objective_loss(x, labels, x.size, loss := np.empty((), np.float32)) == 0, self.error
        return loss

    def step(self, x, labels, lr):
        assert self.runtime_train_step(x, labels, x.size, loss := np.empty((), np.float32), lr) == 0, self.error
        return loss


def run(*command, cwd=None, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ | {"FUSILE_THREADS": "2"})
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def _passed(argument):
    if isinstance(argument, np.ndarray):
        assert argument.dtype == np.float32 and argument.flags.c_contiguous
        return argument.ctypes.data
    return os.fsencode(argument) if isinstance(argument, os.PathLike) else argument
