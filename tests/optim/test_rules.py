import numpy as np
import pytest

import fusile as fs
from fusile import optim
from tests.optim.common import assert_close, both_ways, draws, run, run_torch

CASES = [
    *[(name, {}) for name in ("SGD", "RMSProp", "Adagrad", "Adam", "AdamW")],
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("RMSProp", {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.3}),
]


@both_ways
@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_follow_pytorch(wrap, name, options):
    model, *gradients = draws(8)
    expected = run_torch(name.replace("Prop", "prop"), options, model, gradients)
    assert_close(run(getattr(optim, name)(**options), model, gradients, wrap)[0], expected)


@both_ways
def test_lion_follows_its_paper(wrap):
    model, *gradients = draws(8)
    p, m = model["w"], 0
    for g in (grads["w"] for grads in gradients):
        p, m = p - 1e-4 * (np.sign(0.9 * m + 0.1 * g) + 0.5 * p), 0.99 * m + 0.01 * g
    assert_close(run(optim.Lion(weight_decay=0.5), model, gradients, wrap)[0], {"w": p})


@both_ways
def test_bias_corrections_keep_the_precision_of_float32(wrap):
    model, grads = np.zeros(4, np.float32), np.float32([1, -2, 3, 5])
    moved, _ = run(optim.Adam(1.0, betas=(0.999, 0.99999)), model, [grads], wrap)
    np.testing.assert_allclose(moved, -np.sign(grads), rtol=4e-7)


def test_centred_rmsprop_survives_a_steady_gradient():
    model, grads = draws(2, np.float32, w=(50,))
    assert np.isfinite(run(optim.RMSProp(alpha=0.6, centered=True), model, [grads] * 60)[0]["w"]).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.SGD(-1), "`lr` must be finite and at least 0, but is -1"),
        (lambda: optim.SGD(float("nan")), "`lr` must be finite"),
        (lambda: optim.SGD(np.float32(-1)), "`lr` must be finite"),
        (lambda: optim.SGD("0.1"), "`lr` must be a number"),
        (lambda: optim.SGD(np.ones(2)), "`lr` must be a number"),
        (lambda: optim.SGD(nesterov=True), "`nesterov` needs a `momentum`"),
        (lambda: optim.SGD(weight_decay=-1), "`weight_decay`"),
        (lambda: optim.Adam(betas=(0.9, 1)), r"`betas\[1\]` must be at least 0 and less than 1"),
        (lambda: optim.Lion(betas=0.9), "`betas` must be a pair"),
        (lambda: optim.AdamW(decay_mask="weight"), "`decay_mask` must be a function"),
        (lambda: optim.RMSProp(alpha=2), "`alpha`"),
        (lambda: optim.Adagrad(eps=-1), "`eps`"),
        (lambda: optim.Muon(adjust_lr_fn="rms"), "`adjust_lr_fn`"),
        (lambda: optim.Muon(rest=optim.AdamW), "`rest` must be an object with the methods"),
        (lambda: optim.Clipped(1.0, optim.SGD()), "`optimizer` must be an object with the methods"),
        (lambda: optim.Clipped(optim.SGD(), -1), "`max_norm`"),
        (lambda: optim.Averaged(optim.SGD(), 1), "`decay`"),
    ],
)
def test_a_bad_setting_is_named(build, message):
    with pytest.raises(fs.Error, match=message):
        build()
