import os
import pickle
import stat
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import fusile as fs
from fusile import nn
from fusile.nn import checkpoints
from tests.backends.triton.simulated import VENDORS, simulated

INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
W = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def network(seed):
    first, second = fs.random.split(fs.random.key(seed))
    return nn.Sequential(nn.Linear(3, 4, key=first), np.tanh, nn.Linear(4, 2, key=second))


def assert_same(ours, theirs):
    assert fs.tree.structure(ours) == fs.tree.structure(theirs)
    for a, b in zip(fs.tree.leaves(ours), fs.tree.leaves(theirs)):
        assert type(a) is type(b)
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_a_model_comes_back(path):
    nn.save(network(0), str(path), metadata={"note": "é"})
    assert_same(nn.load(nn.freeze(network(1), "0"), path), nn.freeze(network(0), "0"))
    assert nn.load_metadata(path) == {"note": "é"}
    with safetensors.safe_open(path, "np") as file:
        assert set(file.keys()) == {"0.weight", "0.bias", "2.weight", "2.bias"}
        assert file.metadata()["fusile.checkpoint_version"] == "1"


@pytest.mark.parametrize("dtype", [bool, *INTEGERS, "f2", ml_dtypes.bfloat16, "f4", "f8", "c8"])
def test_every_dtype_and_layout(path, dtype):
    x = W.astype(dtype)
    tree = [x, x.T, x[::-1, ::2], np.broadcast_to(x[1], (4, 3)), x[:0], x[1, 1, ...], x[1, 1]]
    nn.save(tree, path)
    assert_same(nn.load([*map(np.zeros_like, tree[:-1]), x[0, 0]], path), tree)


def test_unusual_leaves(path):
    tree = {"special": np.array([np.nan, -0.0, -np.inf]), "numbers": [1, 2.5, True], "static": ("text", None)}
    nn.save(tree, path)
    assert_same(nn.load({**tree, "special": np.ones(3), "numbers": [0, 0.0, False]}, path), tree)
    nn.save(W.astype(">f4"), path)
    assert_same(nn.load(0 * W, path), W)
    nn.save({}, path)
    assert nn.load({}, path) == {}


def test_loaded_arrays_are_the_callers(path):
    nn.save({"a": W, "b": W}, path)
    before, loaded = path.read_bytes(), nn.load({"a": W, "b": W}, path)
    loaded["a"] += 1
    assert path.read_bytes() == before
    path.write_bytes(b"")
    assert_same(loaded, {"a": W + 1, "b": W})


def test_device_arrays_stay_on_their_device(path):
    with simulated(VENDORS[0], compiles=False):
        nn.save(fs.to_device([W, np.float32(2)]), path)
        like = fs.to_device([0 * W, np.float32(0)])
        assert_same(nn.load(like, path), fs.to_device([W, np.float32(2)]))


def test_version_1_still_loads():
    file = Path(__file__).with_name("checkpoint_v1.safetensors")
    expected = {"layers": [{"weight": W, "bias": W[1].astype(ml_dtypes.bfloat16)}], "count": np.array(7)}
    assert_same(nn.load(fs.tree.map(np.zeros_like, expected), file), expected)
    assert nn.load_metadata(file) == {"note": "version 1"}


def test_pytorch_and_fusile_read_each_others_files(path):
    import torch
    from safetensors.torch import load_file, save_file

    torch.set_num_threads(1)
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    save_file(theirs.bfloat16().state_dict(), path)
    np.testing.assert_allclose(nn.load(network(0), path)(W), theirs.float()(torch.tensor(W)).detach(), atol=1e-6)
    nn.save(network(0), path)
    theirs.load_state_dict(load_file(path))
    np.testing.assert_allclose(network(0)(W), theirs(torch.tensor(W)).detach(), atol=1e-6)


