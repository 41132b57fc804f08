import dataclasses
import gc
import io
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile.nn.training.batches import pairs
from tests.nn.training.models import LABELS, SGD, Line, X, Y, batches, bits, centred, descend, fit_line, line, squared


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_fit_is_gradient_descent_with_the_short_batch_weighed_by_its_size():
    model = line()
    trained, history = fit_line(model=model, epochs=2, shuffle=False)
    w, losses = descend(batches() * 2)
    close(trained.w, w)
    close(history.step_losses, losses)
    close(history["loss"], np.reshape(losses, (2, 3)) @ [8, 8, 6] / 22)
    assert bits(model) == bits(line()) and bits(history.state.model) == bits(trained)
    assert (history.epochs, history.state.step, list(history)) == (2, 6, ["loss"])


def test_it_follows_pytorch():
    import torch

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(3, 3, key=fs.random.key(0)), nn.BatchNorm(3))
    twin = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model = nn.freeze(model, "0.bias")
    twin.load_state_dict({path: torch.tensor(array) for path, array in nn.arrays(model).items()}, strict=False)
    twin[0].bias.requires_grad = False
    tensors = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(LABELS))
    loader, optimizer, losses = torch.utils.data.DataLoader(tensors, 11), torch.optim.AdamW(twin.parameters(), 0.01), []
    for x, y in [*loader] * 3:
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(twin(x), y))
        losses[-1].backward()
        optimizer.step()
    options = {"loss": nn.cross_entropy, "optimizer": fs.optim.AdamW(0.01)}
    model, history = nn.fit(model, loader, epochs=3, **options)
    close(history.step_losses, [loss.item() for loss in losses])
    for path, array in nn.arrays(model).items():
        close(array, twin.state_dict()[path])
    with pytest.raises(fs.Error, match=r"(?s)at step 2, in epoch 1.*label 7"):
        nn.fit(model, (X, np.where(np.arange(22) == 15, 7, LABELS)), batch_size=11, shuffle=False, **options)


def test_each_epoch_has_every_sample_once_in_an_order_of_its_own():
    def orders(seed):
        source = pairs("data", (X, np.arange(22)), 8, 2, fs.random.key(seed))
        return [np.concatenate([batch.leaves[1] for batch in source.epoch(n)]).tolist() for n in range(2)]

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(22)) and first != second
    assert orders(0) == [first, second] != orders(1)
    close(
        fit_line(epochs=2)[0].w,
        descend([(X[rows], Y[rows]) for o in (first, second) for rows in np.split(o, [8, 16])])[0],
    )


def test_the_seed_and_the_step_give_the_dropout_key_and_buffers_follow():
    model, history = fit_line(batches(11), centred(), seed=5)
    trainer, expected = nn.Trainer(centred(), loss=squared, optimizer=SGD, seed=5), []
    for step, (x, y) in enumerate(batches(11)):
        key = fs.random.fold_in(fs.random.key(5), step)
        expected.append(squared(nn.apply(trainer.model, x, key=key)[0], y))
        trainer.step(x, y)
    close(history.step_losses, expected)
    assert bits(model) == bits(trainer.model) and model.count == 2
    close(model.mean, 0.09 * X[:11].mean(axis=0) + 0.1 * X[11:].mean(axis=0))


def test_every_kind_of_data_gives_the_same_bits(tmp_path):
    expected, asked = bits(fit_line(epochs=2, shuffle=False)[0]), []
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")

    def by_epoch(epoch):
        asked.append(epoch)
        yield from batches()

    for data in ((mapped, Y), [X, Y], batches(), batches, by_epoch, [*batches(), (X[:0], Y[:0])]):
        assert bits(fit_line(data, epochs=2, shuffle=False)[0]) == expected
    assert asked == [0, 1]
    assert bits(fit_line(iter(batches() * 2))[0]) == expected


