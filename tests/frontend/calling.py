"""Comparing a jitted function with the plain one, as a caller sees them."""

import copy
import dataclasses
import linecache

import numpy as np
import pytest

import fusile as fs

X = np.arange(1.0, 7.0).reshape(2, 3)
X.flags.writeable = False


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), rtol=1e-12 if expected.itemsize == 8 else 1e-6
        )
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif dataclasses.is_dataclass(expected):
        assert_same(*([getattr(one, field.name) for field in dataclasses.fields(one)] for one in (actual, expected)))
    else:
        assert repr(actual) == repr(expected)


def agrees(jitted, *args, **kwargs):
    """Both give the same result, and leave the arguments the same."""
    theirs = copy.deepcopy((args, kwargs))
    expected = jitted.__wrapped__(*theirs[0], **theirs[1])
    assert_same(jitted(*args, **kwargs), expected)
    assert_same((args, kwargs), theirs)


def programs(jitted):
    return len(jitted._programs)


def refusal(function, *args, kind=fs.Error, line=None, **kwargs):
    """The message of the error that a call raises. It must point at a test's line that holds `line`, and give a fix."""
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    error = caught.value
    assert isinstance(error, fs.Error)
    assert f"{error.place.file}:{error.place.line}" in str(error)
    assert "\nFix: " in str(error)
    if line:
        assert line in linecache.getline(error.place.file, error.place.line)
    return str(error)
