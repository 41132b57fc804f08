import pytest

import fusile as fs
from benchmarks import with_numpy
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=list(WORKLOADS))
def test_a_small_copy_of_each_benchmark_agrees_with_numpy(workload):
    comparison = fs.check(getattr(with_numpy, workload.function), *workload.arguments(scale=0.003))
    assert comparison and "raise" not in str(comparison), comparison
