"""What an export is named, and what cannot be one."""

import json

import numpy as np
import pytest

import fusile as fs
from fusile.dialects.types import FLOAT32, TensorType
from fusile.tools.cli import main
from fusile.tools.exporting.interface import Parameter, Role
from fusile.tools.exporting.names import function_name, parameter_names
from tests.backends.cpu.standalone.hosting import tool

X = np.ones((2, 4), np.float32)
SETTINGS = {"last": X}


@pytest.mark.parametrize(
    ("python", "c"),
    {"step": "step", "<lambda>": "lambda", "_größe": "gro_u00df_e", "main": "fs_main", "select": "fs_select"}.items(),
)
def test_function_names(python, c):
    assert function_name(None, python) == function_name(c, "other") == c


def test_parameter_names():
    names = {
        "a.b": "a_b_2",
        "a_b": "a_b",
        "int": "int_",
        "λ": "lambda",
        "p['é'][0]": "p_e_0",
        "_1": "value_1",
        "I": "I_",
    }
    assert parameter_names([Parameter(path, Role.INPUT, TensorType((), FLOAT32)) for path in names]) == [
        *names.values()
    ]


def remember(x):
    SETTINGS["last"] = x + 1


def count(state):
    state["steps"] += 1


def reshape(state):
    state["w"] = state["w"][0]


@pytest.mark.parametrize(
    ("function", "argument", "options", "words"),
    [
        (np.negative, X, {"name": "free"}, "already uses the name 'free'(.|\n)*'fs_free'"),
        (np.negative, X, {"name": "../a b"}, "cannot name a function(.|\n)*'a_b'"),
        (np.negative, X, {"name": 3}, "not a string"),
        (np.negative, X, {"cpu": "z80"}, "no instruction set 'z80'"),
        (np.negative, X[:, ::-1], {}, "reversed or broadcast"),
        (remember, X, {}, r"changes `SETTINGS\['last'\]`"),
        (count, {"steps": 1}, {}, r"changes `state\['steps'\]`"),
        (lambda items: items.append(X), [X], {}, "changes `items`"),
        (reshape, {"w": X}, {}, r"changes `state\['w'\]`"),
        (lambda x: (x, SETTINGS), X, {}, r"`result\[1\]` is `SETTINGS`"),
        (lambda x: {"tags": {1, 2}}, X, {}, r"`result\['tags'\]` is a set"),
        (lambda x: 2**70, X, {}, "`result` is 1180591620717411303424"),
    ],
)
def test_refusals(tmp_path, function, argument, options, words):
    with pytest.raises(fs.Error, match=words):
        fs.jit(function).compile(argument).export(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_command(tmp_path, monkeypatch, capsys):
    tool("cc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    source = "import fusile as fs\ndef grow(x, by): return x * by\nprogram = fs.jit(grow).compile(2.0, 3)"
    (tmp_path / "exported_sample.py").write_text(source)
    assert main("export exported_sample.py:grow --arg float32[B,4] --arg by=0.5 --name scale -o out".split()) == 0
    assert capsys.readouterr().out == "Wrote scale.h, scale.o, libscale.so and a manifest to out.\n"
    assert "int scale(const float *x, double by, float *result, int64_t B);" in (tmp_path / "out/scale.h").read_text()
    np.testing.assert_array_equal(fs.load_export("out")(X, by=3.0), 3 * X)

    assert main("export exported_sample.py:program -o out".split()) == 0
    assert fs.load_export("out")(1.5, 4) == 6.0 and not (tmp_path / "out/scale.h").exists()
    (tmp_path / "out/grow.h").write_text("edited")
    assert main("export exported_sample.py:program -o out".split()) == 1
    assert "grow.h, which was edited" in capsys.readouterr().err


@pytest.mark.slow
def test_a_gpus_program_makes_a_bundle(tmp_path):
    pytest.importorskip("triton")
    total = fs.jit(lambda x, axis: x.sum(axis), static="axis")
    total.compile(fs.Spec(("B", 4), "float32"), 1, target="cuda:sm_90").export(tmp_path)
    assert json.loads((tmp_path / "plan.json").read_text())["symbols"] == {"B": 960}
    with pytest.raises(fs.Error, match="none can be made up for `x`"):
        fs.jit(lambda x: x[0] + 1).compile([X], target="cuda:sm_90").export(tmp_path)


def test_the_header_says_what_a_call_must_satisfy(tmp_path):
    def peak(x, n, rate):
        return x[n] if rate * 2 > 1 and x.shape == (-x).shape else x.max()

    fs.jit(peak).compile(fs.Spec(("N",), "float32"), 1, 0.75).export(tmp_path)
    header, line = (tmp_path / "peak.h").read_text(), peak.__code__.co_firstlineno + 1
    for condition in "rate * 2 > 1", f"0 <= n < {2**48}", "N - n - 1 >= 0":
        assert f" *   {condition}  (test_writing.py:{line})\n" in header
    assert "N == N" not in header


def test_a_function_may_call_the_methods_of_an_argument(tmp_path):
    layer = fs.nn.MixtureOfExperts(4, 3, key=fs.random.key(0))
    fs.jit(lambda layers, k: layers[0].kill(k).alive).compile([layer], np.int64(0)).export(tmp_path)
    assert fs.load_export(tmp_path)([layer], np.int64(1)).tolist() == [True, False, True]
    with pytest.raises(fs.Error, match="cannot promise"):
        fs.jit(lambda layers: layers[0].gate + layers[1].gate).compile([layer, layer]).export(tmp_path)
