import dataclasses
import signal

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.training.models import SGD, X, Y, batches, bits, centred, descend, line, squared


def trainer_of(model=None, **options):
    return nn.Trainer(model or line(), **{"loss": squared, "optimizer": SGD, **options})


def test_steps_update_in_place_and_hand_out_copies():
    trainer = trainer_of()
    start, memory = trainer.state, trainer._state.model.w
    losses = [trainer.step(x, y)["loss"] for x, y in batches()]
    w, expected = descend(batches())
    np.testing.assert_allclose([*trainer.model.w[:, 0], *losses], [*w[:, 0], *expected], rtol=1e-5)
    assert trainer._state.model.w is memory and bits(start.model) == bits(line())
    trainer.state = start
    assert trainer.step(*batches()[0])["loss"] == losses[0] and start.step == 0


def test_any_object_with_init_and_update_is_an_optimizer():
    class Descent:
        def init(self, model):
            return {"count": 0}

        def update(self, model, grads, state):
            return fs.tree.map(lambda w, g: w - 0.05 * g, model, grads), {"count": state["count"] + 1}

    trainer = trainer_of(optimizer=Descent())
    for _ in range(2):
        trainer.step(X, Y)
    np.testing.assert_allclose(trainer.model.w, descend([(X, Y)] * 2)[0], rtol=1e-5)
    assert trainer.state.optimizer_state == {"count": 2}
    with_buffers = trainer_of(centred(), optimizer=Descent()), trainer_of(centred())
    for trainer in with_buffers:
        trainer.step(X, Y)
    for own, built_in in zip(*(fs.tree.leaves(trainer.model) for trainer in with_buffers)):
        np.testing.assert_allclose(own, built_in, rtol=1e-6, strict=True)


def test_models_that_would_not_train_as_they_look():
    linear = nn.Linear(3, 3, key=fs.random.key(0))
    for second in (linear, nn.replace(linear, weight=linear.weight.T)):
        with pytest.raises(fs.Error, match="`0.weight` and `1.weight` are one array"):
            trainer_of(nn.Sequential(linear, second))
    assert len(nn.parameters(trainer_of(fs.tree.map(np.copy, nn.Sequential(linear, linear))).model)) == 4
    with pytest.raises(fs.Error, match="pass the module itself"):
        trainer_of(fs.jit(linear))

    class Keyless(nn.Module):
        inner: nn.Module

        def __call__(self, x):
            return self.inner(x)

    key = fs.random.key(0)
    for inner in (nn.MLP([3, 2, 1], dropout=0.5, key=key), nn.MultiHeadAttention(4, 2, dropout=0.5, key=key)):
        with pytest.warns(UserWarning, match="dropout at `inner.*` stays off, since Keyless takes no `key`"):
            trainer_of(Keyless(inner))


def test_nan_and_wrong_shapes_leave_the_state_as_it_was():
    trainer, (x, y) = trainer_of(), batches()[0]
    trainer.step(x, y)
    before = bits(trainer.state)
    with pytest.raises(fs.Error, match="The loss is nan at step 2"):
        trainer.step(x, y * np.nan)
    with pytest.raises(ValueError, match="Training stopped at step 2"):
        trainer.step(x[:, :2], y)
    with pytest.raises(fs.Error, match="no samples"):
        trainer.step(x[:0], y[:0])
    assert bits(trainer.state) == before


def root(prediction, y):
    fs.require(y < 100, "The target is too large.")
    return np.sum(np.sqrt(prediction - y))


def test_an_infinite_gradient_and_a_failed_check_leave_the_state_as_it_was():
    trainer, x = trainer_of(loss=root), np.ones((2, 3), np.float32)
    start = trainer.state
    with pytest.raises(fs.Error, match="A gradient is NaN or infinite at step 1"):
        trainer.step(x, line()(x))
    assert bits(trainer.state) == bits(start)
    with pytest.raises(ValueError, match="too large"):
        trainer.step(x, line()(x) + 100)
    assert bits(trainer.state) == bits(start)
    assert trainer.step(x, line()(x) - 1) == {"loss": 2}


def test_a_failed_check_on_a_gpu_loses_the_state(monkeypatch):
    trainer, x = trainer_of(loss=root), np.ones((2, 3), np.float32)
    start = trainer.state
    monkeypatch.setattr("fusile.nn.training.trainer.vendor_of", lambda target: "cuda")
    with pytest.raises(ValueError, match="too large"):
        trainer.step(x, line()(x) + 100)
    with pytest.raises(fs.Error, match="may have overwritten"):
        trainer.step(x, line()(x) - 1)
    trainer.state = start
    assert trainer.step(x, line()(x) - 1) == {"loss": 2}