def test_every_fault_is_listed_and_the_rest_can_be_taken(path):
    nn.save({"fits": W, "shape": W, "kind": W, "large": 1e5 * W, "negative": np.array(-1), "extra": W}, path)
    model = {"fits": 0 * W, "shape": W.T, "kind": W.astype(int), "large": W.astype("f2"), "negative": np.uint8(0)}
    model |= {"absent": W}
    faults = [
        "`absent` is missing from the file",
        "`extra` is not in the model",
        "`kind` is float32[2, 3] in the file, but int64[2, 3] in the model",
        "`large` is float32[2, 3] in the file, but float16[2, 3] in the model, and has values beyond that range",
        "`negative` is int64[] in the file, but uint8[] in the model, and has values beyond that range",
        "`shape` is float32[2, 3] in the file, but float32[3, 2] in the model",
    ]
    with pytest.raises(fs.Error, match="model.safetensors does not match") as raised:
        nn.load(model, path)
    assert str(raised.value).splitlines()[1:-1] == [f"  {fault}" for fault in faults] and not model["fits"].any()
    loaded, report = nn.load_partial(model, path)
    assert_same(loaded, {**model, "fits": W})
    assert (report.loaded, report.missing, report.unexpected) == (("fits",), ("absent",), ("extra",))
    assert list(report.mismatched) == ["kind", "large", "negative", "shape"] and faults[-1] in str(report)


def test_arrays_take_the_models_dtype(path):
    saved = [np.array([1 / 3, np.inf, np.nan]), W.astype(ml_dtypes.bfloat16), np.arange(3)]
    expected = [saved[0].astype("f4"), W.astype("f2"), np.arange(3, dtype="u1")]
    nn.save(saved, path)
    assert_same(nn.load(fs.tree.map(np.zeros_like, expected), path), expected)


def test_a_trainers_arrays_are_ignored(path):
    checkpoints.write(path, {"w": W, "_training.step": np.array(3)}, {})
    assert_same(nn.load({"w": 0 * W}, path), {"w": W})
    assert checkpoints.read(path)[0]["_training.step"] == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:5], "truncated"),
        (lambda whole: whole[:30], "truncated"),
        (lambda whole: whole[:-1], "truncated"),
        (lambda whole: whole + b"more", "damaged"),
        (lambda whole: b"x,y\n1,2\n" * 9, "not a safetensors file"),
        (lambda whole: pickle.dumps(W), "zip archive or a pickle"),
        (lambda whole: whole.replace(b'version":"1"', b'version":"2"'), "format version 2.*\nFix: upgrade"),
        (lambda whole: safetensors.numpy.save({"w": W.astype(ml_dtypes.float8_e5m2)}), "`w` .* is F8_E5M2"),
    ],
)
def test_a_bad_file_is_explained(path, spoil, message):
    nn.save({"w": W}, path)
    path.write_bytes(spoil(path.read_bytes()))
    for load in (nn.load, nn.load_partial):
        with pytest.raises(fs.Error, match=message) as raised:
            load({"w": W}, path)
        assert str(path) in str(raised.value)


def test_a_bad_path_is_explained(path):
    for act in (nn.load, nn.save):
        with pytest.raises(fs.Error, match="is a folder"):
            act(W, path.parent)
        with pytest.raises(FileNotFoundError, match="model.safetensors") as raised:
            act(W, path / "deeper")
        assert isinstance(raised.value, fs.Error)
        with pytest.raises(fs.Error, match="path"):
            act(path, network(0))
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("model", "metadata", "message"),
    [
        ({"z": W.astype(complex)}, None, "`z` is of the type complex128"),
        ({"thing": object()}, None, "`thing` is of the type object"),
        ({"_training": [W]}, None, "`_training.0` cannot be saved"),
        ({"__metadata__": W}, None, "`__metadata__` cannot be saved"),
        (W, {"epoch": 3}, "strings to strings"),
        (W, {"fusile.checkpoint_version": "2"}, "reserved"),
    ],
)
def test_what_cannot_be_saved(path, model, metadata, message):
    with pytest.raises(fs.Error, match=message):
        nn.save(model, path, metadata=metadata)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=repr)
@pytest.mark.parametrize("step", ["safetensors.numpy.save_file", "os.fsync", "os.replace"])
def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch, step, failure):
    def fail(*arguments):
        raise failure

    nn.save(W, path)
    with monkeypatch.context() as patch, pytest.raises(type(failure), match=getattr(failure, "strerror", None)):
        patch.setattr(step, fail)
        nn.save(W + 1, path)
    assert os.listdir(path.parent) == [path.name]
    assert_same(nn.load(0 * W, path), W)


def test_permissions_and_links_are_kept(path):
    link, ordinary = path.with_name("latest"), path.with_name("ordinary")
    link.symlink_to(path.name)
    ordinary.touch()
    nn.save(W, link)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    nn.save(W + 1, link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert_same(nn.load(W, path), W + 1)
