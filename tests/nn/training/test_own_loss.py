"""Training on a model's own loss, `descend`, and conditioning on labels."""

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile.nn import descend
from fusile.nn.training import batches

KEY = fs.random.key(0)
X = np.random.default_rng(0).normal(2, 1, (8, 3)).astype(np.float32)
LABELS = np.arange(8) % 2


class Rebuilder(nn.Module):
    def __init__(self):
        self.net = nn.Sequential(nn.BatchNorm(5), nn.Dropout(0.5), nn.Linear(5, 3, key=KEY))

    def __call__(self, x, labels, key=None):
        return self.net(nn.conditioned(x, labels, 2), key)

    def loss(self, x, labels=None, *, key):
        return nn.mse(self(x, labels, key), x)


class Centre(nn.Module):
    buffers = ("mean",)
    mean: np.ndarray
    scale: np.ndarray

    def __call__(self, x):
        return self.scale * (x - self.mean)

    def training_pass(self, x):
        return self.scale * (x - x.mean()), nn.replace(self, mean=x.mean())

    def loss(self, x):
        return np.mean(self(x) ** 2)


def test_own_loss_is_a_training_pass_and_validation_is_not():
    start, data = Rebuilder(), (X, LABELS)
    model, history = nn.fit(start, data, optimizer=fs.optim.SGD(0.1), validation=data, metrics=[nn.mae])
    output, moved = nn.apply(start, X, LABELS, key=fs.random.fold_in(KEY, 0))
    assert history["loss"] == pytest.approx([nn.mse(output, X)], rel=1e-5)
    assert history["mae"] == pytest.approx([nn.mae(start(X, LABELS), X)], rel=1e-5)
    assert history["val_loss"] == pytest.approx([nn.mse(model(X, LABELS), X)], rel=1e-5)
    np.testing.assert_allclose(model.net[0].running_mean, moved.net[0].running_mean, rtol=1e-5)


def test_a_model_that_keeps_statistics_itself():
    trainer = nn.Trainer(Centre(np.zeros((), np.float32), np.ones(3, np.float32)), optimizer=fs.optim.SGD(0.1))
    assert trainer.step(X)["loss"] == pytest.approx(X.var(), rel=1e-5)
    assert trainer.model.mean == pytest.approx(X.mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("data", "sizes", "has_labels"),
    [
        (X, [5, 3], False),
        ((X,), [5, 3], False),
        ((X, LABELS), [5, 3], True),
        ([X, LABELS], [5, 3], True),
        ([X[:4], X[4:]], [4, 4], False),
        ([[X]], [8], False),
        (lambda: [(X, LABELS)], [8], True),
    ],
)
def test_forms_of_data(data, sizes, has_labels):
    found = list(batches.pairs("data", data, 5, 1, is_bare=True).epoch(0))
    assert [batch.size for batch in found] == sizes
    assert (found[0].tree()[1] is not None) == has_labels


def test_a_missing_loss_is_named():
    with pytest.raises(TypeError, match="No `loss` was given, and a Linear"):
        nn.evaluate(nn.Linear(3, 3, key=KEY), (X, X))
    with pytest.raises(fs.Error, match="`loss_weights` was given with no `loss`"):
        nn.Trainer(Rebuilder(), optimizer=fs.optim.SGD(0.1), loss_weights=[1])


def test_descend_moves_only_what_trains():
    model, optimizer = nn.freeze(nn.Linear(3, 1, key=KEY), "bias"), fs.optim.SGD(0.5)
    step = fs.jit(lambda model, state: descend(lambda m: (m(X).mean(), m.bias), model, optimizer, state))
    after, _, loss, aux = step(model, optimizer.init(model))
    np.testing.assert_allclose(after.weight, model.weight - 0.5 * X.mean(0), rtol=1e-5)
    assert after.bias == model.bias == aux and loss == pytest.approx(model(X).mean(), rel=1e-5)


def test_labels_become_features_or_planes():
    np.testing.assert_array_equal(nn.conditioned(X, LABELS, 2), np.c_[X, 1 - LABELS, LABELS])
    planes = nn.conditioned(np.zeros((2, 1, 4, 5), np.float16), 2, 3)
    assert planes.shape == (2, 4, 4, 5) and planes.dtype == np.float16
    assert planes[:, 3].all() and not planes[:, :3].any()
    assert nn.conditioned(X, None, None) is X


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (None, 2, "no `labels`"),
        (LABELS, None, "`classes` is None"),
        (LABELS + 1, 2, "from 0 to 1, but one is 2"),
        (LABELS[:3], 2, r"shape \(3,\)"),
        (LABELS / 1, 2, "dtype float64"),
    ],
)
def test_bad_labels(labels, classes, message):
    with pytest.raises(fs.Error, match=message):
        nn.conditioned(X, labels, classes)
