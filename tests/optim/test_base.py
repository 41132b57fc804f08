import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile import nn, optim
from tests.optim.common import assert_close, both_ways, draws, run


class Net(nn.Module):
    buffers = ("mean",)
    weight: np.ndarray
    frozen: np.ndarray
    mean: np.ndarray
    count: np.ndarray


class Sign(optim.Optimizer):
    memory: float = 0.5

    def slots(self, p):
        return {"trace": np.zeros_like(p)}

    def rule(self, p, g, slots, lr, step):
        trace = self.memory * slots["trace"] + g
        return p - lr * np.sign(trace), {"trace": trace}


def everything(lr=0.1):
    schedule = optim.warmup_schedule(optim.cosine_schedule(lr, 10), 2, start=0.01)
    return optim.Averaged(optim.Clipped(optim.Muon(schedule, ns_steps=1), 1.0), None)


@both_ways
def test_only_parameters_change_or_have_state(wrap):
    model = nn.freeze(Net(np.ones(2), np.ones(2), np.ones(2), np.array(3)), "frozen")
    for grads in (model, {"weight": np.ones(2)}):
        new, state = run(optim.AdamW(0.5, eps=0, weight_decay=0.5), model, [grads], wrap)
        assert_close(new, nn.replace(model, weight=np.full(2, 0.25)))
        assert list(state["slots"]) == ["weight"] and state["step"] == 1
        assert fs.tree.structure(new) == fs.tree.structure(model) and model.weight.tolist() == [1, 1]


