import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile.data import Standardizer, split

X = np.random.default_rng(0).normal([5, -300, 0], [2, 50, 1e-3], (40, 3)).astype(np.float32)


def test_split_deals_every_row_once_and_keeps_rows_together():
    rows = np.arange(10)
    train, test = split(({"a": rows, "b": np.stack([rows, -rows], 1)}, rows * 2, None), 0.3)
    assert test[0]["a"].tolist() == [5, 2, 7]
    assert sorted([*train[0]["a"], *test[0]["a"]]) == rows.tolist()
    for x, y, nothing in (train, test):
        assert nothing is None and (x["b"][:, 1] == -x["a"]).all() and (y == 2 * x["a"]).all()
    assert split(rows, 0.3, seed=1)[1].tolist() != test[0]["a"].tolist()


@pytest.mark.parametrize("fraction", [0.1, 0.25, 0.5, 0.9])
def test_a_stratified_split_gives_each_class_its_share(fraction):
    sizes = np.array([61, 30, 7, 1, 1])
    y = np.repeat(np.arange(5), sizes)
    for seed in range(5):
        train, test = split(y, fraction, stratify=np.array(list("abcde"))[y], seed=seed)
        assert len(test) == round(100 * fraction) == 100 - len(train)
        assert (abs(np.bincount(test, minlength=5) - sizes * fraction) < 1).all()
        assert (np.diff(test) < 0).any()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: split((X, X[1:])), "`data.0` has 40, `data.1` has 39"),
        (lambda: split([1, 2, 3]), "np.asarray"),
        (lambda: split(()), "given none"),
        (lambda: split(X, 0.001), "no test rows"),
        (lambda: split(X, 1), "no training rows"),
        (lambda: split(X, 20), "test_fraction"),
        (lambda: split(X, X), "test_fraction"),
        (lambda: split(X, stratify=True), "stratify=y"),
        (lambda: split(X, stratify=X[:, 0]), "fractions"),
        (lambda: Standardizer((X, X)), "one array"),
        (lambda: Standardizer(X[:0]), "no statistics"),
        (lambda: Standardizer(X, axis=1), "`axis`"),
        (lambda: Standardizer(X, axis=(0, 2)), "`axis`"),
        (lambda: Standardizer(X, dtype=int), "`dtype`"),
        (lambda: Standardizer(np.array([[1], [np.nan]])), r"x\[1, 0\] is nan"),
        (lambda: Standardizer(np.array([1e300, 0])), "too large"),
        (lambda: fs.nn.Sequential(Standardizer(X))(X[:, :1]), r"at `0` takes the shape \(\.\.\., 3\)"),
        (lambda: Standardizer(X[:, :1])(X[:, 0]), r"has the shape \(40,\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(fs.Error, match=message):
        call()


def test_other_data_gets_the_training_statistics(target):
    scale = Standardizer(X[:30])
    expected = (X[30:] - X[:30].mean(0, float)) / X[:30].std(0, float)
    for call in (scale, fs.jit(scale), fs.jit(scale, dynamic={"x": {0: "B"}}), fs.vmap(scale)):
        np.testing.assert_allclose(call(X[30:]), expected.astype(np.float32), atol=1e-5, strict=True)
    np.testing.assert_allclose(fs.jit(scale.inverse)(scale(X)), X, rtol=1e-5)
    np.testing.assert_allclose(fs.grad(lambda x: scale(x).sum())(X[0]), 1 / scale.std, rtol=1e-6)


def test_a_constant_column_becomes_zeros():
    x = np.full((7, 3), [0.1, 0, 1e9 / 3])
    scale = Standardizer(x, dtype=np.float64)
    assert not scale(x).any() and (scale.std == 1).all()


def test_channels_of_images_of_any_size():
    images = np.random.default_rng(0).integers(0, 256, (5, 3, 4, 4), np.uint8)
    scale = Standardizer(images, axis=(0, 2, 3))
    y = scale(images)
    assert y.dtype == np.float32 and scale(images[:, :, :2]).shape == (5, 3, 2, 4)
    np.testing.assert_allclose([y.mean((0, 2, 3)), y.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_floats_keep_their_dtype(dtype):
    assert Standardizer(X[:, 0])(X[:, 0].astype(dtype)).dtype == dtype


def test_it_is_saved_and_never_trained(tmp_path):
    def model(x):
        return fs.nn.Sequential(Standardizer(x), fs.nn.Linear(3, 2, key=fs.random.key(0)))

    assert set(fs.nn.parameters(model(X))) == {"1.weight", "1.bias"}
    fs.nn.save(model(X), tmp_path / "model.safetensors")
    loaded = fs.nn.load(model(np.zeros((1, 3))), tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded(X), model(X)(X))
