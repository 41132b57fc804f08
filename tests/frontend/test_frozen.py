import gc
import pickle
import re
import types
import weakref

import numpy as np
import pytest

import fusile as fs
from fusile.frontend.frozen import is_frozen


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def frozen(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def is_packed(program, depth):
    return bool(re.search(rf"<\d+x{depth}x\d+xf32>", program.stages["traced"]))


@pytest.mark.parametrize(
    ("shape", "product"),
    [
        ((97, 131), lambda x, w: np.maximum(x @ w + 1, 0)),
        ((131, 97), lambda x, w: x @ w.T),
        ((131, 97), lambda x, w: np.einsum("ik,nk->in", x, w) + w[:, 0]),
        ((97, 97), lambda x, w: fs.grad(lambda x: ((x @ w) ** 2).sum())(x)),
        ((97, 97), lambda x, w: fs.fori_loop(0, 3, lambda _, x: np.sign(x @ w), x)),
    ],
)
def test_a_frozen_matrix_is_packed_once(shape, product):
    x, w = integers(5, 97), frozen(integers(*shape, seed=1))
    program = fs.jit(lambda x: product(x, w)).compile(x)
    assert is_packed(program, 97)
    with fs.eager():
        np.testing.assert_array_equal(product(x, w), program(x), strict=True)


def test_another_matrix_in_its_place_is_seen():
    x, model = integers(5, 97), types.SimpleNamespace()
    layer = fs.jit(lambda x: x @ model.w)
    for seed, (make, columns) in enumerate([(frozen, 131), (frozen, 131), (np.copy, 131), (frozen, 130)]):
        model.w = make(integers(97, columns, seed=seed))
        np.testing.assert_array_equal(layer(x), x @ model.w, strict=True)
    assert fs.check(layer, x)


def test_programs_share_the_panels_for_as_long_as_their_matrix_lives(monkeypatch):
    made, cut = [], fs.frontend.frozen._cut_into_panels

    def counted(*arguments):
        made.append(weakref.ref(panels := cut(*arguments)))
        return panels

    monkeypatch.setattr(fs.frontend.frozen, "_cut_into_panels", counted)
    model, matrices = types.SimpleNamespace(), [frozen(integers(97, 131, seed=seed)) for seed in range(2)]
    layer = fs.jit(lambda x: x @ model.w)
    for x in integers(60, 97), integers(120, 97):
        for model.w in matrices * 2:
            np.testing.assert_array_equal(layer(x), x @ model.w, strict=True)
    assert len(made) == 2
    del model.w, matrices
    gc.collect()
    assert made[1]() is None


def test_an_array_that_is_only_marked_read_only_is_read_on_each_call():
    x, w = integers(5, 97), integers(97, 131)
    w.flags.writeable = False
    layer = fs.jit(lambda x: x @ w)
    assert not is_packed(layer.compile(x), 97)
    layer(x)
    w.flags.writeable = True
    w += 1
    w.flags.writeable = False
    np.testing.assert_array_equal(layer(x), x @ w)


def test_only_memory_that_nothing_can_write_is_frozen(tmp_path):
    w = integers(97, 131)
    np.save(tmp_path / "w.npy", w)
    unpickled = np.broadcast_to(pickle.loads(pickle.dumps(w, 4)), w.shape)
    assert is_frozen(frozen(w)[1:].T)
    assert not any(map(is_frozen, [w, unpickled, np.load(tmp_path / "w.npy", "r"), np.frombuffer(bytearray(8))]))
