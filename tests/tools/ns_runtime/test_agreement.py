"""A training step in C and `Model.train_step` are one program."""

from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import standalone
from fusile.importers.ns import stepping
from fusile.importers.ns.entries import Entries
from fusile.tools.ns_runtime import methods
from fusile.tools.ns_runtime.memory import Memory
from tests.tools.ns_runtime.native import Hosted, Library

EXAMPLES = Path(__file__).parents[3] / "examples" / "neuralscript"


class _Traced(BaseException):
    pass


def stop(module, *_):
    raise _Traced(*str(module).splitlines())


@pytest.mark.parametrize("name", ["mlp", "transformer", "experts"])
def test_both_hand_the_compiler_the_same_module(name, monkeypatch):
    monkeypatch.setattr(fs.Program, "_compiler", staticmethod(stop))
    stepping._compiled.cache_clear()
    model = fs.ns.load(EXAMPLES / f"{name}.ns")
    entries = Entries(model._definition)
    batch = [np.zeros((3, *spec.shape[1:]), np.float32) for spec in entries.inputs("train")]
    with pytest.raises(_Traced) as for_python:
        model.train_step(model.initial_state(), *batch, lr=0.1)
    with pytest.raises(_Traced) as for_c:
        methods._compile(entries, Memory(entries), standalone.target_named(), "train_step")
    assert for_python.value.args == for_c.value.args


@pytest.mark.parametrize(
    "name", ["mlp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("transformer", "experts"))]
)
def test_an_example_trains_to_the_same_bits(name, tmp_path, monkeypatch):
    # With no further features on Python's side, the two share an entry of the disk cache, and compile once.
    monkeypatch.setenv("FUSILE_CPU", standalone.instruction_set(standalone.target_named()))
    library, random = Library(EXAMPLES / f"{name}.ns", tmp_path), np.random.default_rng(0)
    model, state = library.model, library.model.initial_state()
    width, classes = model._definition.network.input.shape[1:], model.layout[-1].shape[1]
    with Hosted(library) as hosted:
        for rows in (64, 5, 300):
            labels = random.integers(classes, size=rows)
            x = random.standard_normal((rows, *width), np.float32) if width else np.float32(labels)
            gold = np.eye(classes, dtype=np.float32)[labels]
            model, state, loss = model.train_step(state, x, gold, lr=0.005)
            assert hosted.step(x, gold, 0.005) == loss
            np.testing.assert_array_equal(hosted.weights, model.flat_weights())
            if rows == 64 and model.alive is not None:
                model = model.birth(1, fs.random.key(0))
                assert hosted.expert_birth(1) == model.expert_count
