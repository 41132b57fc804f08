import functools
import math

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import close, matches_torch, normal, quietly
from tests.nn.pytorch import both_ways, load_torch
from tests.oracle import bfloat16

REDUCTIONS = ("mean", "sum", "none")
LOGITS = normal(6, 4) * 3
LABELS = np.array([0, 3, -100, 1, 3, 2])
SHARES = nn.softmax(normal(6, 4, seed=1) + [0, 0, -np.inf, 0])
WEIGHT = np.array([0.5, 2, 0, 1.5])


def compare(loss, name, *args, **options):
    """Every reduction at once. The arrays of integers are not differentiated."""
    torch = load_torch()
    floats, fixed = [x for x in args if x.dtype.kind == "f"], [x for x in args if x.dtype.kind != "f"]
    converted = {key: torch.tensor(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}

    def ours(*floats):
        return np.concatenate([loss(*floats, *fixed, reduction=how, **options).ravel() for how in REDUCTIONS])

    def theirs(*floats):
        run = functools.partial(getattr(torch.nn.functional, name), *floats, *map(torch.tensor, fixed), **converted)
        return torch.cat([run(reduction=how).ravel() for how in REDUCTIONS])

    matches_torch(ours, theirs, *floats)


@pytest.mark.parametrize(
    "loss, name, options",
    [(nn.mse, "mse_loss", {}), (nn.mae, "l1_loss", {}), (nn.huber, "huber_loss", {"delta": 1.5})],
)
def test_regression_is_pytorchs(loss, name, options):
    prediction = np.array([[0, 1.5, -1.5, 0.25], [7, -3, 2, 1]], np.float32)
    compare(loss, name, prediction, prediction * np.float32([[0], [0.6]]), **options)


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.slow), {"weight": np.arange(6.0)[:, None], "pos_weight": WEIGHT}]
)
def test_binary_cross_entropy_is_pytorchs(options):
    logits = LOGITS * [0, 1, 10, 1]
    compare(nn.binary_cross_entropy, "binary_cross_entropy_with_logits", logits, SHARES, **options)


@pytest.mark.parametrize("y", [LABELS, SHARES], ids=["labels", "probabilities"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        {"weight": WEIGHT, "label_smoothing": 0.2},
        pytest.param({"weight": WEIGHT}, marks=pytest.mark.slow),
        pytest.param({"label_smoothing": 0.2}, marks=pytest.mark.slow),
        pytest.param({"label_smoothing": 1}, marks=pytest.mark.slow),
    ],
)
def test_cross_entropy_is_pytorchs(y, options):
    compare(nn.cross_entropy, "cross_entropy", LOGITS, y, **options)


def test_classes_on_another_axis():
    torch, logits, labels = load_torch(), normal(2, 4, 3), np.array([[0, 1, 3], [2, 1, 0]], np.uint8)
    for y, options in [(labels, {"ignore_index": 1}), (nn.softmax(-logits, 1), {})]:
        tensors = torch.tensor(logits), torch.tensor(y if y.ndim == 3 else y.astype(int))
        expected = torch.nn.functional.cross_entropy(*tensors, reduction="none", **options)
        close(nn.cross_entropy(logits, y, axis=1, reduction="none", **options), expected.numpy())


def test_labels_of_any_integer_dtype():
    logits, labels = normal(3, 300), np.array([1, 0, 1])
    for dtype in (bool, np.int8, np.uint8, np.uint64):
        assert nn.cross_entropy(logits, labels.astype(dtype)) == nn.cross_entropy(logits, labels)
        assert nn.binary_cross_entropy(logits[:, 0], labels.astype(dtype)) == nn.binary_cross_entropy(
            logits[:, 0], labels
        )
    close(nn.cross_entropy([0.0, 0.0], 1), math.log(2))


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(np.float16, marks=pytest.mark.slow), np.float32, pytest.param(np.float64, marks=pytest.mark.slow)],
)
def test_the_greatest_logits(dtype):
    def losses(x):
        labels, yes = np.array([1, 1, 0, 0]), np.array([[0, 1]] * 4, dtype)
        return [
            fs.value_and_grad(loss)(x) if differentiates else (loss(x), None)
            for loss in [
                lambda x: nn.cross_entropy(x, labels),
                lambda x: nn.cross_entropy(x, labels, reduction="sum"),
                lambda x: nn.cross_entropy(x, np.eye(2)[labels]),
                lambda x: nn.binary_cross_entropy(x, yes),
                lambda x: nn.mae(x, 0 * yes),
                lambda x: nn.huber(x, -fs.stop_gradient(x)),
            ]
        ]

    most = float(np.finfo(dtype).max)
    big = 0.75 * most
    x, pull = np.array([[big, -big]] * 4, dtype), np.array([[1, -1]] * 4)
    wrong = pull * [[1], [1], [0], [0]]
    expected = [(big, wrong / 4), (most, wrong), (big, wrong / 4), (big, pull / 8), (big, pull / 8), (most, pull / 8)]
    for differentiates in (False, True):
        for (value, gradient), wanted in zip(quietly(fs.jit(losses) if differentiates else losses, x), expected):
            assert value.dtype == dtype
            close(value, wanted[0])
            if differentiates:
                close(gradient, wanted[1])


@both_ways
def test_a_square_may_overflow_where_its_mean_does_not(wrap):
    x = np.zeros(100, np.float32)
    x[0] = 1e20
    close(quietly(wrap(nn.mse), x, 0 * x), 1e38)
    assert quietly(wrap(nn.mse), x * 1e18, 0 * x) == np.finfo(np.float32).max


