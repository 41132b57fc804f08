"""Products and network layers against ONNX Runtime, where the onnx package's own cases are narrow."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import fusile as fs

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def array(values, dtype=np.float32):
    return np.array(values, dtype)


def ints(*values):
    return array(values, np.int64)


def uniform(shape, low, high, dtype=np.float32):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(dtype)


class Node:
    """A model of one node. An input that is a shape is random, and its sizes that are strings are symbols."""

    def __init__(self, op, *inputs, opset=22, outputs=1, **attributes):
        self.op, self.inputs, self.opset, self.outputs, self.attributes = op, inputs, opset, outputs, attributes

    def __repr__(self):
        return f"{self.op}-{self.opset}({', '.join(f'{name}={value}' for name, value in self.attributes.items())})"

    def model(self, dtype=np.float32):
        helper, names = onnx.helper, ["" if given is None else f"x{n}" for n, given in enumerate(self.inputs)]
        pairs, results = list(zip(names, self.inputs)), [f"y{n}" for n in range(self.outputs)]
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            [helper.make_node(self.op, names, results, **self.attributes)],
            self.op,
            [helper.make_tensor_value_info(name, code, given) for name, given in pairs if isinstance(given, tuple)],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [onnx.numpy_helper.from_array(given, name) for name, given in pairs if isinstance(given, np.ndarray)],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def arguments(self, growth=0):
        sizes, rng = {"N": 2 + growth, "T": 9 + growth, "S": 12 + 3 * growth}, np.random.default_rng(growth)
        shapes = [[sizes.get(size, size) for size in given] for given in self.inputs if isinstance(given, tuple)]
        return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_like_runtime(model, ours, calls):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for arguments in calls:
        expected = session.run(None, {given.name: value for given, value in zip(session.get_inputs(), arguments)})
        for result, wanted in zip(ours(*arguments), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=2e-5, strict=True)


def products():
    a, b = uniform((2, 5, 7), 0, 255, np.uint8), uniform((7, 3), -60, 60, np.int8)
    zero, zeros, scales = array(120, np.uint8), array([1, -2, 3], np.int8), array([0.01, 0.02, 0.003])
    yield Node("MatMul", ("N", 1, "T", 4), (3, 4, 5))
    yield Node("MatMul", (4,), ("N", 4, 5), opset=9)
    yield Node("Gemm", (4, "N"), (5, 4), ("N", 1), transA=1, transB=1, alpha=0.5, beta=2.0, opset=7)
    yield Node("Gemm", ("N", 4), (4, 5), array(np.nan), beta=0.0)
    yield Node("MatMulInteger", a, b, zero, zeros)
    yield Node("QLinearMatMul", a, array(0.1), zero, b, scales, zeros, array(0.13), zero)


def convolutions():
    x, w = uniform((2, 4, 6, 5), 0, 255, np.uint8), uniform((6, 2, 3, 2), -60, 60, np.int8)
    zero, scales, bias = array(120, np.uint8), uniform((6,), 0.01, 0.02), uniform((6,), -999, 999, np.int32)
    yield Node("Conv", ("N", 4, "T", "S"), (6, 2, 3, 2), (6,), group=2, pads=[0, 1, 2, 3], dilations=[2, 1], opset=7)
    yield Node("Conv", ("N", 3, "T"), (3, 1, 4), group=3, auto_pad="VALID", strides=[3])
    yield Node("Conv", ("N", 2, 4, "T", 5), (3, 2, 2, 3, 1), pads=[1, 0, 0, 0, 1, 2], strides=[1, 2, 2])
    for auto_pad in "SAME_UPPER", "SAME_LOWER":
        yield Node("Conv", ("N", 2, "T", "S"), (3, 2, 4, 2), auto_pad=auto_pad, strides=[2, 3])
        yield Node("ConvTranspose", ("N", 2, "T", 4), (2, 3, 3, 2), auto_pad=auto_pad, strides=[2, 3])
        yield Node("ConvTranspose", (1, 2, 5), (2, 3, 4), auto_pad=auto_pad, strides=[2], output_shape=[9])
    options = {"group": 2, "strides": [3, 2], "pads": [1, 0, 2, 1], "output_padding": [2, 1], "dilations": [2, 1]}
    yield Node("ConvTranspose", ("N", 4, "T", 3), (4, 3, 3, 2), (6,), **options)
    yield Node("ConvTranspose", ("N", 2, 3, 2, 4), (2, 1, 2, 3, 1), strides=[2, 1, 2], opset=9)
    yield Node("ConvInteger", x, w.view(np.uint8), zero, zero, group=2, pads=[1, 1, 1, 1])
    quantised = x, array(0.1), zero, w, scales, np.zeros(6, np.int8), array(0.21), zero, bias
    yield Node("QLinearConv", *quantised, group=2, auto_pad="SAME_UPPER", strides=[2, 1])
    options = {"group": 2, "offset_group": 2, "pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2]}
    yield Node("DeformConv", ("N", 4, 6, 5), (6, 2, 3, 2), ("N", 24, 3, 3), (6,), ("N", 12, 3, 3), **options)
    yield Node("Col2Im", ("N", 12, 9), ints(6, 5), ints(3, 2), pads=[1, 0, 1, 0], strides=[2, 1], dilations=[1, 2])


def pools():
    image = ("N", 2, "T", "S")
    for ceil_mode, pads in itertools.product((0, 1), ([0, 0, 0, 0], [1, 0, 2, 1])):
        options = {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": ceil_mode, "pads": pads}
        yield Node("MaxPool", image, outputs=2, storage_order=ceil_mode, dilations=[1, 2], **options)
        yield Node("AveragePool", image, dilations=[2, 1], **options)
        yield Node("AveragePool", image, count_include_pad=1, **options)
        yield Node("LpPool", image, p=3, **options)
    for auto_pad, ceil_mode in itertools.product(("SAME_UPPER", "SAME_LOWER", "VALID"), (0, 1)):
        options = {"kernel_shape": [4, 3], "strides": [2, 1], "auto_pad": auto_pad, "ceil_mode": ceil_mode}
        yield Node("MaxPool", image, **options)
        yield Node("AveragePool", image, count_include_pad=ceil_mode, **options)
    yield Node("MaxPool", np.zeros((1, 2, 3, 4, 3), np.float32), outputs=2, kernel_shape=[2, 3, 2], pads=[1] * 6)
    yield Node("MaxPool", uniform((1, 2, 7), -99, 0, np.int8), kernel_shape=[3], pads=[1, 1], opset=12)
    yield Node("AveragePool", ("N", 2, "T"), kernel_shape=[3], pads=[2, 1], opset=7)
    yield Node("MaxUnpool", (1, 2, 2), ints(0, 3, 5, 6).reshape(1, 2, 2), kernel_shape=[2], strides=[2])
    for op in "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool":
        yield Node(op, ("N", 2, "T", 3), opset=13)


def normalizations():
    image, variance = ("N", 4, "T", 3), uniform((4,), 0.5, 2)
    yield Node("BatchNormalization", image, (4,), (4,), (4,), variance, opset=9)
    yield Node("BatchNormalization", ("N", 4), (4,), (4,), (4,), variance, training_mode=1, outputs=3, momentum=0.7)
    yield Node("BatchNormalization", ("N", 4, 3), (4, 3), (4, 3), (4, 3), uniform((4, 3), 1, 2), spatial=0, opset=7)
    yield Node("InstanceNormalization", image, (4,), (4,), epsilon=0.1, opset=7)
    yield Node("GroupNormalization", image, (4,), (4,), num_groups=2)
    yield Node("LayerNormalization", ("N", "T", 4, 3), (4, 3), (4, 3), axis=2, outputs=3)
    yield Node("RMSNormalization", image, (3,), opset=23)
    yield Node("LpNormalization", image, p=1, axis=1)
    yield Node("MeanVarianceNormalization", image, axes=[0, 2], opset=13)
    yield Node("LRN", image, size=3, alpha=0.5, beta=0.6, bias=2.0)


def resizes():
    image, scales, sizes = ("N", 2, "T", "S"), array([1, 1, 0.7, 2.5]), ints(14, 5)
    for way in "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric":
        options = {"coordinate_transformation_mode": way}
        for rounding in "round_prefer_floor", "round_prefer_ceil", "floor", "ceil":
            yield Node("Resize", image, None, array([1, 1, 3, 0.5]), nearest_mode=rounding, **options)
        yield Node("Resize", image, None, None, sizes, axes=[2, 3], **options)
        yield Node("Resize", image, None, scales, mode="linear", **options)
        yield Node("Resize", image, None, None, sizes, axes=[2, 3], mode="cubic", **options)
    for mode in "linear", "cubic":
        yield Node("Resize", image, None, array([1, 1, 0.3, 0.6]), mode=mode, antialias=1, exclude_outside=1)
    for policy in "not_larger", "not_smaller":
        yield Node("Resize", image, None, None, sizes, axes=[2, 3], mode="linear", keep_aspect_ratio_policy=policy)
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "axes": [2, 3]}
    yield Node("Resize", image, array([0.1, -0.2, 0.9, 1.3]), None, sizes, mode="linear", **options)
    yield Node("Resize", image, array([]), scales, coordinate_transformation_mode="tf_half_pixel_for_nn", opset=11)
    for mode in "nearest", "linear":
        yield Node("Resize", image, scales, mode=mode, opset=10)
        yield Node("Upsample", image, array([1, 1, 2, 1.5]), mode=mode, opset=9)
        yield Node("Upsample", image, scales=[1.0, 1.0, 3.0, 2.0], mode=mode, opset=7)


def samplings():
    for mode, padding, corners in itertools.product(
        ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        yield Node(
            "GridSample", ("N", 2, "T", 4), ("N", 5, 6, 2), mode=mode, padding_mode=padding, align_corners=corners
        )
    yield Node("GridSample", ("N", 2, 3, 1, 4), ("N", 2, 3, 4, 3), padding_mode="reflection")
    yield Node("GridSample", ("N", 2, 5, 4), ("N", 2, 3, 2), mode="bilinear", opset=16)
    yield Node("AffineGrid", (2, 3, 4), ints(2, 1, 3, 4, 5), align_corners=1, opset=20)
    rois = array([[0, 1, 14, 15], [3.3, 2.1, 4, 2.5], [-6, -4, 30, 9], [5, 5, 5, 5]])
    for mode, ratio, opset in itertools.product(("avg", "max"), (0, 2), (10, 16)):
        options = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        yield Node("RoiAlign", ("N", 3, "T", 8), rois, ints(1, 0, 1, 0), opset=opset, **options)
    yield Node(
        "MaxRoiPool",
        ("N", 3, "T", 8),
        np.c_[array([1, 0, 1, 0]), rois],
        pooled_shape=[2, 3],
        spatial_scale=0.5,
        opset=13,
    )


def recurrences():
    def layer(op, gates, direction, *rest, **options):
        passes = 2 if direction == "bidirectional" else 1
        weights = [uniform((passes, *shape), -1, 1) for shape in [(gates * 4, 5), (gates * 4, 4), (gates * 8,)]]
        outputs = 3 if op == "LSTM" else 2
        return Node(op, ("T", 3, 5), *weights, *rest, hidden_size=4, direction=direction, outputs=outputs, **options)

    lengths, state = array([9, 0, 4], np.int32), (2, 3, 4)
    for op, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        yield layer(op, gates, "reverse", opset=7)
        yield layer(op, gates, "bidirectional", lengths, state, clip=0.8)
    yield layer("GRU", 3, "forward", linear_before_reset=1)
    yield layer("LSTM", 4, "bidirectional", None, state, state, (2, 12))
    yield layer("LSTM", 4, "forward", input_forget=1)
    names = ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "ScaledTanh", "Elu"]
    yield layer(
        "LSTM", 4, "bidirectional", activations=names, activation_alpha=[0.3, 0.1, 0.9, 0.5], activation_beta=[0.4, 2.0]
    )


def others():
    q, kv, past = ("N", 4, "T", 8), ("N", 2, "T", 8), ("N", 2, "S", 8)
    yield Node("Attention", q, kv, kv, None, past, past, is_causal=1, outputs=3, opset=23)
    yield Node(
        "Attention",
        ("N", "T", 16),
        ("N", "S", 8),
        ("N", "S", 6),
        ("T", "S"),
        q_num_heads=4,
        kv_num_heads=2,
        softcap=2.0,
        opset=23,
    )
    positions = uniform((2, 5), 0, 7, np.int64)
    yield Node(
        "RotaryEmbedding",
        (2, 5, 16),
        (7, 2),
        (7, 2),
        positions,
        num_heads=2,
        rotary_embedding_dim=4,
        interleaved=1,
        opset=23,
    )
    yield Node(
        "SoftmaxCrossEntropyLoss", (2, 7, 5), positions, uniform((7,), 1, 2), ignore_index=3, outputs=2, opset=13
    )
    yield Node("DFT", ("N", 10, 3, 1), array(12, np.int64), onesided=1, opset=17)
    yield Node("DFT", ("N", 3, 10, 2), array(6, np.int64), inverse=1, opset=20)
    yield Node("STFT", ("N", "S", 1), array(3, np.int64), (8,))
    yield Node("MelWeightMatrix", *[array(value, np.int64) for value in (20, 256, 16000)], array(60), array(7600))


FAMILIES = products, convolutions, pools, normalizations, resizes, samplings, recurrences, others
NODES = [node for family in FAMILIES for node in family()]


@pytest.mark.parametrize("node", NODES, ids=repr)
def test_a_node_gives_what_the_runtime_does(node):
    model = node.model()
    with fs.eager():
        assert_like_runtime(model, fs.onnx.load(model), map(node.arguments, range(2)))


@pytest.mark.slow
@pytest.mark.parametrize("node", NODES, ids=repr)
def test_one_program_serves_every_size(node):
    model = node.model()
    assert_like_runtime(model, fs.onnx.load(model).compile(), map(node.arguments, range(4)))


def run(node, *arguments):
    with fs.eager():
        return fs.onnx.load(node.model())(*arguments or node.arguments())


IMAGE, CHANNELS, VARIANCE = (2, 4, 5, 6), [uniform((4,), low, 1) for low in (-1, -2, -3)], uniform((4,), 1, 2)


@pytest.mark.parametrize(
    "old, new",
    [
        (
            Node("BatchNormalization", IMAGE, *CHANNELS, VARIANCE, is_test=1, consumed_inputs=[0], opset=1),
            Node("BatchNormalization", IMAGE, *CHANNELS, VARIANCE),
        ),
        (
            Node("BatchNormalization", IMAGE, *CHANNELS, VARIANCE, outputs=5, opset=9),
            Node("BatchNormalization", IMAGE, *CHANNELS, VARIANCE, outputs=3, training_mode=1),
        ),
        (
            Node("GroupNormalization", IMAGE, array([1, 2]), array([3, 4]), num_groups=2, opset=18),
            Node("GroupNormalization", IMAGE, array([1, 1, 2, 2]), array([3, 3, 4, 4]), num_groups=2),
        ),
        (
            Node("Upsample", IMAGE, height_scale=2.0, width_scale=1.5, mode="bilinear", opset=1),
            Node("Upsample", IMAGE, array([1, 1, 2, 1.5]), mode="linear", opset=9),
        ),
        (Node("Gemm", (2, 3), (3, 4), (4,), broadcast=1, opset=6), Node("Gemm", (2, 3), (3, 4), (4,))),
        (Node("LpPool", IMAGE, p=3.0, kernel_shape=[2, 2], opset=1), Node("LpPool", IMAGE, p=3, kernel_shape=[2, 2])),
    ],
    ids=repr,
)
def test_a_version_that_the_runtime_lacks_agrees_with_a_later_one(old, new):
    for result, expected in zip(run(old), run(new)):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_recurrence_takes_the_batch_first():
    def lstm(x, h, c, layout):
        weights = uniform((2, 16, 5), -1, 1), uniform((2, 16, 4), -1, 1), None, array([2, 6, 1], np.int32)
        options = {"hidden_size": 4, "direction": "bidirectional", "layout": layout, "outputs": 3}
        return run(Node("LSTM", x.shape, *weights, h, c, **options), x)

    inputs = uniform((6, 3, 5), -1, 1), uniform((2, 3, 4), -1, 1), uniform((2, 3, 4), -2, 1)
    (y, h, c), swapped = lstm(*inputs, 0), lstm(*[x.swapaxes(0, 1) for x in inputs], 1)
    for result, expected in zip(swapped, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)]):
        np.testing.assert_allclose(result, expected, atol=1e-6, strict=True)


SMOOTH = [
    Node("Gemm", (3, 4), (5, 4), (5,), transB=1, alpha=0.5),
    Node("Conv", (2, 2, 3, 4, 3), (2, 2, 2, 3, 1), (2,), auto_pad="SAME_LOWER"),
    Node("ConvTranspose", (1, 2, 5), (2, 3, 4), strides=[2], pads=[1, 2]),
    Node("MaxPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    Node("AveragePool", IMAGE, kernel_shape=[2, 3], pads=[1, 0, 0, 2]),
    Node("LayerNormalization", IMAGE, (6,), (6,)),
    Node("LRN", IMAGE, size=2),
    Node("Resize", IMAGE, None, array([1, 1, 1.5, 0.7]), mode="cubic"),
    Node("GridSample", IMAGE, (2, 3, 3, 2)),
    Node("RoiAlign", IMAGE, (2, 4), ints(1, 0), sampling_ratio=2),
    Node("GRU", (4, 2, 3), (1, 6, 3), (1, 6, 2), (1, 12), hidden_size=2),
    Node("Attention", IMAGE, (2, 2, 7, 6), (2, 2, 7, 3), (5, 7), is_causal=1, opset=23),
    Node("STFT", (1, 12, 1), array(2, np.int64), (4,)),
]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("node", SMOOTH, ids=repr)
def test_halves_are_rounded_once(node, dtype):
    halves = [x.astype(dtype) for x in node.arguments()]
    with fs.eager():
        (y,) = fs.onnx.load(node.model(dtype))(*halves)
    (expected,) = run(node, *[x.astype(np.float32) for x in halves])
    assert y.dtype == dtype and y.tobytes() == expected.astype(dtype).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("node", SMOOTH, ids=repr)
def test_gradients_are_those_of_finite_differences(node):
    model = fs.onnx.load(node.model(np.float64))
    point, direction = ([x.astype(np.float64) for x in node.arguments(seed)] for seed in (0, 1))

    def loss(arguments):
        return np.sin(model(*arguments)[0]).sum()

    slope = sum(np.vdot(gradient, step) for gradient, step in zip(fs.grad(loss)(point), direction))
    with fs.eager():
        ahead, behind = (loss([x + h * step for x, step in zip(point, direction)]) for h in (1e-6, -1e-6))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("node", SMOOTH, ids=repr)
def test_triton_agrees(node):
    pytest.importorskip("triton")
    (y,) = fs.onnx.load(node.model(), target="triton-interpreter")(*node.arguments())
    np.testing.assert_allclose(y, run(node)[0], rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    "node, words",
    [
        (Node("Conv", IMAGE, (2, 3, 3, 3)), "does not match its channels"),
        (Node("Conv", IMAGE, (2, 4, 3, 3), kernel_shape=[2, 2]), "kernel_shape"),
        (Node("Conv", IMAGE, (2, 4, 3, 3), strides=[0, 1]), "`strides` must be 2 integers of at least 1"),
        (Node("Conv", IMAGE, (2, 4, 3, 3), auto_pad="SAME"), "auto_pad 'SAME'"),
        (Node("Conv", IMAGE, (2, 4, 7, 3)), "spatial sizes of at least"),
        (Node("Conv", IMAGE, (2, 4, 3, 3), (1,)), "bias"),
        (Node("MaxPool", IMAGE, kernel_shape=[2]), "does not suit"),
        (Node("MaxPool", IMAGE, kernel_shape=[2, 0]), "`kernel_shape` must be"),
        (
            Node(
                "AveragePool",
                IMAGE,
                kernel_shape=[2, 2],
                strides=[2, 2],
                dilations=[2, 2],
                ceil_mode=1,
                count_include_pad=1,
            ),
            "implementations disagree",
        ),
        (Node("MaxUnpool", (1, 1, 2), ints(0, -1).reshape(1, 1, 2), kernel_shape=[2]), "negative index -1"),
        (Node("Resize", IMAGE), "Exactly one of"),
        (Node("Resize", IMAGE, None, array([1, 1, 2, 2]), mode="area"), "mode 'area'"),
        (Node("RNN", (3, 1, 2), (1, 4, 2), (1, 4, 4), None, array([4], np.int32)), "sequence length 4"),
        (Node("RNN", (3, 1, 2), (1, 4, 2), (1, 4, 4), direction="bidirectional"), "do not suit"),
        (Node("NegativeLogLikelihoodLoss", (2, 3), ints(0, -1)), "label -1"),
        (Node("Attention", IMAGE, (2, 3, 5, 6), (2, 3, 5, 6), opset=23), "cannot share"),
        (Node("DFT", (1, 4, 2), onesided=1), "no one-sided transform"),
    ],
    ids=repr,
)
def test_a_bad_node_is_named(node, words):
    with pytest.raises(fs.Error, match=f"{node.op} node.*{words}"):
        run(node)
