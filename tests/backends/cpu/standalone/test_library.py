"""One library, in a C host that does to it what real ones do."""

import os
import platform
import re
import subprocess

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import host as machine
from fusile.backends.cpu import standalone
from tests.backends.cpu.standalone.hosting import Library, assert_close, build_host, tool, valgrind

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((301, 130), np.float32), RNG.standard_normal((130, 45), np.float32)


def layer(x, w):
    y = x @ w
    e = np.exp(y - y.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


CASES = {
    "layer": (layer, X, W),
    "order": (lambda x: np.argsort(x, kind="stable"), X[:3].copy()),
    "pick": (lambda x, i: 1 / x[i], np.arange(5, dtype=np.float32), np.array([4, 0, 2])),
    "pairs": (lambda x: (x[:, None] < x).sum(), np.arange(9)),
}
SPECS = {"layer": (fs.Spec(("B", 130), "float32"), W), "pairs": (fs.Spec(("N",), "int64"),)}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86-64's instruction sets")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("library"), None, CASES, SPECS)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return build_host(tmp_path_factory.mktemp("host"))


def assert_as_jit(library, rounds, count):
    assert len(rounds) == count
    for answers in rounds:
        for name, result in library.results(answers).items():
            np.testing.assert_array_equal(result, library.programs[name](*CASES[name][1:]), strict=True)


def output(*command):
    return subprocess.run([tool(command[0]), *command[1:]], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "scenario, count", [("once", 1), ("threads", 4), ("fork", 3), ("busy", 11), ("reload", 2), ("traps", 1)]
)
def test_gives_the_jits_bits(library, host, scenario, count):
    assert_as_jit(library, library.run(host, scenario)[0], count)


@pytest.mark.parametrize("scenario, count", [("fork", 3), pytest.param("reload", 2, marks=pytest.mark.slow)])
def test_valgrind_finds_no_error_and_no_leak(library, host, scenario, count):
    if standalone.instruction_set(library.target) == "avx512":
        library = Library(library.path.parent, "avx2", CASES, SPECS)  # valgrind's CPU ends there.
    rounds, complaints = library.run([*valgrind(), *host], scenario)
    assert (len(rounds), complaints) == (count, "")
    assert_close(library.results(rounds[-1])["layer"], layer(X, W))


@pytest.mark.parametrize("setting", ["1", " 3 ", "", "0", "2 threads", "1025"])
def test_workers_are_as_many_as_asked_for_and_take_no_signal(library, host, setting):
    calls = [("layer", (np.ones((4096, 130), np.float32), W, 4096))]
    expected = {"1": 1, " 3 ": 3}.get(setting, machine.usable_cpus())
    started = int(library.run(host, "signals", calls, FUSILE_THREADS=setting)[1].split()[0])
    assert min(expected, 4) <= started <= expected


def test_a_failed_check_gives_its_number_and_detail(library, host):
    (answers,), _ = library.run(host, calls=[("pick", (np.zeros(5), np.array([1, 77, 2])))])
    assert answers == [{"status": 1, "detail": 77}]


def test_sizes_that_overflow_are_refused(library, host):
    calls = [("pairs", (np.arange(9), size)) for size in (2**29, 2**32, 2**61, 2**63 - 1, -1)]
    calls += [("layer", (X, W, rows)) for rows in (2**55, 2**62)]
    (answers,), _ = library.run(host, calls=calls)
    assert [answer["status"] for answer in answers] == [standalone.NO_MEMORY] * len(calls)


def test_needs_only_the_c_library_and_shows_only_its_exports(library):
    assert output("nm", "-g", "--defined-only", library.object).split()[2::3] == ["programs"]
    dynamic = output("readelf", "-dlW", library.path)
    assert set(re.findall(r"NEEDED.*\[(\w+)", dynamic)) <= {"libc", "libm", "libpthread"}
    assert "TEXTREL" not in dynamic and re.search(r"GNU_STACK.* RW ", dynamic)


@on_x86
@pytest.mark.parametrize(
    "cpu, refusing, running",
    [("sse4", "core2duo", "Nehalem"), ("avx2", "SandyBridge", "Haswell"), ("avx512", "Haswell", None)],
)
def test_a_cpu_that_lacks_the_instructions_gets_a_status(tmp_path, host, cpu, refusing, running):
    library = Library(tmp_path, cpu, {"double": (lambda x: x * 2, X)})
    hosts = {(tool("qemu-x86_64"), "-cpu", refusing): False, (): machine.can_run(library.target)}
    if running:
        hosts[tool("qemu-x86_64"), "-cpu", running] = True
    if cpu == "avx2":  # The instructions are there, but the system does not save their registers.
        hosts[tool("qemu-x86_64"), "-cpu", "Haswell,-xsave"] = False
    for emulator, runs in hosts.items():
        ((answer,),), _ = library.run([*emulator, *host])
        if runs:
            np.testing.assert_array_equal(answer[0], X * 2)
        else:
            assert answer["status"] == standalone.UNSUPPORTED_CPU


def test_runs_on_arm(tmp_path):
    host = build_host(tmp_path, "aarch64")
    library = Library(tmp_path, "neon", CASES, SPECS)
    rounds, _ = library.run(host, "threads")
    assert len(rounds) == 4
    with np.errstate(divide="ignore"):
        expected = {name: function(*arguments) for name, (function, *arguments) in CASES.items()}
    for answers in rounds:
        assert_close(library.results(answers), expected)


@pytest.mark.parametrize("linker", ["cc", "ld", "ld.gold"])
def test_any_one_linker_is_enough(library, host, tmp_path, monkeypatch, linker):
    for name in {linker, "ld"} if linker == "cc" else {linker}:
        (tmp_path / name).symlink_to(tool(name))
    folder = tmp_path / "-a b,c"
    folder.mkdir()
    monkeypatch.setattr(library, "path", folder / "lib a,b.so")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.delenv("CC", raising=False)
        standalone.link(library.object, library.path, library.target)
    assert os.listdir(folder) == [library.path.name]
    assert_as_jit(library, library.run(host, "reload")[0], 2)


@pytest.mark.parametrize(
    "script, message", [(None, "no linker was found on the PATH"), ("echo full >&2; exit 3", "status 3:\n    full")]
)
def test_a_missing_or_failing_linker_is_explained(library, tmp_path, monkeypatch, script, message):
    if script:
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "cc").chmod(0o755)
    (tmp_path / "libold.so").write_text("of another object")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(fs.Error, match=f"(?s){message}.*Fix: install a linker.*cc -shared"):
        standalone.link(library.object, tmp_path / "libold.so", library.target)
    assert library.object.exists() and os.listdir(tmp_path) == ["cc"] * bool(script)
