"""Calling a model: its inputs, sizes, weights and transforms."""

import pickle

import numpy as np
import onnx
import pytest

import fusile as fs
from fusile.importers.onnx import interpreter
from tests.onnx.graphs import assert_equal, check, floats, loaded, parsed

W, BIAS, X = floats(3, 4, seed=1), floats(3, seed=2), floats(5, 4)
LAYER = "layer (float[N, 4] x) => (float[N, 3] y) { t = Transpose(w)  p = MatMul(x, t)  s = Add(p, b)  y = Tanh(s) }"


def layer(x, w=W, b=BIAS):
    return np.tanh(x @ w.T + b)


@pytest.fixture(scope="module")
def model():
    return loaded(LAYER, w=W, b=BIAS)


def test_inputs_go_in_order_or_by_name(model):
    for outputs in (model(X), model(x=X), model({"x": X}), model(X.tolist()), model(np.asfortranarray(X))):
        assert_equal(outputs, [layer(X)])
    assert (model.input_names, model.output_names) == (["x"], ["y"])
    assert repr(model) == "<ONNX model (x: float32[N, 4]) -> (y: float32[N, 3])>"


def test_it_is_an_ordinary_function(model, target):
    assert_equal(fs.jit(model)(X), [layer(X)])
    assert_equal(fs.jit(lambda x: model(x=2 * x)[0] + 1)(X), layer(2 * X) + 1)


def test_transforms(model):
    assert_equal(fs.vmap(model)(np.stack([X, -X])), [np.stack([layer(X), layer(-X)])])
    gradient = fs.grad(lambda x: model(x)[0].sum())
    assert_equal(gradient(X), (1 - layer(X) ** 2) @ W)
    with fs.eager():
        assert_equal(gradient(X), (1 - layer(X) ** 2) @ W)
    assert_equal(pickle.loads(pickle.dumps(model))(X), [layer(X)])


def test_weights_can_be_replaced_and_trained(model):
    assert_equal(model(X, w=2 * W), [layer(X, w=2 * W)])
    gradients = fs.grad(lambda weights: model(X, **weights)[0].sum())(model.weights)
    slope = 1 - layer(X) ** 2
    assert_equal([gradients["w"], gradients["b"]], [slope.T @ X, slope.sum(0)])
    with pytest.raises(ValueError, match="read-only"):
        model.weights["w"][0] = 0


def test_compile(model):
    program = model.compile()
    assert '"N"' in program.stages["traced"]
    assert_equal(program(X[:1]), [layer(X[:1])])
    assert_equal(model.compile(x=fs.Spec((5, 4), "float32"))(x=X), [layer(X)])


@pytest.mark.parametrize(
    "inputs, named, kind, message",
    [
        ((), {}, TypeError, r"'x' is missing.\nFix: .* x: float32\[N, 4\]"),
        ((X, X), {}, TypeError, "has 1 inputs, but 2 are given"),
        ((X,), {"x": X}, TypeError, "'x' is given twice"),
        ((X,), {"z": X}, TypeError, "'z' is not an input"),
        ((X.astype(float),), {}, TypeError, r"'x' is a float32\[N, 4\], but is given float64"),
        ((X[0],), {}, ValueError, r"given the shape \(4,\)"),
        ((X[:, :3],), {}, ValueError, r"given the shape \(5, 3\)"),
        ((X,), {"w": W.T}, ValueError, r"'w' is a float32\[3, 4\]"),
        ((None,), {}, TypeError, "given a NoneType"),
        (([[1.0], [2.0, 3.0]],), {}, ValueError, "cannot be made"),
    ],
)
def test_a_call_is_checked(model, inputs, named, kind, message):
    with pytest.raises(kind, match=message) as raised:
        model(*inputs, **named)
    assert isinstance(raised.value, fs.Error)