def test_full_batch_eagerly_and_on_the_interpreter():
    w = descend([(X, Y)] * 2)[0]
    with fs.eager():
        close(fit_line(batch_size=None, epochs=2)[0].w, w)
    close(fit_line(batch_size=None, epochs=2, target="triton-interpreter")[0].w, w)


def test_nothing_is_traced_again():
    traces = []

    @dataclasses.dataclass(frozen=True)
    class Counted(Line):
        def __call__(self, x):
            traces.append(1)
            return x @ self.w

    def run(seed):
        model = Counted(line().w + seed)
        model, _ = fit_line(model=model, epochs=3, batch_size=12, seed=seed, validation=(X[:12], Y[:12]))
        nn.evaluate(model, (X[:12], Y[:12]), loss=squared, batch_size=12)
        nn.predict(model, X)
        return len(traces)

    assert run(0) == run(1) == 4  # Two shapes of batch, one to measure, and one to predict.


def test_validation_metrics_and_a_callback_that_stops():
    states = []

    def callback(history):
        states.append(history.state)
        return history.epochs == 2

    options = {"metrics": {"size": lambda prediction, y: np.mean(np.abs(y))}, "validation": (X[:9], Y[:9])}
    model, history = fit_line(epochs=9, batch_size=11, callback=callback, **options)
    assert list(history) == ["loss", "size", "val_loss", "val_size"] and len(states) == 2
    close(history["val_loss"], [squared(state.model(X[:9]), Y[:9]) for state in states])
    close(history["size"], [np.abs(Y).mean()] * 2)
    assert bits(states[1].model) == bits(model) != bits(states[0].model)
    assert str(history).split("\n")[0].split() == ["epoch", *history] and len(str(history).split("\n")) == 3


@dataclasses.dataclass(frozen=True)
class Twin(Line):
    def __call__(self, x):
        return x["a"] @ self.w, x["b"] @ self.w


TWIN_DATA = {"a": X, "b": 2 * X}, (Y, -Y)


def test_losses_for_several_outputs():
    model = Twin(line().w)
    a, b = model(TWIN_DATA[0])
    first, second, absolute = squared(a, Y), squared(b, -Y), np.abs(b + Y).mean()
    with fs.eager():
        for options, expected in [
            ({"loss": nn.mse}, first + second),
            ({"loss": squared, "loss_weights": [2, 0.5]}, 2 * first + 0.5 * second),
            ({"loss": lambda outputs, y: squared(outputs[1], y[1])}, second),
        ]:
            close(nn.evaluate(model, TWIN_DATA, **options)["loss"], expected)
    _, history = fit_line(TWIN_DATA, model, batch_size=None, loss=[squared, nn.mae], loss_weights=(1, 3))
    close(history["loss"], [first + 3 * absolute])


