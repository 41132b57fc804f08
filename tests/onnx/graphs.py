"""Small models in ONNX's text format, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import fusile as fs


def parsed(text, opset=18, **initializers):
    """A model from its graph, which any functions follow. These are in the domain `local`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in initializers.items())
    return model


def loaded(text, opset=18, **initializers):
    return fs.onnx.load(parsed(text, opset, **initializers))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def check(proto, *calls, target="cpu"):
    """Each call's inputs give ONNX Runtime's outputs, compiled and in eager mode. It returns the loaded model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, model = (
        onnxruntime.InferenceSession(proto.SerializeToString(), options),
        fs.onnx.load(proto, target=target),
    )
    for inputs in calls:
        inputs = [x if isinstance(x, list) else np.asarray(x) for x in inputs]
        expected = session.run(None, dict(zip((value.name for value in proto.graph.input), inputs)))
        assert_equal(model(*inputs), expected)
        with fs.eager():
            assert_equal(model(*inputs), expected)
    return model
