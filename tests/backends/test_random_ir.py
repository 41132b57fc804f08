import pytest

from fusile.backends.compile import resolve_target
from fusile.backends.cpu.host import can_run
from tests.backends import random_flow
from tests.backends.random_ir import check_seed

pytestmark = pytest.mark.kernels

TARGETS = [name for name in ("cpu", "cpu:avx2", "cpu:sse4") if can_run(resolve_target(name))]


@pytest.mark.parametrize("seed", range(360))
def test_compiled_code_agrees_with_the_interpreter(seed):
    check_seed(seed, TARGETS[seed % len(TARGETS)], reparse=seed % 10 == 0)


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_triton_kernels_agree_with_the_interpreter(seed, compiled_too):
    check_seed(seed, "triton-interpreter", reparse=seed % 5 == 0)


@pytest.mark.parametrize("seed", range(100))
def test_loops_and_branches_agree_with_the_interpreter(seed):
    random_flow.check_seed(seed, reparse=seed % 5 == 0)


@pytest.mark.parametrize("seed", range(100, 112))
def test_loops_and_branches_of_triton_kernels_agree_with_the_interpreter(seed, compiled_too):
    random_flow.check_seed(seed, "triton-interpreter")
