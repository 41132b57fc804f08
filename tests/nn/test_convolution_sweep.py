"""Plain and transposed convolutions of random odd shapes against PyTorch, with gradients and a symbolic batch."""

import numpy as np
import pytest

import fusile as fs
from fusile.nn import convolution
from tests.oracle import assert_same

torch = pytest.importorskip("torch")


def draw(seed):
    """Every fourth has enough work on two axes for Winograd's method."""
    rng, is_large, is_transposed = np.random.default_rng(seed), seed % 8 > 5, bool(seed % 2)
    rank = 2 if is_large else int(rng.choice([1, 2, 2, 3]))

    def each(*choices):
        return tuple(rng.choice(choices, rank).tolist())

    if is_large:
        size, stride, dilation, places = each(3, 4, 4, 5), each(1, 2, 2), (1, 1), each(7, 8, 12, 15, 19, 24)
        batch, groups, (inputs, outputs) = 11, 1, rng.integers(40, 90, 2).tolist()
    else:
        size, stride, dilation = each(1, 2, 3, 4, 5), each(*(1, 1, 2, 2, 3, 5)[: 7 - rank]), each(1, 1, 1, 2, 3)
        places = (*each(1, 2, 5, 6)[1:], int(rng.choice([1, 4, 7, 16, 27])))
        batch, groups, (inputs, outputs) = 3, int(rng.choice([1, 1, 2, 5])), rng.choice([1, 2, 3, 6, 17], 2).tolist()
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation)]
    padding = tuple(int(rng.integers((span + 1) // 2)) for span in spans)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if is_transposed:
        options["output_padding"] = tuple(int(rng.integers(max(pair))) for pair in zip(stride, dilation))
        return (batch, groups * inputs, *places), (groups * inputs, outputs, *size), options
    sides = [(n - 1) * step + span - 2 * side + seed % 3 for n, step, span, side in zip(places, stride, spans, padding)]
    return (batch, groups * inputs, *sides), (groups * outputs, inputs, *size), options


def ours(x, w, stride, padding, dilation, groups, output_padding=None):
    """Of any rank, as the ONNX importer calls them."""
    if output_padding is None:
        return convolution.convolve("conv", w.ndim - 2, x, w, None, groups, stride, padding, dilation)
    options = stride, padding, output_padding, dilation
    return convolution.convolve_transposed("conv", w.ndim - 2, x, w, None, groups, *options)


def theirs(x, w, options):
    """The result, a cotangent for it, and the gradients."""
    name = f"conv{'_transpose' * ('output_padding' in options)}{w.ndim - 2}d"
    x, w = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, w))
    with torch.enable_grad():
        y = getattr(torch.nn.functional, name)(x, w, **options)
    g = torch.tensor(np.random.default_rng(0).standard_normal(y.shape, np.float32))
    return [array.detach().float().numpy() for array in (y, g, *torch.autograd.grad(y, (x, w), g.double()))]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(96))
def test_results_and_gradients_are_pytorchs(seed):
    *shapes, options = draw(seed)
    x, w = (np.random.default_rng(seed).standard_normal(shape, np.float32) for shape in shapes)

    @fs.jit(dynamic={"x": {0: "N"}, "g": {0: "N"}} if seed % 5 < 2 else None)
    def both(x, w, g):
        y, pull = fs.vjp(lambda x, w: ours(x, w, **options), x, w)
        return y, *pull(g)

    for part in (x, x[:2]) if seed % 5 < 2 else (x,):
        y, g, *gradients = theirs(part, w, options)
        for actual, expected in zip((ours(part, w, **options), *both(part, w, g)), (y, y, *gradients)):
            assert_same(actual, expected, 4 * np.abs(expected).max(initial=1))
