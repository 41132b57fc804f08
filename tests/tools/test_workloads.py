import numpy as np
import pytest

import fusile as fs
from benchmarks import with_fusile, with_numpy
from benchmarks.workloads import WORKLOADS


def case(workload):
    """A transform keeps its length at any scale, and so its compile time."""
    return pytest.param(workload, id=workload.name, marks=[pytest.mark.slow] * (workload.group == "fft"))


@pytest.mark.parametrize("workload", [case(each) for each in WORKLOADS.values() if each.group != "experts"])
def test_a_small_copy_of_each_benchmark_agrees_with_numpy(workload):
    comparison = fs.check(getattr(with_numpy, workload.function), *workload.arguments(scale=0.003))
    assert comparison and "raise" not in str(comparison), comparison


def test_the_layer_of_experts_agrees_with_a_loop_over_them():
    arguments = WORKLOADS["experts/4_of_64"].arguments(scale=0.1)
    np.testing.assert_allclose(fs.jit(with_fusile.experts)(*arguments), with_numpy.experts(*arguments), atol=1e-5)
