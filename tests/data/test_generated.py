import numpy as np
import pytest

import fusile as fs

CLASSES = {"moons": 2, "circles": 2, "spirals": 2, "blobs": 3, "xor": 2, "ring": 8, "shapes": 4}
GOLDEN = {
    "moons": [-1.750788, -0.560723],
    "circles": [3.320401, 1.30557],
    "spirals": [2.010256, -0.944055],
    "blobs": [-3.401581, -2.296721],
    "xor": [-0.364016, -0.721083],
    "ring": [2.903443, 2.615998],
    "shapes": [-1.24098, 9.281895],
    "sine": [-4.197683, -2.732639],
}


@pytest.mark.parametrize("name", CLASSES)
def test_classes_are_balanced_and_shuffled(name):
    x, y = getattr(fs.data, name)(101)
    assert (x.dtype, y.dtype, y.shape) == (np.float32, np.int64, (101,))
    assert x.shape == ((101, 1, 16, 16) if name == "shapes" else (101, 2))
    assert x.flags.c_contiguous
    counts = np.bincount(y)
    assert len(counts) == CLASSES[name] and np.ptp(counts) <= 1
    assert len(set(np.diff(y) % CLASSES[name])) > 1


@pytest.mark.parametrize("name", [*CLASSES, "sine"])
def test_the_numbers_are_those_of_the_first_release(name):
    x, y = getattr(fs.data, name)(20, seed=7)
    sums = [float(array.ravel().astype(float) @ np.cos(np.arange(array.size))) for array in (x, y)]
    np.testing.assert_allclose(sums, GOLDEN[name], atol=1e-5, rtol=0)
    assert not np.array_equal(x, getattr(fs.data, name)(20, seed=8)[0])


def test_without_noise_points_lie_on_their_curves():
    def points(make, **options):
        x, y = make(200, noise=0, **options)
        return x[:, 0] + 1j * x[:, 1], y

    z, y = points(fs.data.moons)
    np.testing.assert_allclose(abs(z - y * (1 + 0.5j)), 1, atol=1e-6)
    assert (z.imag[y == 0] >= 0).all() and (z.imag[y == 1] <= 0.5).all()
    z, y = points(fs.data.circles)
    np.testing.assert_allclose(abs(z), np.where(y, 0.5, 1), atol=1e-6)
    z, y = points(fs.data.spirals, classes=3, turns=2)
    np.testing.assert_allclose(z / abs(z), np.exp(2j * np.pi * (2 * (abs(z) - 0.1) / 0.9 + y / 3)), atol=1e-4)
    z, y = points(fs.data.ring, modes=5, radius=3)
    np.testing.assert_allclose(z, 3 * np.exp(2j * np.pi * y / 5), atol=1e-6)
    z, y = points(fs.data.xor)
    np.testing.assert_array_equal(y, z.real * z.imag < 0)
    z, y = points(fs.data.blobs, centers=[[0, 1], [2, 3]])
    np.testing.assert_array_equal(z, np.where(y, 2 + 3j, 1j))


def test_noise_is_a_standard_deviation():
    x, y = fs.data.sine(4000, noise=0.3)
    assert x.shape == y.shape == (4000, 1) and x.dtype == y.dtype == np.float32
    assert np.std(y - np.sin(x)) == pytest.approx(0.3, rel=0.05)


def test_blobs_stay_where_they_are_for_every_seed():
    first, second = (np.unique(fs.data.blobs(50, centers=6, features=3, noise=0, seed=s)[0], axis=0) for s in (0, 1))
    np.testing.assert_array_equal(first, second)
    assert first.shape == (6, 3)
    assert np.sort(np.linalg.norm(first[:, None] - first, axis=-1))[:, 1].min() > 4


def test_each_shape_fills_its_share_of_its_box():
    x, y = fs.data.shapes(40, size=64, noise=0)
    assert x.min() == 0 and x.max() == 1
    widths = x[:, 0].max(axis=1).sum(axis=1)
    np.testing.assert_allclose(x.sum(axis=(1, 2, 3)) / widths**2, np.array([np.pi / 4, 1, 1 / 2, 7 / 16])[y], atol=0.04)


@pytest.mark.parametrize(
    "name, options",
    [
        ("moons", {"n": 0}),
        ("moons", {"n": 1e3}),
        ("sine", {"noise": -1}),
        ("xor", {"seed": 0.5}),
        ("spirals", {"classes": 0}),
        ("ring", {"modes": 0}),
        ("shapes", {"size": 4}),
        ("blobs", {"centers": [1, 2]}),
        ("blobs", {"features": 3, "centers": [[1, 2]]}),
    ],
)
def test_a_bad_option_is_named(name, options):
    with pytest.raises(fs.Error, match=rf"\b{next(iter(options))}\b"):
        getattr(fs.data, name)(**options)
