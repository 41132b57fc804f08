import functools
import zlib

import pytest

import fusile as fs
from fusile.backends import cache
from fusile.backends.triton import launcher
from fusile.backends.triton.runtime import toolchain
from fusile.backends.triton.runtime.architectures import architecture_named

COMPILED_FOR = [architecture_named(name) for name in ("cuda:sm_90", "rocm:gfx942")]


def pytest_addoption(parser):
    parser.addoption(
        "--compile-every",
        type=int,
        default=60,
        metavar="N",
        help="compile one in N of the kernels that the interpreter runs for an NVIDIA and an AMD GPU",
    )


def pytest_collection_modifyitems(items):
    """Tests that start JAX's threads come last, since a fork after them may hang."""
    items.sort(key=lambda item: "jax" in item.nodeid)


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["cpu", "triton-interpreter"])
def target(request, monkeypatch):
    """Runs a test on each back end, by making that the default of `fs.jit`."""
    if request.param != "cpu":
        request.getfixturevalue("compiled_too")
    monkeypatch.setattr(fs, "jit", functools.partial(fs.jit, target=request.param))
    return request.param


@pytest.fixture
def compiled_too(request, monkeypatch):
    """The interpreter accepts code that the compiler refuses, so the kernels that it runs are compiled as well."""
    pytest.importorskip("triton")
    run_plan, every, seen = launcher.run_plan, request.config.getoption("compile_every"), set()

    def run_and_compile(plan, arguments, symbols, *rest):
        for name, addresses in set(toolchain.launches(plan, symbols)):
            text = toolchain.excerpt(plan.source, name)
            if zlib.crc32(text.encode()) % every == 0 and text not in seen:
                seen.add(text)
                for architecture in COMPILED_FOR:
                    found = toolchain.candidates(
                        plan.source, plan.kernels[name], addresses, symbols, architecture, cache.store
                    )
                    assert next(iter(found))[1].image
        return run_plan(plan, arguments, symbols, *rest)

    monkeypatch.setattr(launcher, "run_plan", run_and_compile)
