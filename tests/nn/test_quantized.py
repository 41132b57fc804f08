import mmap

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile.nn.quantized.blocks import BLOCK_FORMATS
from tests.test_decoding import assert_close, temporary_bytes

ERRORS = {"float16": 0.0003, "bfloat16": 0.002, "int8": 0.008, "q8_0": 0.0055, "q6_k": 0.018, "q5_k": 0.038}
ERRORS |= {"q5_1": 0.036, "q5_0": 0.041, "q4_k": 0.075, "q4_1": 0.074, "q4_0": 0.083, "nf4": 0.094}
"""Root mean squares, for standard normal weights. Plain rounding to 4 bits gives 0.078 and 0.086."""


def mostly_slow(values, *quick):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def linear(weight):
    with fs.eager():
        return nn.replace(nn.Linear(1, 1, bias=False, key=fs.random.key(0)), weight=weight)


def quantized(model, *arguments):
    with fs.eager():
        return nn.quantize(model, *arguments)


class Tied(nn.Module):
    def __init__(self, width):
        with fs.eager():
            self.table = nn.Embedding(300, width, key=fs.random.key(1))
            self.mix = nn.MultiHeadAttention(width, 2, key=fs.random.key(2))

    def __call__(self, ids):
        return self.mix(self.table(ids)) @ self.table.weight.T


@pytest.mark.parametrize("scheme", BLOCK_FORMATS)
def test_any_bytes_decode_as_in_gguf(scheme):
    gguf = pytest.importorskip("gguf")
    data = np.random.default_rng(0).integers(0, 256, (40, 3 * BLOCK_FORMATS[scheme].size), np.uint8)
    matrix = nn.QuantizedMatrix.from_gguf(data, scheme.upper())
    with np.errstate(invalid="ignore"):
        expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[scheme.upper()])
        assert matrix.dequantize().tobytes() == expected.tobytes()
    assert np.shares_memory(matrix.codes, data) and matrix.shape == expected.shape


@pytest.mark.parametrize("scheme", mostly_slow(ERRORS, "q4_k"))
def test_compiled_decoding_is_exact(scheme, target):
    matrix = quantized(linear(normal(5, 512)), scheme).weight
    assert fs.jit(nn.QuantizedMatrix.dequantize)(matrix).tobytes() == matrix.dequantize().tobytes()


@pytest.mark.parametrize("scheme", ERRORS)
def test_the_error_is_small(scheme):
    weight = normal(64, 512)
    matrix = quantized(linear(weight), scheme).weight
    assert matrix.scheme == scheme and (matrix.dequantize() - weight).std() < ERRORS[scheme]


@pytest.mark.parametrize("scheme", mostly_slow(ERRORS, "int8", "q4_0"))
def test_compiled_encoding_holds_zeros_constants_and_one_sign(scheme):
    weight = normal(64, 512)
    weight[0], weight[1], weight[2], weight[3] = 0, 1.5, -0.25, 1 + weight[3] / 8
    decoded = nn.quantize(linear(weight), scheme).weight.dequantize()
    assert not decoded[0].any() and (np.abs(decoded - weight)[1:4].mean(1) < 1.5 * ERRORS[scheme]).all()
    assert (decoded - weight).std() < ERRORS[scheme]


@pytest.mark.parametrize("rows", mostly_slow([1, 4, 128, 2000], 1, 128))
@pytest.mark.parametrize("scheme", mostly_slow(ERRORS, "bfloat16", "int8", "q4_0", "q4_k", "q6_k", "nf4"))
def test_a_product_is_one_kernel_with_no_temporary(scheme, rows):
    layer, x = quantized(linear(normal(75, 1280)), scheme), normal(rows, 1280)
    program = fs.jit(lambda layer, x: layer(x)).compile(layer, x)
    assert_close(program(layer, x), x @ layer.weight.T)
    assert len(program.kernels) == 1 and temporary_bytes(program) == 0


@pytest.mark.parametrize("rows", mostly_slow([1, 20], 20))
@pytest.mark.parametrize("scheme", mostly_slow(ERRORS, "q4_0"))
def test_a_product_with_symbolic_rows(scheme, rows, target):
    layer, x = quantized(linear(normal(20, 256)), scheme), normal(rows, 256)
    assert_close(fs.jit(layer, dynamic={"x": {0: "rows"}})(x), x @ layer.weight.T)


@pytest.mark.parametrize("scheme", mostly_slow(ERRORS, "q4_0"))
def test_a_tied_table_is_never_decoded_whole(scheme):
    model, ids = quantized(Tied(256), scheme, "*"), np.array([[7, 299]])
    program = fs.jit(lambda model, ids: model(ids)).compile(model, ids)
    np.testing.assert_allclose(program(model, ids), model(ids), atol=1e-4)
    assert temporary_bytes(program) < 256 * 256 // 2


