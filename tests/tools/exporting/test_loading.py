"""Exports, called through `fs.load_export`, against the programs that they came from."""

import collections
import ctypes
import dataclasses
import json
import platform
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from mlir import ir

import fusile as fs
from fusile.backends.cpu import llvm
from tests.backends.cpu.standalone.hosting import tool

RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 6), np.float32)
TABLE = RNG.standard_normal((4, 3))
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    values: np.ndarray
    label: str = "box"
    eps: float = 0.5


@pytest.fixture(autouse=True)
def linker():
    tool("cc")


def round_trip(folder, function, *args, **options):
    program = fs.jit(function, **options).compile(*args)
    return program, fs.load_export(program.export(folder))


def assert_same(actual, expected):
    assert fs.tree.structure(actual) == fs.tree.structure(expected)
    for a, b in zip(fs.tree.leaves(actual), fs.tree.leaves(expected)):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


def every_result(x, box, k, scale):
    y = np.exp(x) * scale
    z = y + 1j * x
    views = y.T, y[::-1, 1::2], y.reshape(-1), y[k:], np.broadcast_to(y[:, :1], y.shape), y.view(np.uint8), z.imag
    own = x, x[:, 2], box, TABLE, TABLE[::-1].T, np.arange(3), np.asfortranarray(x * 2), z, x > 0
    numbers = len(x), scale * 2, k > 1, 7, 2j, np.float16(3), y.sum(), x.astype(ml_dtypes.bfloat16)
    return {"views": views, "own": list(own), 3: numbers, "twice": Pair(y, y), "made": Box(box.values + 1), "no": None}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    tool("cc")
    folder = tmp_path_factory.mktemp("varied")
    return folder, *round_trip(folder, every_result, fs.Spec(("B", 6), "float32"), Box(np.ones(3)), 1, 0.5)


@pytest.mark.parametrize(("rows", "k"), [(5, 1), (5, 9), (2, 0), (3000, 7)])
def test_every_kind_of_result(varied, rows, k):
    _, program, loaded = varied
    args = np.resize(X, (rows, 6)), Box(np.arange(3.0)), k, 0.25
    assert_same(loaded(*args), program(*args))


def test_a_size_that_comes_from_a_scalar_can_be_asked_for(varied):
    assert "comes from k." in (varied[0] / "every_result.h").read_text()
    count = ctypes.CDLL(varied[0] / "libevery_result.so").every_result_result_views_3_count
    count.restype, count.argtypes = ctypes.c_int64, [ctypes.c_int64, ctypes.c_double, ctypes.c_int64]
    assert [count(k, 0.5, 5) for k in (1, 9, -1)] == [24, 0, -1]


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 4, 16, 48])
def test_a_large_output_may_start_anywhere_in_a_line(tmp_path, offset):
    x = np.resize(X, (4096, 4096))
    fs.jit(lambda x: x * 2).compile(x).export(tmp_path, name="double_it")
    memory = np.zeros(x.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    result = memory[start : start + x.nbytes].view(np.float32)
    assert ctypes.CDLL(tmp_path / "libdouble_it.so").double_it(x.ctypes, result.ctypes) == 0
    assert np.array_equal(result, x.ravel() * 2) and not memory[:start].any() and not memory[start + x.nbytes :].any()


def test_arguments_may_have_any_layout_and_be_named(varied):
    _, program, loaded = varied
    box = Box(np.arange(3.0))
    for x in (np.asfortranarray(X), X.astype(">f4"), np.repeat(X, 2, 1)[:, ::2]):
        assert_same(loaded(x, box, scale=2.0, k=1), program(X, box, 1, 2.0))


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"x": X.astype(float)}, TypeError, r"`x` is a float64\[5,6\], not a float32\[B,6\]"),
        ({"x": X[:, :3]}, ValueError, r"float32\[5,3\]"),
        ({"x": X[0]}, ValueError, r"float32\[6\]"),
        ({"x": X.tolist()}, TypeError, "is a list"),
        ({"x": np.ma.array(X)}, TypeError, "MaskedArray"),
        ({"box": 3}, TypeError, "has no `.values`"),
        ({"box": Box(np.ones(3), eps=0.25)}, ValueError, "`box.eps` is 0.25, not 0.5"),
        ({"k": 1.0}, TypeError, "`k` is of type float"),
        ({"k": 2**70}, OverflowError, "64 bits"),
        ({"k": -1}, ValueError, "assumption .* keeps its sign at .*test_loading.py"),
        ({"other": 1}, TypeError, "takes x, box, k, scale, and nothing else"),
    ],
)
def test_wrong_arguments(varied, change, kind, words):
    with pytest.raises(kind, match=words) as raised:
        varied[2](**{"x": X, "box": Box(np.ones(3)), "k": 1, "scale": 0.5} | change)
    assert isinstance(raised.value, fs.Error)


