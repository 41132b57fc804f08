import numpy as np
import pytest
import scipy.stats

import fusile as fs
from fusile import nn
from fusile.nn.quantized import converting, normal_float
from fusile.nn.quantized.normal_float import LEVELS
from tests.nn.test_quantized import linear, normal, quantized
from tests.test_decoding import assert_close, temporary_bytes


def nf4(weight):
    return quantized(linear(weight), "nf4").weight


def test_the_levels_are_the_papers():
    above, below = (scipy.stats.norm.ppf(np.linspace(0.9677083, 0.5, count)[:-1]) for count in (9, 8))
    np.testing.assert_allclose(LEVELS, np.sort([*above, 0, *-below]) / above[0], atol=1e-6)
    np.testing.assert_allclose(LEVELS[[0, 1, 7, 8, 14, 15]], [-1, -0.6961928, 0, 0.0795803, 0.7229568, 1], atol=1e-6)


@pytest.mark.parametrize("shape", [(256, 512), (90, 192), (301, 65), (1000, 7), (1, 20000)])
def test_any_width_is_under_12_percent_and_4_2_bits(shape):
    weight = normal(*shape)
    matrix = nf4(weight)
    assert repr(matrix) == f"nf4{list(shape)}"
    assert np.linalg.norm(matrix.dequantize() - weight) < 0.1 * np.linalg.norm(weight)
    assert 8 * sum(array.nbytes for array in nn.arrays(matrix).values()) < 4.2 * weight.size
    np.testing.assert_array_equal(matrix[np.array([-1, 0])], matrix.dequantize()[[-1, 0]])


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_each_weight_gets_its_nearest_level_whatever_the_other_blocks_hold(magnitude):
    weight = normal(40, 64) * np.geomspace(magnitude / 1e4, magnitude, 40, dtype=np.float32)[:, None]
    weight[5], weight[6, ::2] = 0, 0
    decoded = nf4(weight).dequantize()
    assert not decoded[weight == 0].any()
    weight, decoded = np.delete(weight, 5, 0), np.delete(decoded, 5, 0)
    scales = np.abs(decoded).max(1, keepdims=True)
    np.testing.assert_allclose(scales[:, 0], np.abs(weight).max(1), rtol=1 / 32)
    np.testing.assert_array_equal(decoded, scales * LEVELS[np.abs((weight / scales)[..., None] - LEVELS).argmin(-1)])
    assert not nf4(np.zeros((2, 3), np.float32)).dequantize().any()


@pytest.mark.parametrize("width", [50, 128])
def test_pieces_and_layout_do_not_change_the_codes(width, monkeypatch):
    weight = normal(333, width)
    whole = nf4(weight).dequantize()
    monkeypatch.setattr(converting, "_PIECE", 1000)
    np.testing.assert_array_equal(nf4(np.asfortranarray(weight)).dequantize(), whole)


@pytest.mark.parametrize("shape", [(701, 24), (5, 80), (3, 96)])
def test_packing_codes_by_runs_changes_no_weight(shape, monkeypatch):
    weight, rows = normal(*shape), np.array([[2, -1], [0, 2]])
    in_runs = nf4(weight)
    whole, some = in_runs.dequantize(), in_runs[rows]
    monkeypatch.setattr(normal_float, "_LEAST_RUN", normal_float.BLOCK)
    np.testing.assert_array_equal(whole, nf4(weight).dequantize())
    np.testing.assert_array_equal(some, whole[rows])


@pytest.mark.parametrize(
    "rows, run", [(1, 32), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 8), (20, 16)])]
)
def test_a_product_of_rows_in_runs_stores_at_most_their_scales(rows, run, target):
    layer, x = quantized(linear(normal(64, 192 + run)), "nf4"), normal(rows, 192 + run)
    program = fs.jit(lambda layer, x: layer(x)).compile(layer, x)
    assert_close(program(layer, x), x @ layer.weight.T)
    assert temporary_bytes(program) <= layer.weight.dequantize().nbytes // run


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.slow), 20])
def test_a_width_that_blocks_do_not_divide_is_decoded_in_the_product(rows, target):
    layer, x = quantized(linear(normal(75, 230)), "nf4"), normal(rows, 230)
    program = fs.jit(lambda layer, x: layer(x)).compile(layer, x)
    assert_close(program(layer, x), x @ layer.weight.T)
    assert temporary_bytes(program) < 75 * 230 // 8