@pytest.mark.parametrize("precision", [None, pytest.param("float16", marks=pytest.mark.slow)])
def test_no_check_comes_after_a_write_to_the_state(precision):
    def checked_metric(prediction, y):
        fs.require(y != 2, "The metric failed.")
        return np.mean(y)

    def checked_rate(step):
        fs.require(step < 2, "The schedule failed.")
        return 0.1

    model = nn.Sequential(nn.Linear(3, 4, key=fs.random.key(0)), nn.BatchNorm(4))
    optimizer = fs.optim.Averaged(fs.optim.Adam(checked_rate))
    trainer = nn.Trainer(model, loss=nn.cross_entropy, optimizer=optimizer, metrics=checked_metric, precision=precision)
    if precision:
        trainer.state = dataclasses.replace(trainer.state, loss_scale=nn.LossScale(1))
    good = np.arange(len(X)) % 2
    for labels, message in [(good + 3, "(?i)label"), (good + 1, "metric failed"), (good, "schedule failed")]:
        before = bits(trainer.state)
        with pytest.raises(fs.Error, match=message):
            trainer.step(X, labels)
        assert bits(trainer.state) == before
        if labels is not good:
            trainer.step(X, good)


def test_ctrl_c_waits_for_the_end_of_a_step():
    class Interrupting:
        def __array__(self, dtype=None, copy=None):
            signal.raise_signal(signal.SIGINT)
            return X[:8]

    trainer, before = trainer_of(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.step(Interrupting(), Y[:8])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert trainer.state.step == 1


@pytest.mark.parametrize("precision, error", [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_half_precision_computes_in_half_over_float32(precision, error):
    seen = []

    class Watched(nn.Module):
        inner: nn.Linear

        def __call__(self, x):
            y = self.inner(x)
            seen.extend([x.dtype.name, self.inner.bias.dtype.name, y.dtype.name])
            return y

    def loss(prediction, y):
        seen.extend([prediction.dtype.name, y.dtype.name])
        return squared(prediction, y)

    inner = nn.replace(nn.Linear(3, 1, key=fs.random.key(0)), weight=line().w.T, bias=np.zeros(1, np.float32))
    trainer = trainer_of(nn.freeze(Watched(inner), "inner.bias"), loss=loss, precision=precision)
    trainer.state = dataclasses.replace(trainer.state, loss_scale=nn.LossScale(256))
    trainer.step(X, Y)
    assert seen == [precision] * 3 + ["float32"] * 2
    assert {array.dtype for array in nn.arrays(trainer.model).values()} == {np.dtype(np.float32)}
    np.testing.assert_allclose(trainer.model.inner.weight.T, descend([(X, Y)])[0], atol=error)


def test_an_overflow_skips_the_step_and_halves_the_scale():
    trainer = trainer_of(centred(), optimizer=fs.optim.SGD(0.05, momentum=0.9), precision="float16")
    start = trainer.state
    assert (start.loss_scale.value, start.loss_scale.interval) == (65536, 2000)
    trainer.step(X, Y)
    after = trainer.state
    assert bits((after.model, after.optimizer_state)) == bits((start.model, start.optimizer_state))
    assert (after.loss_scale.value, after.step) == (32768, 1)
    trainer.state = dataclasses.replace(after, loss_scale=nn.replace(nn.LossScale(64), clean_steps=np.array(1998)))
    scales = []
    for _ in range(3):
        trainer.step(X, Y)
        scales.append(trainer.state.loss_scale.value)
    assert scales == [64, 128, 128] and trainer.model.count == 3 and trainer.model.mean.dtype == np.float32
    with pytest.raises(fs.Error, match="The loss is nan at step 5"):
        trainer.step(X, Y * np.nan)
    with pytest.raises(fs.Error, match="even with the least loss scale"):
        for _ in range(30):
            trainer.step(X, Y * np.float32(1e12))


def test_the_scale_in_a_step_of_ones_own():
    @fs.jit
    def step(w, scale, x):
        grads = fs.grad(lambda w: scale.scaled((w.astype(np.float16) * x).astype(np.float32)))(w)
        grads, is_finite = scale.unscaled(grads)
        return np.where(is_finite, w - grads, w), scale.adjusted(is_finite)

    w, scale, seen = np.array(8, np.float32), nn.LossScale(interval=2), []
    for _ in range(5):
        w, scale = step(w, scale, np.array(2, np.float16))
        seen.append((w, scale.value))
    assert seen == [(8, 32768), (8, 16384), (6, 16384), (4, 32768), (4, 16384)]
