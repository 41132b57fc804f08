import dataclasses
import pickle

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import autotuning
from fusile.passes.tiling.variations import VARIATIONS
from tests.oracle import sample


def several(a, b):
    product = a @ b
    return product, (product - product.max(axis=1, keepdims=True)).sum(axis=0), a[:97].T + b[:, :97]


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(autotuning, "_SECONDS", 0)


def varied(compiled, variation):
    everywhere = tuple((kernel.name, variation) for kernel in compiled.kernels)
    return compiled._retargeted(dataclasses.replace(compiled.target, variations=everywhere))


@pytest.mark.parametrize("variation", VARIATIONS)
def test_every_variation_gives_the_answer_by_another_schedule(variation):
    a, b = sample((131, 1100), np.float32), sample((1100, 301), np.float32, 1)
    launch = varied(fs.jit(several).compile(a, b)._compiled, variation).launch
    for got, want in zip(launch(a, b), several(a, b), strict=True):
        np.testing.assert_array_equal(got, want)
    named = fs.jit(several).compile(a, b, target="cpu:avx2")._compiled  # A host's own tiles may be at their limit.
    assert [k._schedule for k in varied(named, variation).kernels] != [k._schedule for k in named.kernels]


def test_each_kernel_gets_its_own_winner_if_that_is_clear():
    def taking(*seconds):
        return lambda: list(seconds)

    rivals = {"x": taking(1, 9, 1, 9.8), "y": taking(9, 5, 0.5, 10)}
    assert autotuning.choose(taking(5, 9, 5, 10), rivals, "abac", (), ()) == (("a", "x"), ("b", "y"))


def test_the_choice_is_made_once_and_leaves_the_arguments_alone(monkeypatch):
    searches, choose = [], autotuning.choose

    def biased(default, rivals, launches, *rest):
        searches.append(choose(default, rivals, launches, *rest))
        return ((launches[0], "larger tiles"),)

    def advance(x):
        x += 1.25

    monkeypatch.setattr(autotuning, "choose", biased)
    x = np.zeros(2000)[::2]
    for calls in (1, 2):
        jitted = fs.jit(advance, autotune=True)
        jitted(x)
        assert np.all(x == 1.25 * calls)
        assert "(autotuned: larger tiles)" in jitted.compile(x).explain()
    assert len(searches) == 1


def test_bad_calls():
    take = pickle.loads(pickle.dumps(fs.jit(np.take, autotune=True)))
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        take(np.ones(3), np.array([7]))
    assert take(np.arange(3.0), np.array([2])).tolist() == [2]
    with pytest.raises(TypeError, match="as a Spec cannot"):
        take.compile(fs.Spec((5,), "float64"), np.array([2]))
    with pytest.raises(TypeError, match="autotune='yes' is not a bool"):
        fs.jit(np.take, autotune="yes")