def test_checks_raise_what_the_program_raises(tmp_path):
    def look_up(ids, n):
        fs.require(ids != 77, "100% of `n0` ids must differ from {}.\nFix: é", ids)
        return np.bincount(ids[:1], minlength=3), np.arange(n)[ids]

    program, loaded = round_trip(tmp_path, look_up, np.zeros(2, int), 5)
    for ids in ([0, 77], [-4, 0], [3, 0], [0, 9], [0, -9]):
        with pytest.raises(fs.Error) as expected:
            program(np.array(ids), 6)
        with pytest.raises(type(expected.value)) as raised:
            loaded(np.array(ids), 6)
        assert str(raised.value) == str(expected.value)


def test_writes_stores_and_donations(tmp_path):
    def update(x, turned, stored, state, other):
        x[1:] += 1
        turned *= 2
        stored["a"], stored["b"] = stored["b"], stored["a"] + x[0] * stored["rate"]
        # The JIT reuses each array for the other's result.
        return x, turned.T, {"u": state["v"] + 1, "v": state["u"] * 2, "kept": state["kept"]}, stored, (other + 1).T

    def arguments():
        stored, state = {"a": X[0].copy(), "b": X[1].copy(), "rate": 0.5}, {"u": X + 1, "v": X + 2, "kept": X + 3}
        return np.repeat(X, 2, 1)[:, ::2], np.asfortranarray(X), stored, state, X.copy()

    program, loaded = round_trip(tmp_path, update, *arguments(), donate=("state", "other"))
    ours, theirs = arguments(), arguments()
    result = loaded(*ours)
    assert_same(result, program(*theirs))
    assert_same(ours[:3], theirs[:3])
    assert result[0] is ours[0] and all(result[2][key] is ours[3][key] for key in ours[3])

    shared = X.copy()
    assert_same(
        loaded(*arguments()[:3], dict.fromkeys(ours[3], shared), shared)[2], {"u": X + 1, "v": X * 2, "kept": X}
    )
    with pytest.raises(ValueError, match="`x`, which is written, overlaps `stored_a`"):
        loaded(shared, ours[1], {"a": shared[0], "b": X[1].copy(), "rate": 0.5}, *ours[3:])
    with pytest.raises(ValueError, match="`x`, which the function writes, is read-only"):
        loaded(np.broadcast_to(X, X.shape), *ours[1:])
    with pytest.raises(ValueError, match="not a container of 3"):
        loaded(*ours[:2], {**ours[2], "c": X}, *ours[3:])


def test_a_new_export_to_a_folder_is_what_loads(tmp_path):
    class Scaler:
        @fs.jit(static="mode")
        def apply(self, x, mode):
            return x * self.factor

    scaler, loaded = Scaler(), []
    for factor in (2, 3):
        scaler.factor = np.full(6, factor, np.float32)
        loaded.append(fs.load_export(scaler.apply.compile(X, "fast").export(tmp_path)))
    assert_same([function(X, "fast") for function in loaded], [X * 2, X * 3])
    with pytest.raises(ValueError, match="`mode` is 'slow', not 'fast'"):
        loaded[0](X, "slow")


def test_with_no_linker_the_object_is_written_and_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(fs.Error, match=f"no linker was found(.|\n)*{tmp_path}/fs_exp.o"):
        fs.jit(np.exp).compile(X).export(tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"fs_exp.h", "fs_exp.o", "manifest.json"}
    assert_same(fs.load_export(tmp_path)(X), fs.jit(np.exp)(X))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the export is for x86-64")
def test_the_first_format_loads_with_no_compiler(monkeypatch):
    monkeypatch.setattr(ir, "Context", None)
    monkeypatch.setattr(llvm, "Job", None)
    pick = fs.load_export(Path(__file__).with_name("export_v1"))
    state, table = {"total": np.ones(2, np.float32)}, np.arange(6, dtype=np.float32).reshape(3, 2)
    assert_same(pick(state, table, np.array([2, 0]), 0.5), ({"total": np.float32([3, 4])}, 2))
    with pytest.raises(IndexError, match="example.py:2, in pick\nindex 3 is out of bounds for axis 0 with size 3"):
        pick(state, table, np.array([3]), 0.5)


def edited(change):
    def edit(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return edit


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (edited(lambda m: m["function"]["parameters"][0].update(shape=["B", 2])), "damaged"),
        (edited(lambda m: m["function"].update(name="../other")), "damaged"),
        (edited(lambda m: m.update(function=[])), "damaged"),
        (edited(lambda m: m.update(files=3)), "damaged"),
        (edited(lambda m: m.update(files={})), "has neither"),
        (edited(lambda m: m.update(format=2)), "upgrade fusile"),
        (edited(dict.clear), "damaged"),
        (lambda folder: (folder / "manifest.json").write_bytes(b"\xff[" * 9), "damaged"),
        (lambda folder: (folder / "manifest.json").write_text("[" * 100_000), "damaged"),
        (lambda folder: (folder / "libevery_result.so").write_bytes(b"\x7fELF"), "damaged"),
        (shutil.rmtree, "is not an export"),
    ],
)
def test_a_damaged_export_is_refused(varied, tmp_path, damage, words):
    damage(shutil.copytree(varied[0], tmp_path / "copy"))
    with pytest.raises(fs.Error, match=words):
        fs.load_export(tmp_path / "copy")
