"""float8, float4 and the small integers, which programs hold as bytes. ml_dtypes is the reference."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fusile as fs
from fusile.importers.onnx import narrow

FLOATS = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float4_e2m1fn float6_e2m3fn float6_e3m2fn".split()
INTEGERS = ["int4", "uint4", "int2", "uint2"]


def codes(x, dtype, **options):
    with np.errstate(all="ignore"):
        return fs.jit(lambda x: narrow.converted(x, np.dtype(dtype), **options).codes)(x)


@pytest.mark.parametrize("name", FLOATS)
def test_every_half_rounds_as_in_ml_dtypes(name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x, greatest = x[~np.isnan(x)], float(ml_dtypes.finfo(name).max)
    for saturate, bounded in (False, x), (True, np.clip(x, -greatest, greatest)):
        np.testing.assert_array_equal(codes(x, name, saturate=saturate), bounded.astype(name).view(np.uint8))


def test_a_double_rounds_once():
    found = codes(np.array([1.0625, 1.0625 + 2.0**-40, np.nan, 1e300]), "float8_e4m3fn").view("float8_e4m3fn")
    np.testing.assert_array_equal(found.astype(float), [1, 1.125, np.nan, 448])


@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", True, [0, 127, 128, 128, 254, 254, 255]),
        ("down", True, [0, 127, 127, 127, 254, 254, 255]),
        ("nearest", False, [255, 127, 127, 128, 255, 255, 255]),
    ],
)
def test_powers_of_two(round_mode, saturate, expected):
    x = np.float32([0, 1, 1.25, 1.5, 3e38, np.inf, np.nan])
    np.testing.assert_array_equal(codes(x, "float8_e8m0fnu", round_mode=round_mode, saturate=saturate), expected)


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS, "float8_e8m0fnu"])
def test_every_code_is_decoded(name):
    x = np.arange(2 ** narrow.bits_of(np.dtype(name)), dtype=np.uint8).view(name)
    np.testing.assert_array_equal(fs.jit(narrow.decoded)(narrow.wrapped(x)), x.astype(np.float32))


def model_of(text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return fs.onnx.load(model)


@pytest.mark.parametrize("name", ["int4", "float8_e4m3fn"])
def test_weights_in_blocks(name):
    random = np.random.default_rng(0)
    w, scale = random.integers(-8, 8, (256, 512)).astype(name), random.random((16, 256), np.float32)
    model = model_of(
        """(float[B, 512] x) => (float[B, 256] y) {
            turned = Transpose(w)
            floats = DequantizeLinear<axis=0, block_size=32>(turned, scale)
            y = MatMul(x, floats)
        }""",
        w=w,
        scale=scale,
    )
    x = random.random((3, 512), np.float32)
    np.testing.assert_allclose(model(x)[0], x @ (w.T.astype(float) * scale.repeat(32, 0)), atol=1e-3)


def test_a_constant_is_an_output():
    w = np.array([-8, 7, 0]).astype("int4")
    (y,) = model_of("() => (int4[3] y) { y = Identity(w) }", w=w)()
    assert (y.dtype, y.tolist()) == (w.dtype, [-8, 7, 0])


def test_symbolic_sizes():
    model = model_of(f"(int4[N] x) => (float8e5m2[N] y) {{ y = Cast<to={helper.TensorProto.FLOAT8E5M2}>(x) }}")
    for size in 0, 1, 5:
        assert model(np.arange(size).astype("int4"))[0].tolist() == list(range(size))


def test_arithmetic_is_refused():
    with pytest.raises(fs.Error, match="Add is not supported with the element type int4"):
        model_of("(int4[2] x) => (int4[2] y) { y = Add(x, x) }")(np.zeros(2, "int4"))
