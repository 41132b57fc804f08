"""The tools, for targets on a simulated GPU."""

import sys

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton import launcher
from fusile.tools import info
from fusile.tools.check import coarsest_tolerance
from tests.backends.triton.simulated import VENDORS, simulated

triton = pytest.importorskip("triton")


@pytest.fixture(params=VENDORS)
def gpu(request):
    with simulated(request.param, compiles=False) as gpu:
        yield gpu


class Model:
    def __init__(self, place):
        self.weights, self.total = place(np.arange(3.0)), place(np.zeros(3))

    def step(self, x):
        x *= self.weights
        self.total = self.total + x
        return x.sum()


@pytest.fixture
def briefly(monkeypatch):
    for name in ("_WARM_UP_SECONDS", "_SECONDS"):
        monkeypatch.setattr(sys.modules[fs.benchmark.__module__], name, 0)


@pytest.mark.parametrize("place", [np.array, fs.to_device])
def test_both_tools_leave_the_callers_data_as_it_was(gpu, place, briefly):
    model, x = Model(place), place(np.ones(3))
    before, jitted = dict(vars(model)), fs.jit(model.step, target=gpu.vendor)
    assert fs.check(jitted, x)
    result = fs.benchmark(jitted, x)
    assert [timed.seconds for timed in result.kernels] == pytest.approx([1e-3] * len(jitted.compile(x).kernels))
    assert result.gpu == "Simulated GPU 0" and "On Simulated GPU 0, with inputs and results in its memory" in str(
        result
    )
    assert all(getattr(model, name) is array for name, array in before.items())
    assert np.asarray(x).tolist() == [1, 1, 1] and not np.asarray(model.total).any()


def test_a_time_covers_the_kernels_and_no_copy(gpu, briefly, monkeypatch):
    """The clock is the device's, which moves only when something waits for a kernel. A copy costs a second."""
    module, weights = sys.modules[fs.benchmark.__module__], np.ones(3)
    clock = type("time", (), {"perf_counter": lambda: gpu.clock + sum("emcpy" in call for call in gpu.calls)})
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "_SAMPLE_SECONDS", 0)
    assert fs.benchmark(fs.jit(lambda x: x * weights, target=gpu.vendor), np.ones(3)).seconds == pytest.approx(1e-3)


def test_the_interpreter_is_checked_but_not_timed():
    jitted = fs.jit(np.exp, target="triton-interpreter")
    assert fs.check(jitted, np.ones(3))
    with pytest.raises(fs.Error, match="say nothing of a GPU's"):
        fs.benchmark(jitted, np.ones(3))


@pytest.mark.parametrize("tool", [fs.check, fs.benchmark])
@pytest.mark.parametrize("target", ["cuda", "cuda:sm_90"])
def test_what_the_machine_lacks_is_raised(tool, target, monkeypatch):
    with simulated(devices=0), pytest.raises(fs.Error, match="no .*(device|GPU)"):
        tool(fs.jit(np.exp, target=target), np.ones(3))
    monkeypatch.setitem(sys.modules, "triton", None)
    with simulated(), pytest.raises(fs.Error, match="need Triton"):
        tool(fs.jit(np.exp, target=target), np.ones(3))


def test_check_blames_wrong_code_on_a_device(gpu, monkeypatch):
    model, x = Model(fs.to_device), fs.to_device(np.ones(3))
    run = launcher.Launcher._run
    monkeypatch.setattr(launcher.Launcher, "_run", lambda *arguments: [run(*arguments) for _ in range(2)][1])
    comparison = fs.check(fs.jit(model.step, target=gpu.vendor), x)
    assert (comparison.where, comparison.expected, comparison.actual, comparison.stage) == ("result", 3, 5, "code")


def test_check_allows_for_tf32_only_where_it_was_asked_for():
    def tolerance(function, tf32):
        return coarsest_tolerance(fs.jit(function, tf32=tf32).compile(fs.Spec((32, 32), "f4"), target="cuda:sm_90"))

    assert tolerance(lambda x: x @ x, True) > tolerance(lambda x: x @ x, False) == tolerance(np.exp, True)


def test_info_lists_the_gpus_or_says_why_there_are_none(gpu, monkeypatch):
    def rows():
        return {line[:13].strip(): line[13:] for line in info.describe().splitlines()}

    assert rows()["Triton"] == triton.__version__
    assert rows()[gpu.vendor] == f"0: Simulated GPU 0 ({gpu.architecture}, 256.0 MiB)"
    monkeypatch.setitem(sys.modules, "triton", None)
    with simulated(f"{gpu.vendor}:{gpu.architecture}", devices=0):
        assert all(rows()[row].startswith("none: ") and "Fix: " in rows()[row] for row in ("Triton", gpu.vendor))
