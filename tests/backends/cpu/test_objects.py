"""What is compiled only once, and what is compiled beside other work."""

import os
import threading

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import llvm, objects
from fusile.frontend import rewriting
from fusile.passes import pipeline, tiling

X = np.linspace(-1, 1, 24 * 40, dtype="f4").reshape(24, 40)


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(objects, "_kept", type(objects._kept)())


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(None) or function(*arguments))
    return calls


def agrees(function, *arguments):
    for ours, theirs in zip(fs.jit(function)(*arguments), function(*arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def apart(x, y):
    return np.cumsum(x, axis=1), y * 3


def layers(x, weights):
    for w in weights:
        x = np.tanh(x @ w)
    return [x]


def test_another_program_compiles_only_the_kernels_that_differ(monkeypatch):
    lowered = counted(monkeypatch, objects, "lower_kernel")
    agrees(apart, X, X[0])
    assert len(lowered) == 2
    agrees(apart, X[:7], X[0])
    assert len(lowered) == 3
    agrees(lambda y, x: apart(x, y)[::-1], X[0], X)
    assert len(lowered) == 3


def test_kernels_that_differ_in_a_constant_or_a_stride_are_told_apart():
    for zero in (0.0, -0.0):
        assert np.signbit(fs.jit(lambda x, zero: x * zero, static="zero")(np.ones(3), zero)[0]) == np.signbit(zero)
    agrees(lambda x, y: [np.cumsum(x), np.cumsum(y)], X[0, :20], X[0, ::2])


def test_only_the_last_kernels_are_kept(monkeypatch):
    monkeypatch.setattr(objects, "_MOST_KEPT", 1)
    agrees(apart, X, X[0])
    assert len(objects._kept) == 1


def test_a_layer_that_repeats_is_tiled_and_lowered_once(monkeypatch):
    nests, lowered = counted(monkeypatch, tiling, "build_nest"), counted(monkeypatch, objects, "lower_kernel")
    agrees(layers, X, [np.eye(40, k=n % 2, dtype="f4") for n in range(12)])
    assert len(nests) <= 2 and len(lowered) == 1


def test_a_warm_disk_cache_runs_no_pass_and_no_llvm(monkeypatch):
    expected = fs.jit(fs.grad(lambda x: np.tanh(x @ x.T).sum()))(X)
    objects._kept.clear()
    for stage in pipeline.STAGES:
        monkeypatch.setitem(pipeline.STAGES, stage, None)
    monkeypatch.setattr(objects, "generate", None)
    monkeypatch.setattr(llvm, "Job", None)
    assert np.array_equal(fs.jit(fs.grad(lambda x: np.tanh(x @ x.T).sum()))(X), expected)


def test_it_compiles_where_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    agrees(apart, X, X[0])


def test_a_failure_on_another_thread_is_raised_by_the_call(monkeypatch):
    run = llvm.Job.run
    monkeypatch.setattr(llvm.Job, "run", lambda job: run(job) if job._kind[-1] == 0 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fs.jit(apart)(X, X[0])
    assert not objects._kept


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_code_generation_compiles(monkeypatch):
    emit, inside, forking = llvm._emit, threading.Event(), threading.Event()

    def held(*arguments):
        inside.set()
        forking.wait()
        return emit(*arguments)

    fs.jit(np.negative)(X)
    monkeypatch.setattr(llvm, "_emit", held)
    thread = threading.Thread(target=agrees, args=(apart, X, X[0]))
    thread.start()
    inside.wait()
    forking.set()
    if (child := os.fork()) == 0:
        try:
            os._exit(int(bool(llvm._generating) or agrees(apart, X[:5], X[1, :9]) or 0))
        finally:
            os._exit(2)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_our_own_functions_are_rewritten_once_for_all_processes(monkeypatch):
    model = fs.nn.MLP([40, 3], key=fs.random.key(0))
    rewriting._rewrite.cache_clear()
    expected = fs.jit(model)(X)
    rewriting._rewrite.cache_clear()
    monkeypatch.setattr(rewriting, "_template", None)
    assert np.array_equal(fs.jit(model)(X), expected)