def test_zero_times_infinity_is_zero(target):
    def losses(x):
        return np.stack(
            [
                nn.cross_entropy(x[:1], np.array([[0.5, 0.5, 0]])),
                nn.cross_entropy(x, np.array([0, -100])),
                nn.cross_entropy(x[:1], np.array([0]), label_smoothing=0.5, weight=[1, 1, 0]),
                nn.cross_entropy(x, np.array([-100, -100])),
                nn.binary_cross_entropy(x[1], np.array([0, 1, 0.5]), weight=[1, 1, 0]),
            ]
        )

    x = np.array([[0, 0, -np.inf], [-np.inf, np.inf, np.inf]], np.float32)
    y, (gradient,) = fs.jit(lambda x: (losses(x), (fs.grad(lambda x: losses(x).sum())(x),)))(x)
    for values in (y, quietly(losses, x)):
        close(values, np.array([1, 1, 5 / 6, 0, 0]) * math.log(2))
    close(gradient, [[-0.75, 0.75, 0], [0, 0, 0]])


def test_binary_slopes_are_exact_at_zero_and_far_from_it():
    def loss(x, y):
        return nn.binary_cross_entropy(x, y, reduction="sum")

    def slopes(x, y):
        curvature = fs.grad(lambda x: fs.grad(loss)(x, y).sum())(x)
        return *fs.grad(loss, argnums=(0, 1))(x, y), curvature, fs.jvp(lambda x: loss(x, y), (x,), (np.ones(4),))[1]

    x, tail = np.array([0, 50, -50, np.inf]), math.exp(-50)
    expected = [0.25, -tail, tail, 0], -x, [0.25, tail, tail, 0], 0.25
    for ours, wanted in zip(fs.jit(slopes)(x, np.array([0.25, 1, 0, 1])), expected, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-12)


def test_what_is_truly_not_finite_shows():
    assert quietly(nn.cross_entropy, np.array([[0, -np.inf]]), [1]) == np.inf
    assert quietly(nn.mse, [np.inf], [0]) == np.inf
    for loss in (nn.mse, nn.mae, nn.huber, nn.binary_cross_entropy, nn.cross_entropy):
        assert np.isnan(loss(np.array([[np.nan, 0]]), np.array([[0.0, 1]])))


def test_bfloat16_is_summed_wide():
    logits, labels = np.zeros((2, 5000), bfloat16), np.array([0, 4999])
    for loss in (nn.cross_entropy, fs.jit(nn.cross_entropy)):
        assert loss(logits, labels).dtype == bfloat16
        close(loss(logits, labels), math.log(5000))
    assert nn.mse(logits + 1, logits) == nn.mae(logits + 1, logits) == 1


def test_any_batch_size_and_mapping():
    specs = fs.Spec(("B", 4), "float64"), fs.Spec(("B",), "int64")
    program = fs.jit(fs.value_and_grad(nn.cross_entropy)).compile(*specs)
    for size in (0, 1, 6):
        value, gradient = program(LOGITS[:size], LABELS[:size])
        with fs.eager():
            expected = fs.value_and_grad(nn.cross_entropy)(LOGITS[:size], LABELS[:size])
        close(value, expected[0])
        close(gradient, expected[1])
        assert (value == 0) == (size == 0)
    assert "scatter" not in program.stages["optimized"]
    close(fs.vmap(nn.cross_entropy)(LOGITS, LABELS), nn.cross_entropy(LOGITS, LABELS, reduction="none"))


@pytest.mark.parametrize("wrap", [lambda f: f, fs.jit, fs.grad], ids=["plain", "compiled", "gradient"])
def test_labels_out_of_range(wrap):
    for label in (4, -1, 2**32):
        with pytest.raises(fs.Error, match=f"The label {label} is out of range for 4 classes"):
            wrap(nn.cross_entropy)(LOGITS, np.where(LABELS == 1, label, LABELS))
    with pytest.raises(fs.Error, match="The label -1 is out of range for 2 classes"):
        wrap(nn.binary_cross_entropy)(np.zeros(2), np.array([1, -1]))
    with pytest.raises(fs.Error, match="not from 0 to 1"):
        wrap(nn.cross_entropy)(LOGITS, LOGITS)


@both_ways
@pytest.mark.parametrize(
    "loss, y, options, message",
    [
        (nn.mse, LOGITS[0], {}, r"shape \(6, 4\), but `y` has the shape \(4,\)"),
        (nn.binary_cross_entropy, SHARES[:, :1], {}, "does not broadcast them"),
        (nn.binary_cross_entropy, SHARES, {"weight": np.ones((2, 6, 4))}, "`weight` has the shape"),
        (nn.huber, LOGITS, {"delta": 0}, "`delta` must be above 0"),
        (nn.mae, LOGITS, {"reduction": None}, "`reduction` must be one of"),
        (nn.mae, None, {}, "`y` is a NoneType"),
        (nn.cross_entropy, LABELS * 1.0, {}, "Labels are integers, but `y` has the dtype float64"),
        (nn.cross_entropy, LABELS[:, None], {}, r"integer labels of the shape \(6,\)"),
        (nn.cross_entropy, np.ones((6, 4), int), {}, r"float probabilities of the shape \(6, 4\)"),
        (nn.cross_entropy, LABELS, {"weight": [1, 2]}, "there are 4 classes"),
        (nn.cross_entropy, LABELS, {"label_smoothing": 2}, "`label_smoothing` must be from 0 to 1"),
        (nn.cross_entropy, LABELS, {"ignore_index": None}, "The label -100"),
    ],
)
def test_bad_arguments(wrap, loss, y, options, message):
    with pytest.raises(fs.Error, match=message):
        wrap(loss)(LOGITS, y, **options)
