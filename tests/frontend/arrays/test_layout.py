"""The model of strides agrees with NumPy on every small case."""

import itertools

import numpy as np

from fusile.frontend.arrays import layout

SHAPES = [(2, 3, 4), (4, 1, 6), (1, 6, 4), (2, 2, 6)]


def strides_of(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def views(shape):
    """Arrays of `shape` in every order of axes, each axis dense, strided or reversed."""
    for order, steps in itertools.product(itertools.permutations(range(3)), itertools.product((1, 2, -1), repeat=3)):
        memory = np.empty([shape[axis] * abs(steps[axis]) for axis in order]).transpose(np.argsort(order))
        yield memory[tuple(slice(None, None, step) for step in steps)]


def significant(shape, strides):
    return [stride for size, stride in zip(shape, strides) if size > 1]


def test_a_reshape_is_a_view_when_numpys_is():
    for shape, target in itertools.product(SHAPES, [*SHAPES, (24,), (6, 4), (2, 12), (2, 1, 3, 2, 2, 1)]):
        for array in views(shape):
            reshaped, strides = array.reshape(target), layout.reshaped_strides(shape, strides_of(array), target)
            assert (strides is not None) == np.shares_memory(array, reshaped)
            assert strides is None or significant(target, strides) == significant(target, strides_of(reshaped))


def test_a_copy_has_numpys_order():
    for shape in SHAPES:
        for array in views(shape):
            strides = layout.dense_strides(shape, layout.memory_order(shape, strides_of(array)))
            assert significant(shape, strides) == significant(shape, strides_of(array.copy("K")))


def test_a_ufunc_result_has_numpys_order():
    shape = SHAPES[0]
    others = [*list(views(shape))[::27], *list(views((2, 1, 4)))[::27], np.empty((4, 3)).T, np.empty(4)]
    for a, b in itertools.product(list(views(shape))[::5], others):
        order = layout.shared_order(3, [(x.shape, strides_of(x)) for x in (a, b)])
        assert layout.dense_strides(shape, order) == strides_of(np.equal(a, b))
