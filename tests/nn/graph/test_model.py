"""Graphs with the library's layers, and through training and checkpoints."""

import threading

import numpy as np
import pytest

import fusile as fs
from fusile import nn

KEY = fs.random.key(0)
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 24, 4)).astype(np.float32)
TARGETS = (A - B).sum(axis=1, keepdims=True), (A[:, 0] > 0).astype(int)
LOSSES = nn.mse, nn.cross_entropy


def twins(seed=0, classes=2):
    builder = nn.GraphBuilder(seed=seed)
    shared = builder.layer(nn.Dense(6, "tanh"))
    left, right = (builder.apply(shared, builder.input((None, 4))) for _ in range(2))
    gap = builder.add(nn.Subtract(), [left, right])
    return builder.build([builder.add(nn.Dense(1), gap), builder.add(nn.Dense(classes), left)])


def fit(model, data=((A, B), TARGETS), **options):
    return nn.fit(model, data, **{"loss": LOSSES, "optimizer": fs.optim.SGD(0.1), "progress": False} | options)


def bits(model):
    return {path: np.asarray(array).tobytes() for path, array in nn.arrays(model).items()}


def test_a_residual_network_of_free_size():
    builder = nn.GraphBuilder()
    x = builder.input((None, 2, None, None))
    h = builder.add(nn.BatchNorm(2), builder.add(nn.Conv2d(2, 2, 3, padding=1, key=KEY), x))
    pooled = builder.add(nn.MaxPool2d(2), builder.add(nn.Add(), [x, builder.add(nn.relu, h)]))
    logits = builder.add(nn.Dense(5), builder.add(lambda x: x.mean(axis=(2, 3)), pooled))
    graph = builder.build([pooled, logits])
    assert graph.output_shapes == ((None, 2, None, None), (None, 5))
    assert [y.shape for y in graph(np.ones((3, 2, 6, 4), np.float32))] == [(3, 2, 3, 2), (3, 5)]
    assert f"Trainable: {38 + 4 + 15}\n" in graph.summary() and "Not trainable: 0" not in graph.summary()
    with pytest.raises(fs.Error, match=r"layer 7 \(Conv2d\) on \(None, 2, None, None\).\n.*3 .*channels"):
        builder.build([logits, builder.add(nn.Conv2d(3, 2, 1, key=KEY), pooled)])


def test_tokens_and_a_context():
    builder = nn.GraphBuilder()
    words = builder.add(nn.Embedding(9, 8, key=KEY), builder.input((None, None), int))
    attention = nn.MultiHeadAttention(8, 2, context_width=4, key=KEY)
    graph = builder.build(builder.add(attention, [words, builder.input((None, None, 4))]))
    tokens, context = np.array([[1, 2, 8]]), A[None, :5]
    assert graph.output_shapes == ((None, None, 8),)
    np.testing.assert_array_equal(graph((tokens, context)), attention(graph.layers[0](tokens), context))


def test_each_call_of_a_shared_layer_has_its_own_key_and_advances_its_statistics():
    builder = nn.GraphBuilder()
    x, norm, dropout = builder.input((None, 4)), builder.layer(nn.BatchNorm(4)), builder.layer(nn.Dropout(0.5))
    graph = builder.build([builder.apply(dropout, builder.apply(norm, x)) for _ in range(2)])
    (first, second), after = fs.jit(nn.apply)(graph, A, key=KEY)
    assert ((first == 0) != (second == 0)).any()
    np.testing.assert_allclose(after.layers[0].running_mean, 0.19 * A.mean(axis=0), rtol=1e-4)


def test_a_chain_trains_to_the_bits_of_its_sequential():
    builder = nn.GraphBuilder(seed=3)
    node = builder.input((None, 4))
    for layer in (nn.Dense(8, "relu"), nn.Dropout(0.3), nn.BatchNorm(8), np.tanh, nn.Dropout(0.1), nn.Dense(1)):
        node = builder.add(layer, node)
    graph = builder.build(node)
    options = {"loss": nn.mse, "optimizer": fs.optim.AdamW(0.01), "epochs": 3, "batch_size": 8, "seed": 5}
    (first, history), (second, other) = (
        fit(m, (A, TARGETS[0]), **options) for m in (graph, nn.Sequential(graph.layers))
    )
    assert bits(first) == bits(second) != bits(graph) and history["loss"] == other["loss"]