def test_an_initializer_that_is_an_input_is_a_default():
    text = """g (int64[2] shape, float[6] x, float[1] k) => (float[?, ?] y) {
        n = Neg(k)  m = Mul(x, n)  y = Reshape(m, shape) }"""
    model, x = loaded(text, shape=np.array([2, 3]), k=np.float32([2])), floats(6)
    assert_equal(model(x), [-2 * x.reshape(2, 3)])
    assert_equal(model(x, k=[3]), [-3 * x.reshape(2, 3)])
    assert_equal(model(x, np.array([6, 1])), [-2 * x.reshape(6, 1)])


SHAPES = """g (float[batch, length, 6] x) => (float[?, ?, ?] y, int64[?, ?] z) <
    int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] two = {2}, int64[1] open = {-1},
    int64[1] last = {3}
> {
    s = Shape(x)  b = Gather(s, zero)  t = Gather(s, one)  bs = Unsqueeze(b, first)  ts = Unsqueeze(t, first)
    width = Slice(s, two, last)  half = Div(width, two)  rows = Mul(bs, two)
    narrow = Cast<to = 6>(rows)  wide = Cast<to = 7>(narrow)
    heads = Concat<axis = 0>(bs, ts, two, half)  split = Reshape(x, heads)
    moved = Transpose<perm = [0, 2, 1, 3]>(split)
    flat = Concat<axis = 0>(wide, ts, open)  y = Reshape(moved, flat)
    wanted = Concat<axis = 0>(bs, open)  is_open = Equal(wanted, open)  sizes = Where(is_open, one, wanted)
    steps = Range(zero, t, one)  z = Expand(steps, sizes)
}"""


def test_named_sizes_stay_symbolic(programs):
    check(parsed(SHAPES), *([floats(*sizes, 6)] for sizes in [(1, 1), (3, 5), (2, 1), (1, 4), (4, 4)]))
    assert len(programs) == 1


def test_sizes_of_one_name_may_differ():
    text = 'g (float["a b", 2] x, float["a b", 2] y) => (float[?, 2] z) { z = Concat<axis = 0>(x, y) }'
    check(parsed(text), [floats(2, 2), floats(2, 2)], [floats(1, 2), floats(3, 2)])


def test_an_input_that_fixes_a_shape_specialises(programs):
    text = "g (float[N] x, int64[2] half) => (float[?, ?] y) { shape = Add(half, half)  y = Reshape(x, shape) }"
    x, shapes = floats(12), np.array([[1, 3], [3, 1], [1, 3]])
    model = check(parsed(text), *([x, shape] for shape in shapes))
    assert len(programs) == 2
    assert_equal(fs.jit(model, static=1)(x, shapes[0]), [x.reshape(2, 6)])
    with pytest.raises(fs.Error, match="(?s)Reshape node .* `shape` depends on .* static="):
        fs.jit(model)(x, shapes[0])


def test_a_shape_that_depends_on_much_data_is_computed_first(programs):
    text = """g (int64[N] x) => (int64[?] y) { n = ReduceMax(x)  head = Slice(x, zero, n)
        m = ReduceMin(head)  y = Tile(head, m) }"""
    x = np.arange(5000) % 7 + 2
    model = check(parsed(text, zero=np.array([0])), [x], [x[::-1].copy()], [x + 1])
    before = len(programs)
    assert_equal(model(x[:3000]), [np.tile(x[:8], 2)])
    assert len(programs) == before
    for whole in fs.jit(model), model.compile:
        with pytest.raises(fs.Error, match="In the Slice node"):
            whole(x)


def test_constant_nodes_cost_nothing():
    text = "g (float[3] x) => (float[3] y) { t = Transpose(w)  p = MatMul(w, t)  e = Exp(p)  y = MatMul(x, e) }"
    traced = check(parsed(text, w=W / 2), [BIAS]).compile().stages["traced"]
    assert "exp" not in traced and traced.count("fusile.contract") == 1


def test_weights_are_packed_once():
    model = loaded("g (float[8, 128] x) => (float[8, 128] y) { y = MatMul(x, w) }", w=floats(128, 128))
    assert "%arg2" in model.compile().stages["traced"]


def test_outputs_belong_to_the_caller():
    model = loaded("g (float[5, 4] x) => (float[5, 4] x, float[3] b, float[5, 4] y) { y = Identity(x) }", b=BIAS)
    for output in model(x := X.copy()):
        output[...] = 0
    assert_equal(model(x), [X, BIAS, X])


