"""Branches, loops, sequences and functions."""

import numpy as np
import pytest

import fusile as fs
from tests.onnx.graphs import assert_equal, check, floats, loaded, parsed

X = floats(3)


def test_a_branch_is_compiled_with_what_it_captures(programs, target):
    text = """g (bool c, float[N] x) => (float[N] y) {
        d = Add(x, x)
        y = If(c) <then_branch = a () => (float[N] r) { r = Mul(d, w) }, else_branch = b () => (float[N] r) {
            r = If(c) <then_branch = p () => (float[N] s) { s = Neg(x) }, else_branch = q () => (float[N] s) {
                s = Sub(x, w) }> }>
    }"""
    check(parsed(text, w=floats(1)), [True, X], [False, floats(5)], target=target)
    assert len(programs) == 1


BRANCHES = """y = If(c) <then_branch = a () => (float[?] r) { r = Concat<axis = 0>(x, x) },
    else_branch = b () => (float[?] r) { r = Neg(x) }>"""


def test_branches_of_different_shapes_need_a_known_condition():
    check(parsed(f"g (bool c, float[N] x) => (float[?] y) {{ {BRANCHES} }}"), [True, X], [False, X])
    by_size = f"g (float[N] x) => (float[?] y) {{ n = Size(x)  c = Equal(n, k)  {BRANCHES} }}"
    check(parsed(by_size, k=np.array(3)), [X], [floats(2)])
    by_data = f"g (float[N] x) => (float[?] y) {{ n = ReduceMax(x)  c = Less(n, k)  {BRANCHES} }}"
    model = check(parsed(by_data, k=np.float32([9])), [floats(2000)], [floats(2000) + 9])
    with pytest.raises(fs.Error, match="In the If node"):
        fs.jit(model)(floats(2000))


def test_a_while_loop_runs_as_often_as_the_data_says(programs, target):
    text = """g (int64 most, bool c, float[N] x) => (float[N] y) <float limit = {100}> {
        y = Loop(most, c, x) <body = b (int64 i, bool going, float[N] v) => (bool again, float[N] next) {
            next = Add(v, v)  top = ReduceMax<keepdims = 0>(next)  again = Less(top, limit) }>
    }"""
    check(parsed(text), [50, True, abs(X)], [2, True, floats(4)], [50, False, X], [-1, True, X], target=target)
    assert len(programs) == 1


def test_a_counted_loop_keeps_its_count_symbolic_and_has_a_gradient(programs):
    text = """g (float[T, 3] x, float[3] h) => (float[3] last, float[T, 3] all) <int64 zero = {0}, bool yes = {1}> {
        s = Shape(x)  n = Gather(s, zero)
        last, all = Loop(n, yes, h) <body = b (int64 i, bool going, float[3] v) => (bool c, float[3] next, float[3] o) {
            c = Identity(going)  row = Gather(x, i)  next = Mul(v, row)  o = Neg(next) }>
    }"""
    model = check(parsed(text), [floats(4, 3), X], [floats(7, 3), X])
    assert len(programs) == 1
    assert_equal(fs.grad(lambda h: model(floats(4, 3), h)[0].sum())(X), floats(4, 3).prod(0))
    assert_equal(model(floats(0, 3), X), [X, floats(0, 3)])


def test_a_loop_whose_shapes_change_is_unrolled():
    text = """g (int64 n, float[3] x) => (float[?] y, float[?] z) <bool yes = {1}> {
        empty = SequenceEmpty()
        y, parts = Loop(n, yes, x, empty) <body = b (int64 i, bool c, float[?] v, seq(float[?]) s)
            => (bool d, float[?] w, seq(float[?]) t) {
            d = Identity(c)  w = Concat<axis = 0>(v, x)  t = SequenceInsert(s, w) }>
        z = ConcatFromSequence<axis = 0>(parts)
    }"""
    check(parsed(text), [1, X], [3, X])


def test_scan_outputs_of_unknown_length():
    text = """g (float[N] x) => (float[N] y, float[?] tops) <float limit = {100}, bool yes = {1}> {
        y, tops = Loop("", yes, x) <body = b (int64 i, bool c, float[N] v) => (bool again, float[N] next, float top) {
            next = Add(v, v)  top = ReduceMax<keepdims = 0>(next)  again = Less(top, limit) }>
    }"""
    model = check(parsed(text), [abs(X)])
    with pytest.raises(fs.Error, match="In the Loop node .* number of turns"):
        model(floats(2000))


def test_scan_axes_and_directions(target):
    text = """g (float[3] h, float[3, T] x) => (float[3] last, float[3, T] y) {
        last, y = Scan(h, x) <
            num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1], scan_output_axes = [1],
            scan_output_directions = [1],
            body = b (float[3] v, float[3] row) => (float[3] next, float[3] o) { next = Add(v, row)  o = Mul(next, h) }>
    }"""
    check(parsed(text), [X, floats(3, 5)], target=target)


def test_sequences():
    text = """g (seq(float[?]) s, float[N] x, int64 i) => (seq(float[?]) u, float[?] y, int64 n) {
        t = SequenceInsert(s, x, i)  y = SequenceAt(t, i)  u = SequenceErase(t)  n = SequenceLength(u) }"""
    model = check(parsed(text), [[X, floats(2)], floats(4), -1], [[X], X, 1])
    with pytest.raises(IndexError, match="SequenceInsert node .* position 5"):
        model([X], X, 5)


FUNCTIONS = """g (float[N] x) => (float[N] y, float[N] z) { y = local.Twice<slope = 0.5>(x)  z = local.Twice(y) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Twice <slope: float = 0.25> (x) => (y) { t = local.Leaky<a: float = @slope>(x)  y = local.Leaky(t) }
    <domain: "local", opset_import: ["": 18]>
    Leaky <a> (x) => (y) { t = LeakyRelu<alpha: float = @a>(x)  y = Add(t, t) }"""


def test_functions_pass_their_attributes_on():
    def twice(x, slope):
        return 4 * np.where(x < 0, np.float32(slope * 0.01), 1) * x

    assert_equal(loaded(FUNCTIONS)(X), [twice(X, 0.5), twice(twice(X, 0.5), 0.25)])


def test_an_unrolled_loop_needs_its_size():
    text = """g (float[N] x) => (float[?] y) { n = Size(x)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
            d = Identity(c)  w = Concat<axis = 0>(v, x) }> }"""
    model = check(parsed(text), [X], [floats(2)])
    with pytest.raises(fs.Error, match="In the Loop node"):
        model.compile()
