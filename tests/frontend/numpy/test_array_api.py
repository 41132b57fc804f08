"""The Array API standard, and libraries that are written against it."""

import inspect
import os
import re
import subprocess
import sys

import array_api_compat
import array_api_extra
import array_api_strict
import einops
import numpy as np
import pytest
from scipy import integrate, linalg, stats

import fusile as fs
from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.dispatch import ATTRIBUTES, METHODS
from fusile.frontend.numpy import lookup
from tests import oracle
from tests.oracle import check, check_misuses, check_refusals, check_table, sample

ARGUMENTS = {"x": sample((4, 5)), "v": sample(5, seed=1), "i": np.array([1, 0, 3, 3, 2])}
TAKE_NO_ARRAY = {"isdtype", "__array_namespace_info__"}


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    modules = {"compat": array_api_compat, "extra": array_api_extra, "einops": einops}
    for name, module in (modules | {"stats": stats, "integrate": integrate, "linalg": linalg}).items():
        monkeypatch.setitem(oracle.NAMESPACE, name, module)


@pytest.mark.parametrize("extension", ["", "linalg", "fft"])
def test_every_function_of_the_standard_is_covered_or_refused(extension):
    standard, ours = (getattr(module, extension, module) for module in (array_api_strict, np))
    names = {name for name in standard.__all__ if inspect.isfunction(getattr(standard, name)) and "strict" not in name}
    missing = {name for name in names if not lookup(getattr(ours, name))} - TAKE_NO_ARRAY
    assert missing <= {"eigh"}
    check_refusals([f"np.linalg.{name}(x @ x.T) -> is not supported" for name in missing], **ARGUMENTS)


def test_an_array_has_every_member_of_the_standard():
    members = vars(type(array_api_strict.ones(1))).keys() & set(dir(np.ndarray))
    names = {name for name in members if not re.match("_[^_]|__buffer__", name)}
    assert names - {*dir(Tracer), *METHODS, *ATTRIBUTES} == set()


def test_the_namespace(target):
    table = """
        xp = x.__array_namespace__(); y = xp.zeros(x.shape, dtype=x.dtype, device=x.device); y[0, ...] = v; y
        xp = x.sum().__array_namespace__(api_version="2023.12"); xp.asarray(x, copy=True), xp.asarray(x, copy=False)
        x.to_device(x.device), x.sum().device, x.__dlpack_device__(), np.from_dlpack(x), np.from_dlpack(x, copy=True)
        np.finfo(x.dtype).eps, np.finfo(v[0]).bits, np.iinfo(i[0]).max, np.isdtype(x.dtype, "real floating")
        np.result_type(x, 1), np.can_cast(x, np.float32), np.__array_namespace_info__().default_dtypes()["integral"]
        np.astype(i, np.int8, device="cpu"), np.reshape(x, (-1,), copy=True), np.std(x, correction=1), np.clip(x, max=1)
        np.unique_values(i).sum(), np.unique_inverse(i).inverse_indices, np.unique_all(i).indices.sum()
    """
    check_table(table, scale=10, **ARGUMENTS)


def test_errors():
    table = """
        x.to_device("gpu")
        x.__array_namespace__(api_version="1999.12")
        np.asarray_chkfinite(x / 0)
        integrate.simpson(x, x=v[:2])
    """
    check_misuses(table, **ARGUMENTS)
    table = """
        x.__dlpack__() -> another library
        stats.skew(x, nan_policy="omit") -> scipy.stats.skew
        stats.norm.pdf(v) -> Inside it: This condition
        stats.trim_mean(np.where(i == 0, nan, v), 0.2) -> was given a NaN
    """
    check_refusals(table, **ARGUMENTS)


def test_portable_libraries():
    table = """
        xp = compat.array_namespace(x, 1.0); xp.clip(x, 0, 1), xp.argsort(v, descending=True), xp.finfo(x).eps
        xp = compat.array_namespace(x); xp.asarray(v, copy=None) + xp.ones(5), xp.linalg.vector_norm(x, axis=0)
        extra.at(x, 0).add(1, copy=True), extra.create_diagonal(v), extra.pad(x, 1), extra.cov(x), extra.one_hot(i, 5)
        extra.apply_where(x > 0, (x,), np.log, fill_value=0.0), extra.at(x)[x > 0].set(2, copy=True)
        einops.rearrange(x, "(a b) c -> b c a", a=2), einops.reduce(x, "a b -> b", "mean"), einops.pack([x, v], "* b")
    """
    check_table(table, scale=10, layout=False, **ARGUMENTS)


def test_scipy_is_traced_through():
    table = """
        stats.zscore(x), stats.skew(x, axis=1), stats.sem(np.where(x > 2, nan, x)), stats.gmean(abs(v) + 1)
        integrate.trapezoid(x, v), integrate.cumulative_trapezoid(x, v, initial=0), integrate.simpson(x, dx=0.1)
        linalg.toeplitz(v), stats.zscore(np.arange(3.0))
    """
    check_table(table, scale=10, layout=False, **ARGUMENTS)


def test_a_library_may_match_a_pattern_of_its_own():
    class Version:
        pattern = re.compile(r"\d+")

    check(lambda x: x * int(Version.pattern.search("v12")[0]), ARGUMENTS["v"])


@pytest.mark.slow
def test_scipy_with_its_own_dispatch():
    script = """if True:
        import numpy as np, fusile as fs
        from scipy import special, stats
        def f(x): return special.expit(x) + special.logsumexp(x) + stats.zscore(x)
        x = np.linspace(-1, 2, 5)
        np.testing.assert_allclose(fs.jit(f)(x), f(x), 1e-13)
    """
    environment = {**os.environ, "SCIPY_ARRAY_API": "1", "PYTHONPATH": os.path.dirname(fs.__path__[0])}
    outcome = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