@pytest.mark.parametrize(
    "text, kind, message",
    [
        ("y = Add(x, i)", TypeError, "Add node .* float32 and int64"),
        ("y = Gather(x, i)", IndexError, "out of bounds"),
        ("y = Reshape(x, i)", ValueError, "In the Reshape node that makes 'y'"),
        ("y = Identity(i)", TypeError, "declares its output 'y' as float32"),
    ],
)
def test_errors_in_nodes(text, kind, message):
    with pytest.raises(kind, match=message) as raised:
        loaded(f"g (float[3] x, int64[1] i) => (float[?] y) {{ {text} }}")(BIAS, [7])
    assert isinstance(raised.value, fs.Error)


def test_slices_clamp_as_onnx_says():
    text = "g (float[N] x, int64[1] a, int64[1] b, int64[1] c) => (float[?] y) { y = Slice(x, a, b, axes, c) }"
    bounds = [(-9, -(2**63), -1), (9, -9, -2), (2**63 - 1, 0, -1), (-9, 2**63 - 1, 3), (3, 1, 1)]
    check(parsed(text, axes=np.array([0])), *([floats(5), *np.array(each)[:, None]] for each in bounds))


def test_older_opsets_take_attributes():
    text = """g (float[1, 5, 4] x) => (float[?, ?, ?] y, float[?, ?] z) {
        s = Squeeze<axes = [0]>(x)  c = Slice<starts = [1], ends = [9], axes = [0]>(s)
        a, z = Split<axis = 1, split = [1, 3]>(c)  y = Unsqueeze<axes = [2]>(a) }"""
    check(parsed(text, opset=9), [X[None]])


def test_a_sparse_initializer():
    proto, arrays = parsed(LAYER, b=BIAS), (np.float32([2, 3]), np.array([[0, 1], [2, 3]]))
    values, indices = (onnx.numpy_helper.from_array(x, name) for x, name in zip(arrays, "wi"))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3, 4]))
    check(proto, [X])


def test_the_attention_that_pytorch_exports_is_one_kernel(target):
    text = """g (float[B, T, 8] q, float[B, T, 8] v, float[T, T] mask) => (float[B, T, 8] y) <float[1] zero = {0}> {
        k = Transpose<perm = [0, 2, 1]>(q)  s = MatMul(q, k)  m = Add(s, mask)
        p = Softmax(m)  is_nan = IsNaN(p)  safe = Where(is_nan, zero, p)  y = MatMul(safe, v) }"""
    mask = np.zeros((40, 40), np.float32)
    mask[1], mask[2, 3], mask[3, 35], mask[4, :33] = -np.inf, np.nan, np.inf, -np.inf
    q, v = floats(2, 40, 8), floats(2, 40, 8, seed=1)
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num(fs.nn.softmax(q @ q.mT + mask)) @ v
    model = pickle.loads(pickle.dumps(fs.onnx.load(parsed(text), target=target)))
    assert_equal(model(q, v, mask), [expected])
    assert "found attention" in model.compile().explain()
    assert np.isfinite(fs.grad(lambda v: model(q, v, mask)[0].sum())(v)).all()


def test_a_float16_softmax_rounds_each_step_and_its_sum_cannot_overflow():
    model, x = loaded("g (float16[N, T] x) => (float16[N, T] y) { y = Softmax(x) }"), floats(9, 7).astype(np.float16)
    terms = np.exp(x - x.max(-1, keepdims=True))
    assert_equal(model(x), [terms / terms.sum(-1, keepdims=True)])
    np.testing.assert_array_equal(model(np.zeros((2, 2**17), np.float16))[0], 2**-17)


