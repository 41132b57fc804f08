"""NeuralScript's checker: the shapes that it infers, and each fault with its place."""

import pytest

import fusile as fs
from fusile.importers.ns import checked
from fusile.importers.ns.checker import check
from fusile.importers.ns.parser import parse

LAYERS = """layer fc = Dense(in: 8, out: 4) layer wide = Dense(in: 64, out: 4) layer norm = LayerNorm()
layer words = Embedding(vocab_size: 10, d_model: 8) layer look = Attention(dim: 8, heads: 2)"""


def network(members):
    return f"type Rows = Dynamic network N {{ {members} }}"


def body(statements, input="Rows, 8"):
    return network(f"input: Tensor[{input}] {LAYERS} forward(x) {{ {statements} }}")


def defining(members):
    return network(f"input: Tensor[Rows, 8] {members} forward(x) {{ return x }}")


def checks(source):
    return check(parse(source))["N"]


def faults_of(source):
    with pytest.raises(fs.Error) as caught:
        check(parse(source))
    return [(str(at), message) for at, message in caught.value.faults]


def assert_one_fault(marked, message):
    """The fault is at the `^` in the source."""
    before = marked[: marked.index("^")].split("\n")
    ((at, found),) = faults_of(marked.replace("^", ""))
    assert at == f"{len(before)}:{len(before[-1]) + 1}"
    assert found.startswith(message)


def test_layers_are_complete_and_their_weights_in_order():
    definitions = """layer m = MixtureOfExperts(d_model: 8, num_experts: 3) layer d = Dropout(rate: 0.25)
        layer a = MultiHeadAttention(dim: 8, heads: 2, causal: true)
        layer f = Linear(in: 8, out: 2, activation: Swish)"""
    net = checks(defining(definitions))
    assert list(net.layers.values()) == [
        checked.MoE("m", 8, 3, 32, 3),
        checked.Dropout("d", 0.25),
        checked.Attention("a", 8, 2, True),
        checked.Dense("f", 8, 2, "silu"),
    ]
    experts = [("m_g_w", (8, 3)), ("m_e1_w", (3, 8, 32)), ("m_e2_w", (3, 32, 8))]
    assert list(net.weights.items()) == [*experts, *((f"a_{p}_w", (8, 8)) for p in "qkvo"), ("f_w", (8, 2))]


@pytest.mark.parametrize(
    "expression, shape, constants",
    [
        ("x -> look -> norm -> fc", (None, 4), ("fc",)),
        ("x -> words", (None, 8, 8), ("words",)),
        ("x @ transpose(words)", (None, 10), ()),
        ("x @ look_q_w", (None, 8), ()),
        ("1 - x", (None, 8), ()),
        ("softmax(x)", (None, 8), (1,)),
        ("x -> softmax(axis: 0)", (None, 8), (0,)),
        ("x -> LeakyReLU", (None, 8), (0.01,)),
        ("leaky_relu(x, .2)", (None, 8), (0.2,)),
        ("dropout(x, 0.5)", (None, 8), (0.5,)),
        ("cross_entropy(x, x)", (), ()),
        ("concat(x, x -> fc, 1)", (None, 12), (1,)),
        ("concat(x, x, 0)", (None, 8), (0,)),
        ("reshape(fc, 2, 16)", (2, 16), (2, 16)),
        ("reshape(fc, -1, 16)", (2, 16), (-1, 16)),
        ("reshape(x, Rows, 4)", (None, 4), (-1, 4)),
        ("reshape(x -> words, Rows, -1)", (None, 64), (-1, 64)),
        ("slice(x, 1, 2, 8)", (None, 6), (1, 2, 8)),
        ("slice(x, -1, -3, -1)", (None, 2), (1, 5, 7)),
        ("slice(x, 0, 1, 99)", (98, 8), (0, 1, 99)),
        ("index(x, 1, 7)", (None, 1), (1, 7)),
        ("index(x, 1, 0, -1, 0)", (None, 3), (1, 0, 7, 0)),
        ("scatter(x, 1, x -> fc, 6, 4, 2, 0)", (None, 8), (1, 6, 4, 2, 0)),
    ],
)
def test_a_shape_is_inferred(expression, shape, constants):
    net = checks(body(f"return {expression}"))
    assert (net.output.shape, net.forward.steps[-1].constants) == (shape, constants)


def test_dynamic_unifies_with_anything_and_takes_the_size_that_it_meets():
    assert checks(body("return x -> fc", "Rows, Rows")).input.shape == (None, 8)
    assert checks(body("return (x -> fc) + (x -> wide)", "Rows, Dynamic")).output.shape == (None, 4)


def test_symbols_merge_and_bind():
    assert checks(body("return x -> fc", "B, F")).input.shape == (None, 8)
    assert checks(body("let y = x + transpose(x) return x -> fc", "B, F")).input.shape == (8, 8)
    assert_one_fault(body("return (x -> fc) + (x -> ^wide)", "B, F"), "Dimension mismatch: constant 8 vs 64")
    assert_one_fault(body("let y = ^index(x, 1, 8) return x -> fc", "B, F"), "Index 8 is out of range")


