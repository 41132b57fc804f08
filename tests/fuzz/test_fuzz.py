"""A slice of the fuzzer's seeds, and that the fuzzer covers what it should and finds what is there."""

import importlib
import itertools
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fusile.frontend.numpy import formulas
from scripts.list_functions import MODULES, entry_point, supported
from tests.fuzz.arguments import Array, build
from tests.fuzz.case import Case
from tests.fuzz.reference import Mismatch, Reference, quietly
from tests.fuzz.refusals import REFUSALS
from tests.fuzz.shrink import shrink
from tests.fuzz.vocabulary import FORMS
from tests.fuzz.workers import judge
from tests.fuzz.writer import Writer, random_calls, random_case

ROOT = Path(__file__).parents[2]

NEVER_DRAWN = {
    "special.sinc": "SciPy calls np.sinc",
    "np.from_dlpack": "NumPy exports only some layouts and dtypes, and the result is the array itself",
}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)


@pytest.mark.kernels
def test_a_slice_of_the_seeds_agrees():
    pytest.importorskip("triton")
    done = python("-m", "tests.fuzz", "--jobs", "1", "0:80")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.findall(r"(\d+) agreed", done.stdout)[-1]) >= 75


def test_a_seed_gives_the_same_program_in_any_process():
    done = python("-c", "from tests.fuzz.writer import *\nfor seed in range(40): print(random_case(seed).script())")
    assert done.stdout == "".join(random_case(seed).script() + "\n" for seed in range(40))


def written(form):
    for seed in range(300):
        rng = random.Random(seed)
        writer = Writer(rng, [build(call) for call in random_calls(rng, "", allows_large=False)])
        if writer.write(form):
            return "\n".join(writer.lines)
    pytest.fail(f"{form.template} fits no arguments")


def test_every_supported_function_is_drawn():
    with quietly():
        text = "\n".join(map(written, dict.fromkeys(FORMS)))
    modules = {module.replace("numpy", "np").replace("scipy.special", "special"): module for module in MODULES}
    drawn = []
    for name in {*re.findall(r"(?<![\w.])(?:np|special|scipy)(?:\.\w+)+", text), *NEVER_DRAWN}:
        prefix, _, member = name.rpartition(".")
        drawn += [entry_point(getattr(importlib.import_module(modules[prefix]), member))] if prefix in modules else []
    missing = [f"{module}.{name}" for module in MODULES for name, x in supported(module).items() if x not in drawn]
    assert not missing, f"add these to vocabulary.txt: {missing}"


@pytest.mark.parametrize(("page", "words"), [refusal[1:] for refusal in REFUSALS])
def test_a_refusal_that_counts_as_agreement_is_documented(page, words):
    assert words in " ".join((ROOT / "docs" / page).read_text().split())


def test_a_planted_fault_is_found_and_shrunk_to_a_test(monkeypatch):
    """The fault shows only for a zero."""
    monkeypatch.setitem(formulas.FORMULAS, "logical_not", lambda x: x < 0)
    cases = (case for case in map(random_case, itertools.count()) if "logical_not" in case.source)
    case = next(case for case in cases if judge(case.check, "cpu").kind == "value")
    small = shrink(case, lambda case: judge(case.check, "cpu").kind == "value")
    assert len(small.source.splitlines()) <= 3 and len(small.script("cpu")) < 600
    exec(small.script("cpu"), script := {})
    with pytest.raises(Mismatch):
        script["test_case"]()
    monkeypatch.undo()
    script["test_case"]()


@pytest.mark.parametrize(
    ("statement", "right", "wrong"),
    [
        ("np.exp(a0)  # ulps", 2, 40),
        ("a0.sum()  # sums", 2, 40),
        ("a0.prod()  # products", 2, 60),
        ("a0.var()  # stable", 4, 400),
    ],
)
def test_a_bound_admits_rounding_and_no_more(statement, right, wrong):
    variables = {"a0": np.linspace(0.1, 2, 7, dtype=np.float32)}
    exact = Reference().run(f"v0 = {statement}", variables)["v0"]
    Reference({"v0": exact + right * np.spacing(exact)}).run(f"v0 = {statement}", variables)
    with pytest.raises(Mismatch):
        Reference({"v0": exact + wrong * np.spacing(exact)}).run(f"v0 = {statement}", variables)


@pytest.mark.parametrize("transform", ["jvp", "vjp"])
def test_a_derivative_that_is_slightly_wrong_is_found(transform):
    source = """
        f0 = fs.custom_jvp(lambda x: x * x)
        f0.defjvp(lambda x, dx: (x[0] * x[0], SLOPE * x[0] * dx[0]))
        v1 = f0(a0)
    """
    calls = [{"a0": Array(np.linspace(-2, 2, 30))}]
    Case(source.replace("SLOPE", "2"), ["v1"], calls, transform).check("cpu")
    with pytest.raises(Mismatch):
        Case(source.replace("SLOPE", "2.001"), ["v1"], calls, transform).check("cpu")


def test_a_stray_access_and_a_hang_are_reported():
    script = """
        import time

        import numpy as np

        from tests.backends.cpu.programs import COPY, program, tensor
        from tests.fuzz.fences import fence_the_pool, fenced
        from tests.fuzz.workers import Worker

        def copy(count, given, made):
            launcher = program(COPY.replace("LAST", "2"), [tensor("i8"), tensor("u1", given)], [tensor("u1", made)])
            launcher.launch(count, fenced(given, np.dtype("u1"), True))

        fence_the_pool()
        worker = Worker(seconds=60)
        for sizes in [(10, 10, 10), (11, 10, 11), (11, 11, 10), (4097, 4097, 4096), (4096, 4096, 4096)]:
            worker.send(copy, *sizes)
            print(worker.receive().kind or "fine")
        worker = Worker(seconds=1)
        worker.send(time.sleep, 100)
        print(worker.receive().kind)
    """
    done = python("-c", textwrap.dedent(script))
    assert done.stdout.split() == ["fine", "crash", "crash", "crash", "fine", "hang"], done.stderr