def test_a_full_batch_is_one_update_from_the_weighted_losses():
    graph = twins()

    def total(graph):
        gap, logits = graph((A, B))
        return 0.5 * nn.mse(gap, TARGETS[0]) + 2 * nn.cross_entropy(logits, TARGETS[1])

    value, gradient = fs.value_and_grad(total)(graph)
    trained, history = fit(graph, batch_size=None, loss_weights=(0.5, 2))
    trainer = nn.Trainer(graph, loss=LOSSES, optimizer=fs.optim.SGD(0.1), loss_weights=(0.5, 2))
    trainer.step((A, B), TARGETS)
    np.testing.assert_allclose(history["loss"], [value], rtol=1e-5)
    for path, weight in nn.arrays(graph).items():
        for model in (trained, trainer.model):
            np.testing.assert_allclose(nn.arrays(model)[path], weight - 0.1 * nn.arrays(gradient)[path], atol=1e-6)


def test_one_loss_serves_all_outputs_and_batches_are_reshuffled():
    graph, data = twins(classes=1), ([A, B], [TARGETS[0], A[:, :1]])
    _, history = fit(graph, data, loss=nn.mse, optimizer=fs.optim.SGD(0), epochs=2, batch_size=8)
    np.testing.assert_allclose(history["loss"], sum(map(nn.mse, graph(data[0]), data[1])), rtol=1e-5)
    assert len(set(history.step_losses)) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": [nn.mse] * 3}, "2 outputs, but `loss` has 3"),
        ({"loss_weights": [1]}, "loss_weights"),
        ({"loss_weights": [1, np.nan]}, "finite"),
        ({"loss_weights": [np.inf, 1]}, "finite"),
        ({"batch_size": 0}, "batch_size"),
        ({"data": (A, TARGETS)}, "takes 2 inputs"),
        ({"data": ((A, B), TARGETS[:1])}, "2 outputs"),
        ({"data": ((A, B), TARGETS[0]), "loss": nn.mse}, "2 outputs"),
        ({"data": ((A, B[:20]), TARGETS)}, "20"),
        ({"data": ((A, B), (TARGETS[0], TARGETS[1][:20]))}, "20"),
    ],
)
def test_training_refuses(options, message):
    with pytest.raises(fs.Error, match=message):
        fit(twins(), **options)


def test_prediction_and_evaluation_change_nothing_from_any_thread():
    builder = nn.GraphBuilder()
    h = builder.add(nn.Concatenate(), [builder.input((None, 4)), builder.input((None, 4))])
    graph = builder.build(builder.add(nn.Dense(1), builder.add(nn.Dropout(0.5), builder.add(nn.BatchNorm(8), h))))
    before, results, barrier = bits(graph), [], threading.Barrier(4)

    def work():
        barrier.wait()
        for _ in range(3):
            results.append((nn.predict(graph, (A, B)), nn.evaluate(graph, ((A, B), TARGETS[0]), loss=nn.mse)["loss"]))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 12 and bits(graph) == before
    for prediction, loss in results:
        np.testing.assert_allclose(prediction, graph((A, B)), atol=1e-6)
        np.testing.assert_allclose(loss, nn.mse(graph((A, B)), TARGETS[0]), rtol=1e-5)


def test_saving_and_loading(tmp_path):
    graph, path = twins(), tmp_path / "graph.safetensors"
    nn.save(graph, path)
    assert bits(nn.load(twins(seed=1), path)) == bits(graph) != bits(twins(seed=1))
    wider = twins(seed=1, classes=3)
    with pytest.raises(fs.Error, match=r"3\.kernel"):
        nn.load(wider, path)
    loaded, report = nn.load_partial(wider, path)
    assert set(report.loaded) == {"0.kernel", "0.bias", "2.kernel", "2.bias"}
    assert set(report.mismatched) == {"3.kernel", "3.bias"}
    assert bits(loaded) == bits(wider) | {name: bits(graph)[name] for name in report.loaded}


def test_dense_gives_its_key_to_its_activation():
    layer = nn.Dense(5, nn.Dropout(0.5), in_features=4, key=KEY)
    np.testing.assert_array_equal(layer(A, key=KEY), nn.dropout(layer(A), 0.5, KEY))


def test_inputs_that_are_declared_as_in_keras_get_a_hint():
    builder = nn.GraphBuilder()
    with pytest.raises(fs.Error, match=r"input\(\(None, 4\)\)"):
        builder.build(builder.add(nn.Dense(1), builder.input((4,))))(A)
    builder = nn.GraphBuilder()
    with pytest.raises(fs.Error, match="dtype=int"):
        builder.build(builder.add(nn.Embedding(5, 2, key=KEY), builder.input((None, 4))))