def test_train_has_the_types_of_input_and_output_and_leaves_forward_alone():
    train = "train(x, y) { let r = reshape(x, 4, 4) return cross_entropy(forward(x), y) }"
    net = checks(network(f"input: Tensor[Rows, 8] {LAYERS} forward(x) {{ return x -> fc }} {train}"))
    assert net.train.parameters == {"x": checked.Type((2, 8)), "y": checked.Type((2, 4))}
    assert net.input.shape == (None, 8)


def test_a_parameter_may_stand_for_the_input_or_take_its_dtype():
    assert checks(network("forward(x: Tensor[B, 2] int8) { return x }")).input == checked.Type((None, 2), "int8")
    assert checks(network("input: Tensor[2] float64 forward(x: Tensor[2]) { return x }")).input.dtype == "float64"


@pytest.mark.parametrize(
    "statements, message",
    [
        ("return x -> fc -> ^fc -> norm", "Dimension mismatch: constant 4 vs 8"),
        ("return (x ^+ (x -> fc)) -> wide", "Dimension mismatch: constant 8 vs 4"),
        ("return x ^* index(x, 1, 0)", "Dimension mismatch: constant 8 vs 1"),
        ("return x ^@ wide", "Dimension mismatch: constant 8 vs 64"),
        ("return x ^+ (x -> words)", "Rank mismatch in '+': Tensor[Rows, 8] vs Tensor[Rows, 8, 8]"),
        ("return x ^/ cross_entropy(x, x)", "Rank mismatch in '/'"),
        ("return ^cross_entropy(x, x -> words)", "Rank mismatch in cross_entropy"),
        ("return ^cross_entropy(x -> words, x -> words)", "cross_entropy takes two [B, C] matrices"),
        ("return (x -> words) ^@ fc", "'@' multiplies two matrices"),
        ("return reshape(x, -1) -> ^look", "Layer 'look' needs a tensor of rank 2 or more"),
        ("return x -> ^nrom -> wide", "Unknown layer 'nrom'; did you mean 'norm'?"),
        ("let hidden = x return relu(^hiden) @ wide", "Unknown name 'hiden'; did you mean 'hidden'?"),
        ("return ^sofmax(x)", "Unknown function 'sofmax'; did you mean 'softmax'?"),
        ("return x @ ^norm", "Layer 'norm' has no single weight"),
        ("return ^forward(x)", "'forward' cannot call itself"),
        ("return relu(x, ^x)", "Too many arguments"),
        ("return ^concat(x, x)", "concat is missing its parameter 'axis'"),
        ("return ^concat(x, x, 2)", "Axis 2 is out of range"),
        ("return ^concat(x, x -> fc, 0)", "Dimension mismatch: constant 8 vs 4"),
        ("return ^slice(x, 1, 0, 9)", "Slice bound 9 is out of range for axis 1 of Tensor[Rows, 8]"),
        ("return ^slice(x, 1, 3, 3)", "The slice from 3 to 3 is empty"),
        ("return slice(x, 1, ^x, 3)", "'start' must be a constant"),
        ("return ^index(x, 1, 0, 8)", "Index 8 is out of range"),
        ("return ^index(x, 0, -1)", "Index -1 counts from the end"),
        ("return index(x, 1, ^0.5)", "'index' must be an integer"),
        ("return ^scatter(x, 1, x, 0, 1)", "Dimension mismatch: constant 8 vs 2"),
        ("return ^reshape(fc, 5, 5)", "Cannot reshape Tensor[8, 4] to Tensor[5, 5]"),
        ("return ^reshape(x, 3, 4)", "Cannot reshape Tensor[Rows, 8] to Tensor[3, 4]"),
        ("return ^reshape(x, -1, -1)", "Cannot reshape"),
        ("return reshape(x, ^0, 4)", "A size of reshape must be a positive integer"),
        ("return ^reshape(x, 1e9, 1e9)", "Tensor[1000000000, 1000000000] is too large"),
        ("return dropout(x, ^1)", "A dropout rate must be at least 0 and below 1"),
        ("return x * (1 ^/ 0)", "Division by zero"),
        pytest.param("return x * ^" + "9" * 5000, "This number is too large", id="5000 digits"),
        ("let h = x ^h = x return h", "Cannot assign to 'h' again"),
        ("^h = x return h", "Unknown name 'h'; declare it"),
        ("var ^h: Tensor[Rows, 9] = x return h -> fc", "Dimension mismatch: constant 8 vs 9"),
    ],
)
def test_a_fault_in_a_body_is_reported_once(statements, message):
    assert_one_fault(body(statements), message)


