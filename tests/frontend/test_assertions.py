import numpy as np
import pytest

import fusile as fs


def checked(ages):
    fs.require((ages >= 0) & (ages < 200), "The age {} is {unlikely}.", ages)
    return ages + 1


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: fs.jit(f), lambda f: fs.jit(fs.vmap(f))])
def test_a_condition_on_arrays(wrap, target):
    function = wrap(checked)
    assert function(np.array([[1, 2]])).tolist() == [[2, 3]]
    assert function(np.zeros((1, 0), np.uint8)).shape == (1, 0)
    for ages, culprit in [([[5, -3]], -3), ([[-3, 300]], 300)]:
        with pytest.raises(ValueError, match=f"The age {culprit} is {{unlikely}}") as raised:
            function(np.array(ages))
        assert isinstance(raised.value, fs.Error)


def test_a_condition_that_is_known_when_tracing():
    assert fs.jit(lambda: checked(np.arange(2)))().tolist() == [1, 2]
    with pytest.raises(ValueError, match="The age -1"):
        fs.jit(lambda: checked(np.arange(2) - 1)).compile()
    positive = fs.jit(lambda n: fs.require(n > 0, "No."))
    positive(1)
    with pytest.raises(ValueError, match="No."):
        positive(0)


@pytest.mark.parametrize("arguments", [(np.ones(2), "No."), (True, None), (np.ones(2, bool), "{}", np.ones(2))])
def test_wrong_arguments(arguments):
    with pytest.raises(TypeError, match="Fix"):
        fs.require(*arguments)