class Once:
    def __init__(self):
        self.batches = iter(batches())

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 0}, "`batch_size` must be at least 1"),
        ({"epochs": 1.5}, "`epochs` must be an integer"),
        ({"data": (X[:0], Y[:0])}, "no samples"),
        ({"data": []}, "no samples in epoch 1"),
        ({"data": Once(), "epochs": 2}, "no samples in epoch 2"),
        ({"data": iter(batches()), "epochs": 2}, "`data` .* can be read only once"),
        ({"validation": iter(batches()), "epochs": 2}, "`validation` .* can be read only once"),
        ({"data": (X, Y[1:])}, "`x` has 22 samples, but `y` has 21"),
        ({"data": (X, Y, Y)}, "found a tuple of 3"),
        ({"data": X}, "`data` is a ndarray"),
        ({"data": (X.tolist(), Y)}, "np.asarray"),
        ({"data": (np.ma.array(X), Y)}, "masked"),
        ({"loss": "mse"}, "`loss` holds 'mse'"),
        ({"loss": lambda prediction, y: prediction - y}, r"shape \(8, 1\), not a scalar"),
        ({"loss": [squared] * 2}, "1 output, but `loss` has 2"),
        ({"loss": [squared], "loss_weights": [1, 2]}, "`loss_weights` has 2"),
        ({"loss_weights": [1, 2]}, "1 output, but `loss_weights` has 2"),
        ({"loss_weights": [np.nan]}, "must be finite"),
        ({"loss": nn.mse, "model": Twin(line().w), "data": (TWIN_DATA[0], Y)}, "2 outputs, but `y` has 1"),
        ({"metrics": [lambda prediction, y: 0]}, "pass a dict"),
        ({"optimizer": fs.optim.SGD}, "`optimizer` is"),
        ({"model": nn.freeze(line())}, "nothing to train"),
        ({"precision": "int8"}, "`precision` is 'int8'"),
        ({"resume": True}, "`resume` needs a file"),
        ({"checkpoint": "no/such/folder/run.safetensors"}, "does not exist"),
        ({"comm": 2}, "communicator"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(fs.Error, match=message):
        fit_line(**options)


def test_evaluate_and_predict_from_many_threads():
    model = centred()

    def run(_):
        return nn.predict(model, X, batch_size=11), nn.evaluate(model, (X, Y), loss=squared, batch_size=12)

    with ThreadPoolExecutor(4) as pool:
        for prediction, numbers in pool.map(run, range(12)):
            close(prediction, model(X))
            close(numbers["loss"], squared(model(X), Y))
    assert bits(model) == bits(centred())
    close(nn.predict(model, iter([[X[:11]], [X[11:]]]), batch_size=11), model(X))


def test_predict_joins_each_output():
    with fs.eager():
        close(nn.predict(Twin(line().w), TWIN_DATA[0], batch_size=5), Twin(line().w)(TWIN_DATA[0]))
        with pytest.raises(fs.Error, match="no row for each"):
            nn.predict(lambda x: x.sum(axis=0), X, batch_size=5)


def test_accuracy():
    logits = np.array([[2.0, 1, 0], [0, 1, 0], [0, 1, 3], [5, 0, 0]])
    assert fs.jit(nn.accuracy)(logits, np.array([0, 1, 0, -100])) == 2 / 3
    assert nn.accuracy(logits, np.eye(3)[[0, 1, 0, 0]]) == 0.75
    binary, truth = np.array([-1.0, 2, 3, -4]), np.array([0, 1, 0, 0])
    assert nn.accuracy(binary, truth) == nn.accuracy(binary[:, None], truth) == 0.75
    with pytest.raises(fs.Error, match="cannot compare"):
        nn.accuracy(logits, truth[:, None])


def test_memory_grows_by_a_number_a_step():
    used = []

    def note(history):
        if history.epochs in (2, 4):
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])

    fit_line()
    tracemalloc.start()
    try:
        fit_line(batches()[:1] * 100, epochs=4, callback=note)
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 200 * 16


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_bar_is_only_for_a_terminal(capsys, monkeypatch):
    fit_line()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    fit_line(progress=False)
    assert not sys.stderr.getvalue()
    _, history = fit_line(epochs=2, callback=lambda history: print("noted"))
    assert "epoch 2/2" in sys.stderr.getvalue() and f"loss {history['loss'][-1]:#.4g}" in sys.stderr.getvalue()
    assert capsys.readouterr().out == "noted\n" * 2


def test_plot(tmp_path, monkeypatch):
    _, history = fit_line(epochs=30)
    assert len(str(history).split("\n")) == 22
    figure = history.plot(tmp_path / "run.svg")
    assert list(figure.axes[0].lines[0].get_ydata()) == history["loss"] and (tmp_path / "run.svg").stat().st_size
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(fs.Error, match=r"fusile\[plot\]"):
        history.plot()


@pytest.mark.parametrize("answer, epochs", [(True, 1), (np.True_, 1), (False, 3), (17, 3), (object(), 3)])
def test_only_true_from_a_callback_stops_the_run(answer, epochs):
    assert fit_line(epochs=3, callback=lambda history: answer)[1].epochs == epochs
