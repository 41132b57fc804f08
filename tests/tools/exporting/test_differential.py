"""An export must give what its program gives, or what NumPy does, on programs that were not written with it in mind."""

import numpy as np
import pytest

import fusile as fs
from benchmarks.scientific.cases import CASES
from tests.fuzz.arguments import build
from tests.fuzz.case import _Calls
from tests.fuzz.reference import quietly
from tests.fuzz.rules import Unfit
from tests.fuzz.writer import random_case

pytestmark = pytest.mark.slow


def exported(program, folder):
    program.export(folder)
    return fs.load_export(folder)


def outcome(function, call):
    """The results and what is left in the arguments, or the class of the error."""
    arguments = [dense(x) if isinstance(x, np.ndarray) else x for x in build(call).values()]
    try:
        return function(*arguments), arguments
    except fs.Error as error:
        return error.kind


def dense(array):
    return np.array(array, array.dtype.newbyteorder("="), order="C")


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_each_scientific_program_exports(case, tmp_path):
    case.verify(exported(fs.jit(case.function).compile(*case.arguments(case.small)), tmp_path), case.small)


def test_random_programs_give_what_they_give_under_the_jit(tmp_path):
    compared = 0
    for seed in range(60):
        with quietly():
            try:
                if (case := random_case(seed)).transform not in ("", "dynamic"):
                    continue
                calls = _Calls(case)
            except Unfit:
                continue
            if calls.unwitnessed[0].error:
                continue
            compiled = outcome(fs.jit(calls.function, dynamic=calls._symbols()).compile, case.calls[0])
            if type(compiled) is tuple:
                function = exported(compiled[0], tmp_path / str(seed))
                for call in case.calls:
                    np.testing.assert_equal(outcome(function, call), outcome(compiled[0], call), err_msg=f"seed {seed}")
                compared += 1
    assert compared > 25