@pytest.mark.parametrize("scheme", mostly_slow(ERRORS, "q4_0"))
def test_gradients_reach_inputs_and_not_codes(scheme):
    layer, x = quantized(linear(normal(300, 512)), scheme), normal(3, 512)
    program = fs.jit(fs.grad(lambda x, layer: np.square(layer(x)).sum())).compile(x, layer)
    assert_close(program(x, layer), 2 * layer(x) @ layer.weight.dequantize())
    assert temporary_bytes(program) < 300 * 512 // 8 and nn.parameters(layer) == {}


def test_it_saves_and_loads_only_as_the_same_scheme(tmp_path):
    model, path = quantized(Tied(256), "q4_k"), tmp_path / "model.safetensors"
    nn.save(model, path)
    loaded = nn.load(fs.tree.map(np.zeros_like, model), path)
    np.testing.assert_array_equal(loaded(np.arange(3)), model(np.arange(3)))
    with pytest.raises(fs.Error, match="mix.k_proj.weight.codes"):
        nn.load(quantized(Tied(256), "q4_0"), path)


def test_a_width_that_blocks_do_not_divide_gets_a_finer_scheme():
    found = [quantized(linear(normal(2, width)), "Q4_K").weight.scheme for width in (512, 96, 50)]
    assert found == ["q4_k", "q4_1", "int8"]


def test_patterns_choose_layers_and_schemes_mix():
    model = quantized(quantized(Tied(32), "int8", "table"), "q4_0")
    assert (repr(model.table.weight), repr(model.mix.k_proj.weight)) == ("int8[300, 32]", "q4_0[32, 32]")
    assert model.mix.new_cache(4).keys.dtype == np.float32


def test_a_table_keeps_eight_bits_unless_it_is_named():
    calls = [("q4_0",), ("int8",), ("bfloat16",), ("q4_0", "*")]
    assert [quantized(Tied(32), *call).table.weight.scheme for call in calls] == ["q8_0", "q8_0", "bfloat16", "q4_0"]


def test_a_shared_weight_stays_shared():
    weight = normal(4, 32)
    model = quantized(nn.Sequential(linear(weight), linear(weight)), "q8_0")
    assert model[0].weight.codes is model[1].weight.codes


@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_COPY])
def test_mapped_weights_keep_their_values(tmp_path, access):
    weight = normal(64, 64)
    (tmp_path / "weights").write_bytes(b"." + weight.tobytes())
    with open(tmp_path / "weights", "rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.float32, offset=1).reshape(64, 64)
    if mapped.flags.writeable:
        mapped[3] = weight[3] = 1
    assert (quantized(linear(mapped), "int8").weight.dequantize() - weight).std() < ERRORS["int8"]
    np.testing.assert_array_equal(mapped, weight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.quantize(linear(normal(2, 32)), "int3"), "no scheme 'int3'.\nFix: use one of bfloat16"),
        (lambda: nn.quantize(nn.Dropout(0.1), "int8"), "no Linear or Embedding"),
        (lambda: nn.quantize(linear(normal(2, 32)), "int8", "wieght"), "did you mean `weight`"),
        (lambda: nn.quantize(linear(normal(2, 32) * np.nan), "int8"), "`weight` has a value that is NaN"),
        (lambda: nn.quantize(linear(normal(2, 32) * 1e6), "q4_0"), "beyond ±65504"),
        (lambda: nn.QuantizedMatrix.from_gguf(np.zeros((2, 18), np.uint8), "Q2_K"), "block format Q2_K"),
        (lambda: nn.QuantizedMatrix.from_gguf(np.zeros((2, 19), np.uint8), "Q4_0"), "A row of 19 bytes"),
        (lambda: nn.QuantizedMatrix.from_gguf(np.zeros((2, 18)), "Q4_0"), "uint8"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(fs.Error, match=message):
        call()


@pytest.mark.parametrize("rows", mostly_slow([1, 20], 1))
def test_one_program_serves_matrices_of_any_size(rows):
    project = fs.jit(
        lambda x, codes: x @ nn.QuantizedMatrix("q4_0", codes).T, dynamic={"x": {1: "K"}, "codes": {0: "N", 1: "B"}}
    )
    for shape in [(70, 512), (3, 32), (19, 4384)]:
        matrix, x = quantized(linear(normal(*shape)), "q4_0").weight, normal(rows, shape[1])
        assert_close(project(x, matrix.codes), x @ matrix.T)
