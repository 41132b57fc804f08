"""The tools, on functions with loops, branches and derivatives."""

import math

import numpy as np
import pytest

import fusile as fs
from fusile.backends.compile import resolve_target
from fusile.backends.triton.runtime import example, peers, runner, toolchain
from fusile.tools import opt
from fusile.tools.bundle import write_bundle
from fusile.tools.call import Call
from fusile.tools.check import coarsest_tolerance
from tests.backends.triton.simulated import simulated
from tests.backends.triton.simulated_images import stand_in

XS = np.linspace(1, 3, 12, dtype=np.float32).reshape(3, 4)


def flow(xs):
    total, sums = fs.scan(lambda total, x: (total * 0.5 + x, total.sum()), xs[0], xs, reverse=True)
    root = fs.while_loop(lambda y: np.abs(y * y - total).max() > 1e-3, lambda y: (y + total / y) / 2, total)
    return fs.cond(root.sum() > 0, lambda: root * 2, lambda: np.sort(root)), sums


def loss(xs):
    return fs.scan(lambda h, x: (np.tanh(h * x), None), xs[0], xs)[0].sum()


@pytest.mark.parametrize("function", [flow, fs.grad(loss), fs.vmap(lambda x: x @ x)])
def test_check_agrees(function):
    assert str(fs.check(function, XS)) == "It agrees with NumPy."


def test_the_tolerance_counts_what_a_loop_computes_in():
    def narrow(x):
        return fs.fori_loop(0, 2, lambda _, y: np.exp(-y.astype(np.float32)).astype(np.float64), x)

    assert coarsest_tolerance(fs.jit(narrow).compile(np.ones(3))) == 1e-4


def test_a_benchmark_has_every_launch_and_rates_only_where_turns_are_known():
    result = fs.benchmark(flow, XS)
    assert [timed.kernel for timed in result.kernels] == list(fs.jit(flow).compile(XS).kernels)
    for timed in result.kernels:
        assert math.isnan(timed.gb_per_second) == (timed.kernel._within in ("a while loop", "a branch"))
    assert [timed.seconds for timed in result.kernels if timed.kernel.kind == "sort"] == [0]
    assert "nan" not in str(result) and "eager transforms" in str(result)


def test_a_python_loop_that_is_rolled_is_timed_as_numpy_runs_it():
    def relax(x):
        for _ in range(200):
            x = 0.5 * (x + np.roll(x, 1))
        return x

    result = fs.benchmark(relax, XS)
    assert "eager transforms" not in str(result)
    assert "because its loop or branch passes it on" in fs.jit(relax).compile(XS).explain()


def test_a_transform_is_timed_where_it_would_run():
    pytest.importorskip("triton")
    with simulated(compiles=False):
        assert Call(fs.grad(fs.jit(loss, target="cuda")), (XS,), {}).device() is not None
        assert fs.check(fs.grad(loss), fs.to_device(XS))
        assert fs.benchmark(fs.grad(np.sum), fs.to_device(XS)).gpu


@pytest.mark.parametrize("function", [flow, fs.grad(loss)])
def test_a_bundle_and_its_pytorch_peer_agree_with_numpy(function, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(toolchain, "build", stand_in)
    bundle = write_bundle(Call(fs.jit(function, target="cuda:sm_90"), (XS,), {}), tmp_path)
    assert runner.main(tmp_path, ["--interpret"]) == 0
    torch, stored = pytest.importorskip("torch"), example.Example(tmp_path, bundle.plan.arguments, bundle.answers, {})
    assert peers.check(torch, *peers.load(tmp_path, "cpu"), bundle, stored, "cpu")[0] == []


@pytest.mark.parametrize(
    ("stage", "old", "new", "words"),
    [
        ("traced", '"fusile.count"() {value = 1', '"fusile.count"() {value = 2', ""),
        ("traced", "scf.condition", "scf.yield", ""),
        ("traced", "fusile.with_row", "fusile.row", ""),
        ("tiled", '"tile.scalar"() {value = 1', '"tile.scalar"() {value = 2', "counts from 0 by 1"),
    ],
)
def test_opt_lowers_control_flow_and_refuses_it_damaged(stage, old, new, words):
    target, text = resolve_target("cuda:sm_90"), fs.jit(flow, target="cuda:sm_90").compile(XS).stages[stage]
    passes = ["simplify", "decompose", "fuse", "plan-memory", "tile"] * (stage == "traced") + ["lower"]
    assert "@triton.jit" in opt.optimize(text.encode(), "f.mlir", passes, target)
    with pytest.raises(fs.Error, match=rf"^f.mlir:\d+: (?!.*cannot work|MLIR gave up).*{words}"):
        opt.optimize(text.replace(old, new, 1).encode(), "f.mlir", passes, target)
