"""Operators on tensors against ONNX Runtime, where the onnx package's node cases do not go."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import fusile as fs
import fusile.onnx

INF, NAN = np.inf, np.nan


def floats(*shape, dtype=np.float32):
    return (3 * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def integers(*shape, low=-9, high=10, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


class Node:
    """A model of one operator. A list is an initializer of int64, an array is an input, and None is left out."""

    def __init__(self, op, opset, *inputs, outputs=1, **attributes):
        self.op, self.opset, self.inputs, self.outputs, self.attributes = op, opset, inputs, outputs, attributes
        names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
        self.feeds = {name: x for name, x in zip(names, inputs) if isinstance(x, np.ndarray)}
        self.fixed = [numpy_helper.from_array(i64(x), name) for name, x in zip(names, inputs) if isinstance(x, list)]
        self.node = helper.make_node(op, names, [f"y{n}" for n in range(outputs)], **attributes)

    def __str__(self):
        return f"{self.op}-{self.opset}"

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.output]
        graph = helper.make_graph([self.node], "g", inputs, outputs, self.fixed)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def run(self, target="cpu"):
        return fusile.onnx.load(self.model(), target=target)(*self.feeds.values())

    def reference(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options, ["CPUExecutionProvider"])
        return session.run(None, self.feeds)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted)
        else:
            tolerance = {2: 2e-3, 4: 1e-5, 8: 1e-7}.get(wanted.itemsize, 0)  # Attributes are only float32.
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), tolerance, tolerance / 10)


X, WIDE = floats(2, 3, 4), f32([-1e4, -100, -20, -1, -1e-4, 0, 1e-4, 0.5, 1, 20, 100, 1e4])
SPECIAL, EMPTY, WHOLE = f32([-INF, -2.5, -0.5, 0, 0.5, 1.5, INF, NAN]), floats(2, 0, 3), integers(2, 3, 4, dtype="i4")
SIGNED, DIVISORS = i32([[7], [-7], [6], [-6], [0], [1], [-1]]), i32([2, -2, 3, -3, 8, -8])
REDUCTIONS = [f"Reduce{name}" for name in "Sum Mean Prod Max Min L1 L2 SumSquare LogSum LogSumExp".split()]
SEARCHES = "ArgMax", "ArgMin"
ACTIVATIONS = "Relu LeakyRelu ThresholdedRelu Elu Celu Selu Gelu Sigmoid HardSigmoid HardSwish Softplus Mish Softsign"

CASES = [
    *(Node(op, 20, SPECIAL) for op in "Abs Ceil Floor Round Neg Reciprocal Sqrt Log Erf Tanh IsNaN IsInf".split()),
    Node("IsInf", 10, SPECIAL, detect_positive=0),
    Node("Div", 14, SIGNED, DIVISORS),
    Node("Div", 14, i64([2**62 + 1, -(2**62) - 1]), i64(3)),
    Node("Div", 14, np.uint8([255, 7]), np.uint8([2, 9])),
    *(Node("Mod", 13, SIGNED, DIVISORS, fmod=fmod) for fmod in (0, 1)),
    Node("Mod", 13, X, floats(4), fmod=1),
    Node("Pow", 15, i32([[-2], [-1], [1], [3]]), i32([-3, -2, 0, 1, 5])),
    Node("Pow", 15, i64([4, 10, 27]), f32([0.5, 2, -1])),
    Node("Pow", 15, X, integers(4, low=-2, high=4)),
    Node("Pow", 15, floats(5, dtype="f2"), f32(2)),
    Node("BitShift", 11, np.uint8([1, 255, 129]), np.uint8([7, 1, 3]), direction="LEFT"),
    *(Node(op, 13, X, floats(3, 1), f32(0.5)) for op in ("Sum", "Max", "Min")),
    *(Node(op, 13, SPECIAL, f32(0)) for op in ("Max", "Min", "Less", "Equal")),
    Node("Mean", 13, X, X * 2, X[::-1].copy()),
    Node("Where", 16, X > 0, integers(4), i64(-1)),
    Node("Clip", 13, SPECIAL, f32(-1)),
    Node("Clip", 13, WHOLE, i32(3), i32(-3)),
    Node("Clip", 13, WHOLE, None, i32(2)),
    Node("Clip", 7, SPECIAL, max=1.0),
    *(Node(op, 20, WIDE) for op in ACTIVATIONS.split()),
    *(Node(op, 20, floats(7, dtype="f2")) for op in ("Relu", "Sigmoid", "Softmax")),
    Node("Relu", 14, WHOLE),
    Node("Gelu", 20, WIDE, approximate="tanh"),
    Node("Celu", 12, WIDE, alpha=2.5),
    Node("Selu", 7, WIDE, alpha=2.0, gamma=0.5),
    Node("Shrink", 9, WHOLE, bias=1.5, lambd=2.0),
    Node("PRelu", 16, X, floats(3, 1)),
    *(
        Node(op, opset, x, **axis)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for opset, x, axis in [(11, X, {}), (11, X, {"axis": -3}), (13, X, {"axis": -2}), (13, EMPTY, {"axis": 1})]
    ),
    *(
        node
        for op in REDUCTIONS
        for node in [
            Node(op, 11, np.abs(X), axes=[-1, 0], keepdims=0),
            Node(op, 18, np.abs(WHOLE) // 2 + 1, [1]),
            Node(op, 18, f32(2.5)),
            Node(op, 18, np.abs(X), [], noop_with_empty_axes=1),
            Node(op, 18, EMPTY, [2], keepdims=0),
        ]
    ),
    *(Node(op, 18, EMPTY, [1]) for op in REDUCTIONS if op != "ReduceMean"),
    Node("ReduceMean", 18, WHOLE, [-1]),
    Node("ReduceMax", 20, X > 2, [0, 2]),
    Node("ReduceLogSumExp", 18, f32([[-INF, -INF], [1e4, 1e4], [-INF, 1]]), [1]),
    *(
        Node(op, 13, WHOLE // 8, axis=-2, select_last_index=n, keepdims=n)
        for op in ("ArgMax", "ArgMin")
        for n in (0, 1)
    ),
    *(Node("CumSum", 14, WHOLE, i32(-2), exclusive=n % 2, reverse=n // 2) for n in range(4)),
    Node("CumSum", 14, EMPTY, [1], exclusive=1),
    *(Node("TopK", 11, WHOLE // 4, [2], axis=1, largest=n, outputs=2) for n in (0, 1)),
    Node("TopK", 11, i64([-(2**63), 0, 2**63 - 1]), [3], outputs=2),
    Node("TopK", 11, X, [0], outputs=2),
    *(Node("TopK", 11, SPECIAL, [3], largest=n, outputs=2) for n in (0, 1)),
    Node("TopK", 9, X, k=3, outputs=2),
    *(Node("Cast", 13, f32([-2.7, -0.5, 0, 0.5, 99.9]), to=to) for to in (TensorProto.INT8, TensorProto.BOOL)),
    Node("Cast", 13, i64([200, -129, 2**40 + 5]), to=TensorProto.INT8),
    Node("Cast", 13, f32([1e5, 1e-9, NAN]), to=TensorProto.FLOAT16),
    Node("QuantizeLinear", 13, f32([-1e30, -1.25, -0.75, 0.25, 0.75, 1e30]), f32([0.5]), np.int8([-3])),
    Node("QuantizeLinear", 13, X, f32([0.1, 0.01, 1]), np.uint8([0, 128, 7]), axis=-2),
    Node("QuantizeLinear", 21, floats(2, 5), f32([[0.1, 0.2], [1, 2]]), block_size=3, output_dtype=TensorProto.INT16),
    Node("DequantizeLinear", 13, np.uint8([0, 3, 255]), f32([1, 2, 3]), np.uint8([255, 0, 1]), axis=0),
    Node("DequantizeLinear", 21, integers(5, 2, dtype="i1"), floats(3, 2), axis=0, block_size=2),
    Node("DequantizeLinear", 10, WHOLE, f32(0.25)),
    *(Node("DynamicQuantizeLinear", 11, x, outputs=3) for x in (X, np.abs(X), -np.abs(X), X * 0)),
    Node("GatherElements", 13, X, integers(1, 5, 2, low=-3, high=3, dtype="i4"), axis=-2),
    Node("GatherND", 13, X, integers(2, 5, 1, low=-3, high=3), batch_dims=1),
    Node("GatherND", 13, X, integers(2, 3, 2, 1, low=-4, high=4), batch_dims=2),
    Node("GatherND", 13, X, i64([1, -1, 2])),
    Node("GatherND", 13, X, integers(0, 2)),
    Node("Scatter", 9, X, i64([[[2, 0]]]), f32([[[7, 8]]]), axis=2),
    *(
        node
        for way in ("add", "mul", "max", "min")
        for node in [
            Node("ScatterElements", 18, X, integers(1, 5, 2, low=-3, high=3), floats(1, 5, 2), axis=1, reduction=way),
            Node("ScatterND", 18, WHOLE, i64([[1, -1], [0, 0], [1, 2]]), integers(3, 4, dtype="i4"), reduction=way),
        ]
    ),
    Node("ScatterND", 11, X > 0, i64([[1], [0]]), X > 1),
    Node("ScatterND", 11, X, integers(0, 2), floats(0, 4)),
    Node("TensorScatter", 24, floats(2, 3, 5, 2), floats(2, 3, 2, 2), i64([4, 1]), mode="circular"),
    Node("TensorScatter", 24, floats(2, 3, 2, 5), floats(2, 3, 2, 2), axis=-1),
    *(Node("ReverseSequence", 10, X, i64(n), batch_axis=b, time_axis=1 - b) for b, n in enumerate([[3, 2], [2, 0, 1]])),
    *(Node("OneHot", 11, i64([[0, -1, 3], [-4, 2, -3]]), i64([3]), f32([-1, 5]), axis=axis) for axis in (0, -2)),
    *(
        Node("Pad", 19, X, pads, None, axes, mode=mode)
        for mode in ("constant", "edge", "reflect", "wrap")
        for pads, axes in [([1, 2, 0, 1], [1, -1]), ([-1, 1], [2]), ([0, 1, -1, 1, -1, 1], None)]
    ),
    Node("Pad", 13, EMPTY, [0, 1, 0, 0, 1, -1], f32([7])),
    Node("Pad", 13, X > 0, [0, 1, 0, 0, 1, 2]),
    Node("Pad", 7, X, pads=[0, 0, 1, 1, 0, -2], value=1.5),
    Node("CenterCropPad", 18, X, [1, 6], axes=[-1, 1]),
    *(Node("DepthToSpace", 13, floats(2, 18, 2, 3), blocksize=3, mode=mode) for mode in ("DCR", "CRD")),
    Node("SpaceToDepth", 13, floats(2, 2, 6, 3), blocksize=3),
    *(Node("Trilu", 14, x, i64(k), upper=k % 2) for x, k in [(X, -1), (X > 0, 0), (X, 9), (EMPTY, 2)]),
    Node("EyeLike", 9, floats(3, 5), k=-1, dtype=TensorProto.INT64),
    Node("Det", 11, floats(2, 5, 5)),
    Node("Einsum", 12, X, floats(4, 3), equation="... i j, j i -> ... i"),
    Node("Einsum", 12, WHOLE, WHOLE, equation="bij,bkj"),
    Node("Dropout", 13, X, f32(0.5), np.array(False), outputs=2),
    Node("Dropout", 7, X, ratio=0.3),
]


@pytest.mark.parametrize("node", CASES, ids=str)
def test_formula_matches_onnx_runtime(node):
    with fs.eager():
        assert_same(node.run(), node.reference())


@pytest.mark.slow
@pytest.mark.parametrize("node", CASES, ids=str)
def test_compiled_matches_onnx_runtime(node):
    assert_same(node.run(), node.reference())


@pytest.mark.slow
@pytest.mark.parametrize("node", CASES, ids=str)
def test_triton_matches_onnx_runtime(node):
    pytest.importorskip("triton")
    assert_same(node.run("triton-interpreter"), node.reference())


def with_bfloat16(node):
    inputs = [x.astype(ml_dtypes.bfloat16) if getattr(x, "dtype", None) == np.float32 else x for x in node.inputs]
    return Node(node.op, node.opset, *inputs, outputs=node.outputs, **node.attributes)


@pytest.mark.parametrize("node", [node for node in CASES if node.inputs[0] is X and "Quant" not in node.op], ids=str)
def test_bfloat16_stays_bfloat16(node):
    with fs.eager():
        found, expected = with_bfloat16(node).run()[0], node.run()[0]
    assert (found.shape, found.dtype) == (expected.shape, ml_dtypes.bfloat16)


LEAST, GREATEST, CHANNELS = -(2**63), 2**63 - 1, floats(3)

BEYOND_ONNX_RUNTIME = [
    (Node("Add", 1, X, CHANNELS, broadcast=1, axis=1, consumed_inputs=[0, 0]), X + CHANNELS[:, None]),
    (Node("Div", 6, X, X[0], broadcast=1), X / X[0]),
    (Node("Greater", 6, X, X[:, :, 1].copy(), broadcast=1, axis=0), X > X[:, :, 1:2]),
    (Node("Mul", 6, X, f32([[2]]), broadcast=1, axis=2), X * 2),
    (Node("Relu", 1, X, consumed_inputs=[0]), np.maximum(X, 0)),
    (Node("PRelu", 6, X, CHANNELS), np.where(X < 0, X * CHANNELS[:, None], X)),
    (Node("Cast", 1, X, to="INT32"), X.astype(np.int32)),
    (Node("Pad", 1, f32([1, 2]), paddings=[1, 0], value=3.0), f32([3, 1, 2])),
    (Node("Pad", 19, f32([1, 2, 3]), [-4, 2]), f32([0])),
    (Node("Pad", 19, f32([1, 2, 3]), [5, 0], mode="reflect"), f32([2, 1, 2, 3, 2, 1, 2, 3])),
    (Node("Dropout", 6, X, is_test=1), X),
    (Node("OneHot", 9, i64([-1, 1]), i64(2), i32([0, 1])), i32([[0, 0], [0, 1]])),
    (Node("Div", 14, i64([LEAST, LEAST, GREATEST]), i64([3, 1, LEAST])), i64([-(2**63 // 3), LEAST, 0])),
    (Node("Pow", 15, i64([3, -3]), i64(39)), i64([3**39, -(3**39)])),
    (Node("ReduceMean", 18, i32([2**31 - 1, 2**31 - 2]), keepdims=0), i32(2**31 - 2)),
    (Node("ReduceSum", 13, np.ones(5000, ml_dtypes.bfloat16)), np.array([5000], ml_dtypes.bfloat16)),
    (Node("LogSoftmax", 13, f32([0, -30])), f32([-np.exp(-30), -30])),
    (Node("TopK", 11, np.uint8([0, 255, 3]), [2], outputs=2), np.uint8([255, 3]), i64([1, 2])),
    (
        Node("ScatterND", 29, i64([GREATEST, -3]), i64([[0], [1]]), i64([GREATEST, 0]), reduction="mean"),
        i64([GREATEST, -2]),
    ),
    (Node("NonZero", 13, f32(2)), np.zeros((0, 1), np.int64)),
    (Node("NonZero", 13, EMPTY), np.zeros((3, 0), np.int64)),
    (Node("Compress", 11, X, np.array([False, False]), axis=-2), X[:, :0]),
    (Node("Unique", 11, i32([[5, 1], [5, 0]]), sorted=0, outputs=3), i32([5, 1, 0]), i64([0, 1, 3]), i64([0, 1, 0, 2])),
]


@pytest.mark.parametrize("case", BEYOND_ONNX_RUNTIME, ids=lambda case: str(case[0]))
def test_what_onnx_runtime_lacks(case):
    node, *expected = case
    assert_same(node.run(), expected)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node("RandomNormalLike", 13, X), "has no key"),
        (Node("Dropout", 13, X, None, np.array(True)), "has no key"),
        (Node("Dropout", 6, X), "has no key"),
        (Node("Cast", 13, X, to=TensorProto.STRING), "string"),
        (Node("BitCast", 26, X, to=TensorProto.INT64), "number of bits"),
        (Node("TopK", 11, X, [5], outputs=2), "k must lie"),
        (Node("ReduceSum", 13, X, [3]), "no axis 3"),
        (Node("Pad", 13, X, [1, 1]), "two pads for each"),
        (Node("Pad", 13, f32([1]), [-1, -1]), "crop more"),
        (Node("Pad", 13, f32([1]), [1, 1], mode="mean"), "the mode 'mean'"),
        (Node("ScatterND", 18, X, i64([[0]]), X[:1], reduction="or"), "the reduction 'or'"),
        (Node("ScatterND", 18, X, i64([[0], [1]]), X[:1]), "updates"),
        (Node("ScatterElements", 18, X, integers(2, 1, 1) * 0, floats(1, 1, 1)), "updates"),
        (Node("GatherND", 13, X, integers(1, 1) * 0, batch_dims=1), "batch"),
        (Node("DequantizeLinear", 13, WHOLE, f32([1, 2])), "one for each index"),
        (Node("ReverseSequence", 10, X, i64([1, 3, 1])), "length 3"),
        (Node("TensorScatter", 24, X, X[:, :1], i64([0, -1])), "index -1"),
        (Node("Unique", 13, floats(100, 100)), "depends on the values"),
    ],
    ids=str,
)
def test_errors_name_the_operator(node, message):
    with pytest.raises(fs.Error, match=message) as caught:
        node.run()
    assert node.op in str(caught.value)


@pytest.mark.parametrize(
    "node",
    [
        Node("GatherElements", 13, X, i64([[[2]]])),
        Node("GatherND", 13, X, i64([[0, -4]])),
        Node("ScatterND", 13, X, i64([[2]]), X[:1]),
        Node("TensorScatter", 24, X, X[:, :2], i64([0, 2])),
    ],
    ids=str,
)
def test_an_index_out_of_range_raises(node):
    with pytest.raises(IndexError):
        node.run()


def test_pads_that_follow_from_sizes_stay_symbolic():
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[B, T] x) => (float[B, ?] y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] three = {3}, int64[1] four = {4}> {
        length = Shape<start=1>(x)
        beyond = Add(length, three)
        blocks = Div(beyond, four)
        padded = Mul(blocks, four)
        missing = Sub(padded, length)
        pads = Concat<axis=0>(zero, missing)
        wide = Pad(x, pads, "", one)
        y = CumSum<exclusive=1>(wide, one)
    }"""
    program = fusile.onnx.load(onnx.parser.parse_model(text)).compile()
    for x in floats(2, 5), floats(3, 8), floats(1, 2):
        wide = np.pad(x, [(0, 0), (0, -x.shape[1] % 4)]).astype(float)
        np.testing.assert_allclose(program(x)[0], wide.cumsum(1) - wide, atol=1e-5)


@pytest.mark.parametrize(
    "node",
    [
        Node("LogSoftmax", 13, np.array([[1.0, 3, 3], [0, -2, 5]])),
        Node("ReduceLogSumExp", 18, np.array([[1.0, 3, 3], [0, -2, 5]]), [1]),
        Node("Pow", 15, floats(4, dtype="f8"), [3]),
        Node("TopK", 11, floats(2, 5, dtype="f8"), [2], outputs=2),
        Node("Pad", 19, floats(5, dtype="f8"), [2, -1], mode="reflect"),
    ],
    ids=str,
)
def test_gradient(node):
    model, x = fusile.onnx.load(node.model()), node.inputs[0]

    def loss(x):
        return np.sin(model(x)[0]).sum()

    with fs.eager():
        steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
        expected = np.reshape([(loss(x + step) - loss(x - step)) / 2e-6 for step in steps], x.shape)
    np.testing.assert_allclose(fs.grad(loss)(x), expected, rtol=1e-5, atol=1e-7)
