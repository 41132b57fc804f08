"""Jitted functions in Dask's worker processes.

Run as a script, this file is a user's `__main__`, which no worker imports: as in a notebook, its code must travel.
"""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from dask.base import tokenize

import fusile as fs

X = np.linspace(-2, 2, 60, dtype=np.float32).reshape(20, 3)
CHUNKS = (7, 1, 0, 12), 3
SCALE = np.array([1, 2, 3], np.float32)
LIBRARY = """
import numpy as np, fusile as fs

@fs.jit
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)
"""


def helper(x):
    return np.tanh(x) * SCALE


@fs.jit
def decorated(x, offset=1.0):
    return helper(x) + offset


@fs.jit(static="depth")
def recursive(x, depth=2):
    return x if depth == 0 else np.sin(recursive(x, depth - 1))


@fs.grad
def slope(x):
    return np.sin(x).sum()


@fs.custom_jvp
def steep(x):
    return np.tanh(x)


@steep.defjvp
def steep_jvp(primals, tangents):
    return steep(*primals), 5 * tangents[0]


@fs.jit
def out_of_range(x):
    return x[np.argmax(x[:, :1], axis=1) + 100]


class Gate(fs.nn.Module):
    inner: fs.nn.Linear

    def __init__(self, key):
        self.inner = fs.nn.Linear(3, 3, key=key)

    def __call__(self, x):
        return x * np.tanh(self.inner(x))

    @fs.jit
    def doubled(self, x):
        return 2 * self(x)


def closure(factor):
    return fs.jit(lambda x: x * factor + SCALE)


def cases():
    """Each function, with what it must give and the options of `map_blocks`."""
    from library import softmax

    gate, model = Gate(fs.random.key(0)), fs.nn.Sequential(fs.nn.Linear(3, 2, key=fs.random.key(1)), np.tanh)
    typed = {"dtype": np.float32}  # Dask's made-up blocks have 0 or 1 columns, which NumPy would refuse too.
    return {
        "module": (softmax, np.exp(X) / np.exp(X).sum(axis=1, keepdims=True), {}),
        "main": (decorated, helper(X) + 3, {"offset": 3.0, **typed}),
        "recursive": (recursive, np.sin(np.sin(X)), {}),
        "lambda": (fs.jit(lambda x: x > 0), X > 0, {}),
        "closure": (closure(2.0), X * 2 + SCALE, typed),
        "model": (fs.jit(model), model(X), {"chunks": (CHUNKS[0], 2), **typed}),
        "own model": (fs.jit(gate), gate(X), typed),
        "method": (gate.doubled, 2 * gate(X), typed),
        "grad": (slope, np.cos(X), {}),
        "custom rule": (fs.grad(lambda x: steep(x).sum()), np.full_like(X, 5), {}),
    }


def outcomes(**scheduler):
    found, blocks = {}, da.from_array(X, chunks=CHUNKS)
    for name, (function, expected, options) in cases().items():
        try:
            lazy = blocks.map_blocks(function, **options)
            assert lazy.dtype == expected.dtype
            np.testing.assert_allclose(lazy.compute(**scheduler), expected, rtol=1e-5, atol=1e-6, strict=True)
            found[name] = "right"
        except Exception as error:
            found[name] = repr(error)
    with pytest.raises(IndexError, match="100") as raised:
        blocks.map_blocks(out_of_range, dtype=np.float32).compute(**scheduler)
    assert isinstance(raised.value, fs.Error)
    assert dask.delayed(os.getpid)().compute(**scheduler) != os.getpid()
    return found


def main(scheduler):
    # Spawned workers import a script, unless it has no file.
    del sys.modules["__main__"].__file__
    if scheduler == "processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            found = outcomes(scheduler="processes", pool=pool)
    else:
        from distributed import Client, LocalCluster

        # With no dashboard, the scheduler still serves HTTP, by default on a fixed port.
        http = {"dashboard_address": "127.0.0.1:0"}
        options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": http}
        with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster):
            found = outcomes()
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert cloudpickle.loads(cloudpickle.dumps(decorated)) is not decorated
    print(json.dumps(found))


@pytest.mark.parametrize("scheduler", ["processes", "distributed"])
def test_workers_run_jitted_functions(scheduler, tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), str(tmp_path)])}
    command = [sys.executable, __file__, scheduler]
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout)
    assert len(found) == 10
    assert found == dict.fromkeys(found, "right")


def test_a_token_follows_the_function_and_not_its_programs():
    def token(function):
        return tokenize(function, ensure_deterministic=True)

    function = closure(2.0)
    before = token(function)
    function(X)
    assert token(function) == before == token(closure(2.0)) != token(closure(3.0))
    first, second = (fs.jit(fs.nn.Linear(3, 2, key=fs.random.key(seed))) for seed in (0, 1))
    assert token(first) == token(first) != token(second)
    assert token(fs.grad(helper)) == token(fs.grad(helper)) != token(fs.jacrev(helper))


if __name__ == "__main__":
    main(sys.argv[1])
