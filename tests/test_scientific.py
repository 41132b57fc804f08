import pytest

import fusile as fs
from benchmarks.scientific.cases import CASES

pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def test_each_scientific_program_compiles_as_it_is(case):
    case.verify(fs.jit(case.function), case.small)


@pytest.mark.slow
def test_each_scientific_program_runs_on_the_triton_interpreter(case, compiled_too):
    case.verify(fs.jit(case.function, target="triton-interpreter"), case.small)