def test_a_parameter_that_is_frozen_later_keeps_its_slots():
    model, optimizer = Net(np.ones(2), np.ones(2), None, None), optim.Adam()
    new, state = optimizer.update(nn.freeze(model, "frozen"), model, optimizer.init(model))
    assert new.frozen.tolist() == [1, 1] and not state["slots"]["frozen"]["exp_avg"].any()


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_keep_their_dtype_and_have_float32_moments(wrap, dtype):
    model, grads = np.ones(3, dtype), np.array([1e-4, -1, 6e4], dtype)
    new, state = run(optim.Adam(0.25), model, [grads], wrap)
    assert new.dtype == dtype and new.tolist() == [0.75, 1.25, 0.75]
    assert {slot.dtype for slot in state["slots"][""].values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", ["SGD", "RMSProp", "Adagrad", "AdamW", "Lion", "Muon"])
def test_scalars_empty_arrays_and_no_parameters(name):
    optimizer = getattr(optim, name)(np.float64(0.1))
    model = {"number": 1.0, "scalar": np.float32(1), "empty": np.ones((2, 0), np.float16)}
    new, _ = run(optimizer, model, [model, model])
    assert [(p.shape, p.dtype) for p in new.values()] == [((), "f8"), ((), "f4"), ((2, 0), "f2")]
    assert new["number"] < 1 and run(optimizer, {}, [{}])[1]["step"] == 1


@both_ways
def test_decay_can_be_limited(wrap):
    model, zeros = {"w": np.ones((1, 1)), "b": np.ones(1), "table": np.ones((1, 1))}, np.zeros_like
    optimizer = optim.AdamW(0.5, weight_decay=0.5, decay_mask=lambda path, p: p.ndim > 1 and path != "table")
    new, _ = run(optimizer, model, [fs.tree.map(zeros, model)], wrap)
    assert [p.item() for p in new.values()] == [0.75, 1, 1]


@both_ways
def test_a_users_rule_gets_schedules_and_decay(wrap):
    optimizer = Sign(lambda step: 1 / (step + 2), weight_decay=0.5)
    new, state = run(optimizer, np.float32([4]), [np.float32([4]), np.float32([-1])], wrap)
    assert_close(new, np.float32([(4 * (1 - 1 / 4) - 1 / 2) * (1 - 1 / 6) - 1 / 3]), 1e-6)
    assert state["slots"][""]["trace"] == 1


def test_a_faulty_rule_is_explained():
    class Forgetful(Sign):
        def rule(self, p, g, slots, lr, step):
            return p.sum(), {}

    class Terse(Sign):
        def rule(self, p, g, slots, lr, step):
            return p

    model, grads = draws(2)
    for kind, message in [(Forgetful, r"shape \(\) .* `w`"), (Terse, "must return"), (optim.Optimizer, "no rule")]:
        with pytest.raises(fs.Error, match=message):
            run(kind(0.1), model, [grads])
    with pytest.raises(fs.Error, match="one number for a step"):
        run(optim.SGD(lambda step: np.ones(3)), model, [grads])


@both_ways
@pytest.mark.parametrize("optimizer", [optim.Adam(), everything()], ids=["adam", "wrapped"])
def test_every_wrong_gradient_is_named(wrap, optimizer):
    model = {"a": [np.ones((2, 3))], "b": np.ones(3)}
    with pytest.raises(fs.Error, match=r"`a.0` has the shape \(2, 3\), but its gradient \(3,\)\n  `b` has no gradient"):
        run(optimizer, model, [{"a.0": np.ones(3)}], wrap)


def test_rules_take_the_parameters_together():
    class Normalised(optim.Optimizer):
        def rules(self, operands, lr, step):
            norm = np.sqrt(sum(np.sum(g * g) for _, g, _ in operands.values()))
            return {path: (p - lr * g / norm, slots) for path, (p, g, slots) in operands.items() if path != "c"}

    model, grads = {"a": np.ones(1), "b": np.ones(1)}, {"a": np.array([3.0]), "b": np.array([4.0])}
    assert_close(run(Normalised(5.0), model, [grads])[0], {"a": np.array([-2.0]), "b": np.array([-3.0])})
    with pytest.raises(fs.Error, match="with the paths that it was given"):
        run(Normalised(5.0), {"c": np.ones(1)}, [{"c": np.ones(1)}])


def test_a_state_from_elsewhere_is_refused():
    model, adam = {"w": np.ones(3)}, optim.Adam()
    for state, message in [
        (adam.init({}), "nothing for `w`"),
        (adam.init({"w": np.ones(1)}), r"\(1,\).* for `w`"),
        (optim.SGD().init(model), "for `w`, but needs .*exp_avg"),
        (model, "not the state"),
    ]:
        with pytest.raises(fs.Error, match=message):
            adam.update(model, model, state)


def test_an_optimizer_is_a_value():
    optimizer = everything()
    with pytest.raises(fs.Error, match="cannot change"):
        optimizer.decay = 0.5
    assert repr(pickle.loads(pickle.dumps(optimizer))) == repr(optimizer)
    assert repr(dataclasses.replace(Sign(0.1), lr=0.5)) == "Sign(lr=0.5, weight_decay=0.0, decay_mask=None, memory=0.5)"


@pytest.mark.parametrize("build", [optim.AdamW, everything])
@pytest.mark.parametrize("way", ["argument", "captured", "inside"])
def test_a_new_rate_compiles_nothing(build, way):
    (model, grads), traces = draws(2, np.float32, w=(3,)), []

    @fs.jit
    def step(given, model, state):
        traces.append(1)
        used = given if way == "argument" else optimizer if way == "captured" else build(given)
        return used.update(model, grads, state)

    state = build(1.0).init(model)
    for lr in (0.1, 0.2, 0.3):
        optimizer = build(lr)
        expected = optimizer.update(model, grads, state)
        model, state = step({"argument": optimizer, "inside": lr}.get(way), model, state)
        assert_close((model, state), expected, 1e-6)
    assert len(traces) == 1


@pytest.mark.parametrize(("rows", "arrays_written"), [(4000, [3] * 6), (40, [18])])
def test_an_update_is_in_place_in_one_kernel_that_small_parameters_share(rows, arrays_written):
    model, grads = draws(2, np.float32, **{f"w{n}": (rows, 50) for n in range(6)})
    optimizer = optim.AdamW(optim.cosine_schedule(0.1, 10))
    text = fs.jit(optimizer.update, donate=("model", "state")).compile(model, grads, optimizer.init(model)).explain()
    writes = [line for line in text.splitlines() if line.startswith("  writes") and f"[{rows},50]" in line]
    assert [line.count(f"float32[{rows},50] in argument") for line in writes] == arrays_written


def test_the_same_ir_as_by_hand():
    def by_hand(p, g, state, lr):
        return p - lr.astype(p.dtype) * g, {"step": np.asarray(state["step"] + 1), "slots": {"": {}}}

    def by_library(p, g, state, optimizer):
        return optimizer.update(p, g, state)

    def operations(function, last):
        p, g = np.ones((2, 3), np.float32)
        text = fs.jit(function).compile(p, g, optim.SGD().init(p), last).stages["optimized"]
        return [line.split(" loc(")[0] for line in text.splitlines() if '"fusile.' in line]

    assert operations(by_library, optim.SGD(0.1)) == operations(by_hand, np.array(0.1)) != []


def test_on_each_back_end(target):
    model, *gradients = draws(4, np.float32, w=(4, 3), b=(3,))
    assert_close(run(everything(), model, gradients, fs.jit), run(everything(), model, gradients), 1e-5)


def test_under_transforms():
    def final(lr):
        optimizer, start = optim.SGD(lr), np.ones(())
        body = lambda carry, _: (optimizer.update(carry[0], carry[0], carry[1]), None)  # noqa: E731
        return fs.scan(body, (start, optimizer.init(start)), length=3)[0][0]

    rates = np.array([0.1, 0.5])
    assert_close(fs.vmap(fs.value_and_grad(final))(rates), ((1 - rates) ** 3, -3 * (1 - rates) ** 2))
    with fs.eager():
        assert fs.jit(final)(0.5) == 0.125
