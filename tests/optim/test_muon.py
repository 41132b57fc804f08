import numpy as np
import pytest

from fusile import optim
from tests.optim.common import assert_close, both_ways, draws, run, run_torch, torch_on_one_thread

OTHER = {"lr": 0.1, "nesterov": False, "momentum": 0.5, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}


@both_ways
@pytest.mark.parametrize("options", [{}, OTHER])
def test_steps_follow_pytorch_at_full_precision(wrap, options, monkeypatch):
    torch = torch_on_one_thread()
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model, *gradients = draws(5, tall=(6, 4), wide=(4, 6), taller=(13, 3))
    assert_close(run(optim.Muon(**options), model, gradients, wrap)[0], run_torch("Muon", options, model, gradients))


def test_a_step_is_near_pytorchs_in_bfloat16():
    _, grads = draws(2, np.float32, w=(32, 16))
    model = {"w": np.zeros_like(grads["w"])}
    ours, theirs = run(optim.Muon(), model, [grads])[0]["w"], run_torch("Muon", {}, model, [grads])["w"]
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)  # Five steep turns on 8-bit significands.


def test_kernels_are_flattened_and_the_rest_goes_to_adamw():
    model, *gradients = draws(4, kernel=(8, 2, 2, 2), thin=(9, 2), bias=(8,))
    select = lambda path, p: path != "thin"  # noqa: E731
    ours, state = run(optim.Muon(0.1, select=select), model, gradients)
    flat = run(optim.Muon(0.1), model["kernel"].reshape(8, 8), [g["kernel"].reshape(8, 8) for g in gradients])[0]
    adamw = run(optim.AdamW(0.1, weight_decay=0.1), model, gradients)[0]
    assert_close(ours, {**adamw, "kernel": flat.reshape(8, 2, 2, 2)})
    assert list(state["slots"]) == ["kernel"] and set(state["rest"]["slots"]) == {"thin", "bias"}
    ours = run(optim.Muon(rest=optim.SGD(0.5)), model, gradients)[0]
    assert_close(ours["bias"], run(optim.SGD(0.5), model, gradients)[0]["bias"])


def test_the_size_of_the_gradient_does_not_matter():
    model, grads = draws(2, np.float32)
    optimizer = optim.Muon(1.0, weight_decay=0)
    assert_close(run(optimizer, model, [{"w": 1e30 * grads["w"]}])[0], run(optimizer, model, [grads])[0], 1e-5)
    assert_close(run(optimizer, model, [{"w": 0 * grads["w"]}])[0], model)


@both_ways
def test_a_stack_steps_as_its_matrices_do(wrap):
    draw = draws(3, stack=(2, 6, 4))
    apart = [dict(zip("ab", each["stack"])) for each in draw]
    stacked, _ = run(optim.Muon(0.1, stacked=True), draw[0], draw[1:], wrap)
    assert_close(dict(zip("ab", stacked["stack"])), run(optim.Muon(0.1), apart[0], apart[1:], wrap)[0])


@both_ways
def test_muon_steps_matrices_of_one_shape_as_it_does_each_alone(wrap):
    rng, optimizer = np.random.default_rng(0), optim.Muon(0.1, decay_mask=lambda path, _: path != "b")
    model, grads = ({name: rng.standard_normal((12, 9)) * 10.0**n for n, name in enumerate("abc")} for _ in range(2))
    together, state = wrap(optimizer.update)(model, grads, optimizer.init(model))
    for name, matrix in model.items():
        alone, own = optimizer.update({name: matrix}, grads, optimizer.init({name: matrix}))
        np.testing.assert_allclose(together[name], alone[name], rtol=1e-10)
        np.testing.assert_allclose(*(x["slots"][name]["momentum_buffer"] for x in (state, own)), rtol=1e-12)
