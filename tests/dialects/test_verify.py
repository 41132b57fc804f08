import ml_dtypes
import numpy as np
import pytest

from fusile.dialects import codec
from fusile.dialects.context import workspace
from fusile.dialects.opdef import Kind
from fusile.dialects.verify import parse
from fusile.errors import IRError

ARGUMENTS = '%a: tensor<2x3xf32>, %b: tensor<3xf32>, %n: tensor<2x3xi32>, %m: memref<?xf32>, %t: tensor<8xf32, "i">'
A, B, N, M, T = "tensor<2x3xf32>", "tensor<3xf32>", "tensor<2x3xi32>", "memref<?xf32>", 'tensor<8xf32, "i">'


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (f'"fusile.add"(%a, %b) : ({A}, {B}) -> {A}', r"one shape, not float32\[2,3\] and float32\[3\]"),
        (f'"fusile.add"(%a, %n) : ({A}, {N}) -> {A}', "one dtype, not float32 and int32"),
        (f'"fusile.add"(%a) : ({A}) -> {A}', "expects exactly 2 operands"),
        (f'"fusile.exp"(%n) : ({N}) -> {N}', "not defined for int32"),
        (f'"fusile.exp"(%a) : ({A}) -> {B}', f"result must be {A}, not {B}"),
        (f'"fusile.softmax"(%a) : ({A}) -> {A}', "unregistered operation"),
        (f'"fusile.reshape"(%a) : ({A}) -> {B}', "has 6 elements, not 3"),
        (f'"fusile.transpose"(%a) {{permutation = [0, 0]}} : ({A}) -> {A}', "does not permute"),
        (f'"fusile.transpose"(%a) : ({A}) -> {A}', "needs the attribute permutation"),
        (f'"fusile.transpose"(%a) {{permutation = "no"}} : ({A}) -> {A}', "expected a list of integers"),
        (f'"fusile.slice"(%b) {{starts = [1], steps = [1]}} : ({B}) -> {B}', "index 3 is outside axis 0"),
        (f'"fusile.broadcast"(%b) {{axes = [0]}} : ({B}) -> {A}', "does not broadcast"),
        (f'"fusile.reduce"(%a) {{axes = [2], combine = "add"}} : ({A}) -> {B}', "not distinct axes"),
        (f'"fusile.reduce"(%a) {{axes = [0], combine = "subtract"}} : ({A}) -> {B}', "combine must be one of"),
        (f'"fusile.contract"(%a, %b) {{subscripts = "ik,i->k"}} : ({A}, {B}) -> {B}', "do not fit"),
        (f'"fusile.gather"(%a, %n) {{axes = [0]}} : ({A}, {N}) -> {A}', "must be int64"),
        ('"fusile.iota"() : () -> tensor<?xi64, ["B"]>', "B must be declared"),
        ('"fusile.iota"() : () -> tensor<?xi64>', r"must spell each \?"),
        ('"fusile.empty"() : () -> tensor<2xi7>', "not a supported element type"),
        (f'"fusile.exp"(%t) : ({T}) -> {T}', "belongs to the other dialect"),
        (f'"tile.load"(%m) {{offset = "j", guards = []}} : ({M}) -> tensor<f32, "">', "j must be declared"),
        (f'"tile.reduce"(%t) {{axis = "j", combine = "add"}} : ({T}) -> {T}', "no axis j"),
        (f"arith.addf %a, %a : {A}", "not an op of the fusile or tile dialect"),
    ],
)
def test_a_broken_rule_is_named(op, message):
    with workspace(), pytest.raises(IRError, match=message):
        parse(f"func.func @main({ARGUMENTS}) {{\n %r = {op}\n return }}")


def test_an_error_gives_the_line():
    with workspace(), pytest.raises(IRError, match=r":2: fusile\.exp"):
        parse(f'func.func @main({ARGUMENTS}) {{\n %r = "fusile.exp"(%n) : ({N}) -> {N}\n return }}')


def test_a_written_result_has_its_arguments_type():
    with workspace(), pytest.raises(IRError, match="does not have the type of argument 1"):
        parse(f"func.func @main({ARGUMENTS}) -> ({A} {{fusile.writes = 1}}) {{ return %a : {A} }}")


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "u1", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16])
def test_constants_keep_their_bits(dtype):
    dtype = np.dtype(dtype)
    patterns = [0, 1] if dtype.kind == "b" else [0, 1, 0x7F, 0x80, 0xFF]
    with workspace():
        for top, rest in [(top, rest) for top in patterns for rest in (0, 0x55, 0xFF)]:
            value = np.frombuffer(bytes([rest] * (dtype.itemsize - 1) + [top]), dtype)[0]
            assert codec.decode(Kind.SCALAR, codec.encode(Kind.SCALAR, value)).tobytes() == value.tobytes()
