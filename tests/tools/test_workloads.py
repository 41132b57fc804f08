import pytest

import fusile as fs
from benchmarks import with_numpy
from benchmarks.workloads import WORKLOADS


def case(workload):
    """A transform keeps its length at any scale, and so its compile time."""
    return pytest.param(workload, id=workload.name, marks=[pytest.mark.slow] * (workload.group == "fft"))


@pytest.mark.parametrize("workload", list(map(case, WORKLOADS.values())))
def test_a_small_copy_of_each_benchmark_agrees_with_numpy(workload):
    comparison = fs.check(getattr(with_numpy, workload.function), *workload.arguments(scale=0.003))
    assert comparison and "raise" not in str(comparison), comparison
