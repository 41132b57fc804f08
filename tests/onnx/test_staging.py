"""Shapes that follow from the values of arrays, which make a call several programs."""

import numpy as np
import pytest

import fusile as fs
from tests.onnx.graphs import assert_equal, check, floats, loaded, parsed

MASKED = """g (float[N, T] x) => (float[N, T] y, float[?] kept, int64[2, ?] places) <float zero = {0}> {
    e = Sin(x)  mask = Greater(e, zero)  places = NonZero(mask)  rows = Transpose(places)
    kept = GatherND(e, rows)  logs = Log(kept)  y = ScatterND(x, rows, logs) }"""


def test_two_programs_serve_every_mask(programs):
    model = check(parsed(MASKED), [floats(3, 4)], [floats(3, 4, seed=1)], [floats(50, 60)])
    assert len(programs) == 2
    assert ["fusile.sin" in program.stages["traced"] for program in programs] == [True, False]
    for x in -np.ones((2, 5), np.float32), np.ones((2, 5), np.float32), floats(0, 3):
        with fs.eager():
            expected = model(x)
        assert_equal(model(x), expected)


def test_a_predicted_length_is_a_symbol(programs, target):
    text = """g (float[N] x) => (float[?, N] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
        e = Exp(x)  whole = Ceil(e)  durations = Cast<to = 7>(whole)  n = ReduceSum<keepdims = 0>(durations)
        steps = Range(zero, n, one)  count = Size(steps)  limit = Cast<to = 1>(count)
        frames = Range(start, limit, step)  column = Unsqueeze(frames, last)  y = Mul(column, e) }"""
    ends = {"start": np.array(1, np.float32), "step": np.array(0.5, np.float32)}
    check(parsed(text, **ends), [floats(5)], [floats(9)], [floats(9, seed=1)], target=target)
    assert len(programs) == 2


def test_counts_that_do_not_follow_from_each_other_share_a_stage(programs):
    text = """g (float[N] x, bool[N] a, bool[N] b) => (float[?] y) {
        s = SequenceConstruct(x, x)  twice = ConcatFromSequence<axis = 0>(s)  is_set = Cast<to = 9>(twice)
        p = Compress(x, a)  q = Compress(x, b)  r = Compress(twice, is_set)
        again = ConcatFromSequence<axis = 0>(s)  y = Concat<axis = 0>(p, q, r, again) }"""
    check(parsed(text), *([x, x > 0, x < 1] for x in (floats(20), floats(20, seed=1))))
    assert len(programs) == 2


def test_one_program_needs_the_mask_while_it_is_compiled():
    model, x = loaded(MASKED), floats(3, 4)
    expected = model(x)
    assert_equal(fs.jit(model, static=0)(x), expected)
    assert_equal(model.compile(x)(x), expected)
    for whole in fs.jit(model), model.compile:
        with pytest.raises(fs.Error, match="(?s)NonZero node .* depends on the values .* outside fs.jit"):
            whole(floats(50, 60))


@pytest.mark.parametrize("whole", [lambda model, x: model.compile(x), lambda model, x: fs.jit(model, static=0)(x)])
def test_a_mask_that_one_program_fixed_is_data_to_later_calls(programs, whole):
    model = loaded(MASKED)
    whole(model, floats(3, 4))
    programs.clear()
    for seed in range(4):
        model(floats(3, 4, seed=seed))
    assert len(programs) == 2
