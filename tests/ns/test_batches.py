"""Batches other than the one that a file declares."""

import numpy as np
import pytest

import fusile as fs
import fusile.ns

X = np.linspace(-1, 1, 20, dtype=np.float32).reshape(5, 4)


def load(folder, input, result, train=""):
    (path := folder / "net.ns").write_text(f"""network Net {{
        input: Tensor[{input}]
        layer a = Dense(in: 4, out: 4)
        layer thin = Dropout(rate: 0.5)
        layer mix = MoE(d_model: 4, experts: 3)
        forward(x) {{ return {result} }}
        {train}
    }}""")
    return fusile.ns.load(path)


@pytest.mark.parametrize("result", ["x -> a", "2 * x @ transpose(a) + x", "slice(concat(x, softmax(x), 1), 1, 2, 6)"])
def test_fixed_rows_run_on_any_number(tmp_path, result):
    expected = load(tmp_path, "Dynamic, 4", result)(X)
    np.testing.assert_array_equal(load(tmp_path, "4, 4", result)(X), expected)


@pytest.mark.parametrize("result", ["x + a", "a @ x", "transpose(x)", "index(x, 0, -1)", "reshape(x, 2, 8)"])
def test_rows_that_matter_stay_fixed(tmp_path, result):
    with pytest.raises(fs.Error, match=r"is a Tensor\[4, 4\]"):
        load(tmp_path, "4, 4", result)(X)


def test_the_features_of_one_row_are_mapped_over_a_batch(tmp_path):
    model = load(tmp_path, "4", "softmax(x -> a -> mix) -> thin")
    np.testing.assert_allclose(model(X), [model(row) for row in X], rtol=1e-5)
    assert len(np.unique(model(X, key=fs.random.key(0)) == 0, axis=0)) > 1


@pytest.mark.parametrize("input", ["4", "1, 4"])
def test_train_declares_a_batch_of_its_own(tmp_path, input):
    model = load(
        tmp_path, input, "x -> a", "train(x: Tensor[8, 4], y: Tensor[8, 4]) { return cross_entropy(x @ a, y) }"
    )
    labels = np.eye(4, dtype=np.float32)[[0, 1, 2, 3, 0]]
    np.testing.assert_allclose(model.loss(X, labels), fs.nn.cross_entropy(X @ model.weights["a_w"], labels), rtol=1e-6)


@pytest.mark.parametrize(("loss", "labels"), [("forward(x), y", abs(X[:, :2])), ("x @ a, y", abs(X))])
def test_untyped_labels_have_the_type_that_fits(tmp_path, loss, labels):
    model = load(tmp_path, "Dynamic, 4", "slice(x -> a, 1, 0, 2)", f"train(x, y) {{ return cross_entropy({loss}) }}")
    logits = (X @ model.weights["a_w"])[:, : labels.shape[1]]
    np.testing.assert_allclose(model.loss(X, labels), fs.nn.cross_entropy(logits, labels), rtol=1e-5, atol=1e-6)