def test_an_exported_arctan2_is_zero_at_the_origin():
    text = """g (float[N] y, float[N] x) => (float[N] phase, float[N] a) <float zero = {0}, float pi = {3.14159265}> {
        q = Div(y, x)  a = Atan(q)  is_up = Greater(y, zero)  up = Add(a, pi)  down = Sub(a, pi)
        left = Where(is_up, up, down)  is_left = Less(x, zero)  phase = Where(is_left, left, a) }"""
    y, x = np.float32([[0, 1, -1, 2, np.nan, 0], [0, 0, -2, -1, 0, 3]])
    phase, plain = loaded(text)(y, x)
    assert_equal(phase, np.arctan2(y, x))
    assert np.isnan(plain[0])


def test_a_spelled_out_log_softmax_keeps_its_digits_inside_a_branch():
    text = """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) {
            m = ReduceMax(x)  s = Sub(x, m)  e = Exp(s)  n = ReduceSum(e)  l = Log(n)  a = Sub(s, l) },
        else_branch = f () => (float[2] b) { b = Identity(x) }> }"""
    (y,) = fs.onnx.load(parsed(text))(np.float32([3, -27]), True)
    np.testing.assert_allclose(y, [-np.exp(-30), -30], rtol=1e-5)


@pytest.mark.pretrained
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_matches_onnx_runtime(file, programs):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}") for name in (file, "model.onnx")]
    model, sessions = fs.onnx.load(paths[0]), list(map(onnxruntime.InferenceSession, paths))
    for shape in [(1, 1), (1, 9), (3, 40)]:
        tokens = np.random.default_rng(0).integers(1000, 30000, shape)
        mask = (np.arange(shape[1]) < shape[1] - 5 * np.arange(shape[0])[:, None]).astype(np.int64)
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
        (actual,), (expected, exact) = model(**inputs), (session.run(None, inputs)[0] for session in sessions)
        if file == "model.onnx":
            np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5, strict=True)
        else:
            # A last bit can round an activation to another of its 256 steps, so ONNX Runtime's own optimisation levels
            # disagree too. What counts is to lose no more than it does against the float model.
            assert np.linalg.norm(actual - exact) < 1.25 * np.linalg.norm(expected - exact)
    assert len(programs) == 1 and "found attention" in programs[0].explain()


def test_a_size_with_no_name_is_a_symbol_too(monkeypatch):
    traces, run = [], interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda *arguments: traces.append(1) or run(*arguments))
    model = loaded("g (float[?, ?] x, float[?] b) => (float[?, ?] y) { y = Add(x, b) }")
    for x in floats(2, 3), floats(5, 4), floats(7, 7):
        assert_equal(model(x, x[0]), [x + x[0]])
    assert len(traces) == 1


def test_a_long_constant_mask_decides_a_shape():
    text = """g (float[N, T] x) => (float[N, K] y, int64[1, K] places) <int64[1] zero = {0}> {
        length = Shape <start = 1> (x)  kept = Slice(mask, zero, length)
        y = Compress <axis = 1> (x, kept)  places = NonZero(kept) }"""
    check(parsed(text, mask=floats(100) > 0), [floats(20, 90)])


def test_a_length_that_weights_predict():
    text = """g (float[4] x) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> {
        scores = MatMul(w, x)  best = ArgMax <keepdims = 0> (scores)  y = Range(zero, best, one) }"""
    check(parsed(text, w=W), *([row] for row in W))


def test_a_packed_weight_beside_a_check_and_a_computed_matrix():
    text = """g (float[4, 512] given, int64[512] lengths) => (float[4, 512] y) {
        x = ReverseSequence(given, lengths)  h = MatMul(x, w)
        top = ReduceMax(h)  v = Min(w, top)  y = MatMul(h, v) }"""
    check(parsed(text, w=floats(512, 512) / 64), [floats(4, 512), np.arange(512) % 4 + 1])


def test_overlapping_windows_send_the_gradient_to_their_first_maximum():
    model = loaded("""g (float[1, 1, 3, 3] x) => (float[1, 1, 3, 3] y) {
        y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x) }""")
    x = np.float32([[[[0, 0, 1], [1, 0, 0], [0, 1, 0]]]])
    assert_equal(fs.grad(lambda x: model(x)[0].sum())(x), np.float32([[[[0, 0, 4], [4, 0, 0], [0, 1, 0]]]]))
