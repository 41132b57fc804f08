import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile.nn import checkpoints
from tests.nn.training.models import X, Y, batches, bits, centred, fit_line, line

VERSION_1 = Path(__file__).with_name("run_v1.safetensors")
"""`run` below, with its checkpoint after step 3, in the middle of its second epoch."""


def run(data=(X, Y), **options):
    usual = {"optimizer": fs.optim.Adam(0.05), "batch_size": 11, "epochs": 3, "validation": (X[:11], Y[:11]), "seed": 7}
    return fit_line(data, centred(), **{**usual, **options})


def interrupted(monkeypatch, path, writes, **options):
    write, done = checkpoints.write, []

    def write_some(*arguments):
        if len(done) == writes:
            raise KeyboardInterrupt
        done.append(write(*arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "write", write_some)
        run(checkpoint=path, checkpoint_every=1, **options)


def record(history):
    return bits(history.state), dict(history), history.step_losses.tolist()


@pytest.mark.parametrize("data", [(X, Y), batches(11)], ids=["arrays", "batches"])
@pytest.mark.parametrize("writes", range(7))
def test_a_run_resumes_to_the_same_bits_from_anywhere(data, writes, tmp_path, monkeypatch):
    interrupted(monkeypatch, tmp_path / "run", writes, data=data)
    assert record(run(data, checkpoint=tmp_path / "run", resume=True)[1]) == record(run(data)[1])


def test_a_finished_run_goes_on_and_its_file_is_a_model(tmp_path):
    model, history = run(checkpoint=tmp_path / "run", epochs=2)
    assert bits(nn.load(centred(), tmp_path / "run")) == bits(model)
    assert record(run(checkpoint=tmp_path / "run", resume=True, epochs=2)[1]) == record(history)
    assert record(run(checkpoint=tmp_path / "run", resume=True)[1]) == record(run()[1])


def test_the_loss_scale_resumes(tmp_path, monkeypatch):
    options = {"precision": "float16", "validation": None}
    interrupted(monkeypatch, tmp_path / "run", 4, **options)
    _, history = run(checkpoint=tmp_path / "run", resume=True, **options)
    assert record(history) == record(run(**options)[1]) and history.state.loss_scale.value < 65536


def test_version_1_resumes(tmp_path):
    model, history = run(checkpoint=shutil.copy(VERSION_1, tmp_path), resume=True)
    expected, whole = run()
    np.testing.assert_allclose(model.w, expected.w, rtol=1e-5)
    np.testing.assert_allclose(list(history.values()), list(whole.values()), rtol=1e-5)
    assert history.step_losses[:3].tolist() == checkpoints.read(VERSION_1)[0]["_training.step_losses"].tolist()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"seed": 8}, "seed: 7 then, 8 now"),
        ({"batch_size": 4}, "batch_size: 11 then, 4 now"),
        ({"data": (X[1:], Y[1:])}, "number of samples: 22 then, 21 now"),
        ({"shuffle": False}, "shuffle: True then, False now"),
        ({"optimizer": fs.optim.Adam(0.1)}, "optimizer.lr: 0.05 then, 0.1 now"),
        ({"optimizer": fs.optim.AdamW(0.05)}, "optimizer: Adam then, AdamW now"),
        ({"precision": "bfloat16"}, "precision: None then"),
        ({"validation": None}, "history: loss, val_loss then, loss now"),
        ({"epochs": 1}, "has reached epoch 2, but `epochs` is 1"),
    ],
)
def test_other_settings_are_refused(options, message, tmp_path):
    path = Path(shutil.copy(VERSION_1, tmp_path))
    with pytest.raises(fs.Error, match=message):
        run(checkpoint=path, resume=True, **options)
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_other_files_are_refused(tmp_path):
    path, (held, metadata) = tmp_path / "run", checkpoints.read(VERSION_1)
    for write, message in [
        (lambda: nn.save(centred(), path), "no training run"),
        (lambda: path.write_bytes(VERSION_1.read_bytes()[:-9]), "truncated"),
        (lambda: checkpoints.write(path, held, {"training": json.dumps({"version": 2})}), "version 2"),
        (lambda: checkpoints.write(path, held, {"training": "{"}), "damaged"),
        (lambda: checkpoints.write(path, {**held, "w": held["w"][1:]}, metadata), "does not match the model"),
    ]:
        write()
        with pytest.raises(fs.Error, match=message):
            run(checkpoint=path, resume=True)


def test_nan_leaves_the_last_checkpoint_whole(tmp_path):
    def data(epoch):
        return [(x, y * np.nan if epoch and n else y) for n, (x, y) in enumerate(batches())]

    with pytest.raises(fs.Error, match="The loss is nan at step 5, in epoch 2"):
        fit_line(data, epochs=3, checkpoint=tmp_path / "run")
    assert bits(nn.load(line(), tmp_path / "run")) == bits(fit_line(batches())[0])


def test_weights_that_overflow_are_neither_saved_nor_returned(tmp_path):
    for options in ({}, {"checkpoint": tmp_path / "run"}):
        with pytest.raises(fs.Error, match="`w` holds NaN or infinity after step 1, in epoch 1"):
            fit_line((X[:8], 1e10 * Y[:8]), optimizer=fs.optim.SGD(1e38), **options)
    assert not list(tmp_path.iterdir())


def test_a_new_run_does_not_overwrite_a_checkpoint(tmp_path):
    path = Path(shutil.copy(VERSION_1, tmp_path))
    with pytest.raises(FileExistsError, match="would overwrite it.\nFix: pass resume=True") as raised:
        run(checkpoint=path)
    assert isinstance(raised.value, fs.Error) and path.read_bytes() == VERSION_1.read_bytes()
    path.write_bytes(b"")  # As tempfile makes one.
    model, _ = run(checkpoint=path)
    assert bits(nn.load(centred(), path)) == bits(model)


def test_the_stored_settings_have_public_names_alone(tmp_path):
    rate = fs.optim.warmup_schedule(fs.optim.cosine_schedule(0.5, 9), 2)
    fit_line(batches(), optimizer=fs.optim.Lion(rate), checkpoint=tmp_path / "run")
    assert json.loads(nn.load_metadata(tmp_path / "run")["training"])["settings"] == {
        "seed": 0,
        "number of ranks that yield batches": 1,
        "number of batches": 3,
        "precision": None,
        "history": "loss",
        "arrays that train": "1 (checksum 1c630b12)",
        "optimizer": "Lion",
        "optimizer.lr": "warmup_schedule",
        "optimizer.lr.schedule": "cosine_schedule",
        "optimizer.lr.schedule.start": "0.5",
        "optimizer.lr.schedule.steps": "9",
        "optimizer.lr.schedule.end": "0",
        "optimizer.lr.steps": "2",
        "optimizer.lr.start": "0",
        "optimizer.weight_decay": "0",
        "optimizer.decay_mask": "None",
        "optimizer.betas": "2 items",
        "optimizer.betas.0": "0.9",
        "optimizer.betas.1": "0.99",
    }