@pytest.mark.parametrize(
    "members, message",
    [
        ("layer a = ^Dens(in: 1)", "Unknown layer type 'Dens'; did you mean 'Dense'?"),
        ("layer a = Dense(in: 1, ^ot: 2)", "Unknown Dense parameter 'ot'; did you mean 'out'?"),
        ("layer a = Dense(1, 2, activation: ^Rleu)", "Unknown activation 'Rleu'; did you mean 'relu'?"),
        ("layer a = Dense(in: 1, out: 2, ^out_features: 2)", "Duplicate parameter"),
        ("layer a = ^Dense(in: 1)", "Dense is missing its parameter 'out'"),
        ("layer a = Dense(in: ^Row, out: 1)", "Unknown name 'Row'; did you mean 'Rows'?"),
        ("layer a = Dense(in: ^Rows, out: 1)", "'in' of layer 'a' must be a positive integer, not 'Dynamic'"),
        ("layer a = Dense(in: ^-4, out: 1)", "'in' of layer 'a' must be a positive integer, not -4"),
        ("layer a = Dense(in: ^99999999999, out: 1)", "'in' of layer 'a' is too large"),
        ("layer ^a = Dense(in: 2000000000, out: 2000000000)", "The network is too large"),
        ("layer a = LayerNorm() layer ^a = LayerNorm()", "Duplicate layer 'a'"),
        ("layer a = Attention(8) layer ^a_q = Dense(1, 1)", "Duplicate weight 'a_q_w'"),
        ("layer a = Attention(d_model: 8, num_heads: ^3)", "d_model 8 is not divisible by num_heads 3"),
        ("layer a = Attention(d_model: 8, num_heads: ^0)", "'num_heads' of layer 'a' must be a positive integer"),
        ("layer a = Attention(8, causal: ^maybe)", "'causal' must be true or false"),
        ("layer a = MoE(8, 2, initial_experts: ^3)", "initial_experts 3 is above the capacity of 2"),
        ("layer a = MoE(8, 2) layer ^b = MoE(8, 2)", "A network has at most one MoE layer"),
        ("layer a = Dropout(rate: ^-0.1)", "A dropout rate must be"),
        ("type A = B type B = ^A layer a = Dense(A, B)", "Alias cycle: 'A'"),
        ("type A = ^Nowhere output: Tensor[A, A]", "Unknown name 'Nowhere'"),
        ("type A = 1 type A = 1 type ^A = 2", "Duplicate alias 'A'"),
        ("^input: Tensor[1]", "Duplicate declaration 'input'"),
        ("output: Tensor[Rows, ^0]", "A dimension must be a positive integer"),
        ("output: Tensor[Rows, 8] ^fp8", "The type fp8 is not supported"),
        ("train(x) -> ^fp4 { return 0 }", "The type fp4 is not supported"),
        ("output: Tensor[Rows, 8] ^float33", "Unknown type 'float33'; did you mean 'float32'?"),
        ("train(x) { ^return x }", "'train' must return a scalar, not Tensor[Rows, 8]"),
        ("^train(x) { let y = x }", "'train' is missing a return statement"),
        ("train(x, ^x) { return 0 }", "Duplicate parameter 'x'"),
        ("train(^x: Tensor[Rows, 9]) { return 0 }", "Dimension mismatch: constant 9 vs 8"),
    ],
)
def test_a_fault_in_a_declaration_is_reported_once(members, message):
    assert_one_fault(defining(members), message)


@pytest.mark.parametrize(
    "source, message",
    [
        ("^// empty", "The file defines no network"),
        ("network ^N { }", "Network 'N' is missing its 'forward' method"),
        ("network N { forward(^x) { return x } }", "The type of 'x' is missing"),
        ("network N { input: Tensor[2] output: Tensor[2, 1] forward(x) { ^return x } }", "Rank mismatch in the output"),
        (defining("") + " network ^N { forward(x: bool) { return x } }", "Duplicate network 'N'"),
    ],
)
def test_a_fault_of_a_whole_network(source, message):
    assert_one_fault(source, message)


def test_all_faults_come_together_in_the_order_of_the_file():
    source = """network A {
    input: Tensor[B, 32]
    output: Tensor[B, 5]
    forward(x) {
        let lost = x -> nowhere
        return x
            -> fc
    }
    layer fc = Dense(in: 64, out: 4, activation: gleu)
}
network B { forward(x: Tensor[1] fp8) { return x } }"""
    with pytest.raises(fs.Error) as caught:
        check(parse(source))
    assert str(caught.value).splitlines() == [
        "Static shape/type errors:",
        "  5:25  Unknown layer 'nowhere'",
        "  6:9  Dimension mismatch: constant 4 vs 5",
        "  7:16  Dimension mismatch: constant 32 vs 64",
        "  9:50  Unknown activation 'gleu'; did you mean 'gelu'?",
        "  11:34  The type fp8 is not supported; use float16 or float32",
    ]
