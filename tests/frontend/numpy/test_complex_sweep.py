"""Each supported function, called in several ways with complex input, gives NumPy's answer or a clear refusal."""

import numpy as np
import pytest
import scipy.special

import fusile as fs
from fusile.frontend.arrays.dispatch import FUNCTIONS
from fusile.frontend.numpy import lookup
from tests.oracle import Outcome, sample

ARRAYS_ONLY = ["z", "z, w", "v, v", "x, z", "z, x"]
CALLS = [
    *ARRAYS_ONLY,
    "v",
    "z, 1",
    "v, 1j",
    "v, v, v",
    "x[0], x[0], v",
    "z, axis=1",
    "v, c, 4",
    "x > 0, z, w",
    "[z, x]",
]
OTHERWISE = set("empty empty_like partition argpartition allclose array_equal array_equiv as_strided lexsort".split())
"""Their results are unspecified, or are stated to differ in type."""
EVERY = {
    function
    for function in [*FUNCTIONS, *vars(np).values(), *(getattr(scipy.special, name) for name in scipy.special.__all__)]
    if callable(function) and not isinstance(function, type) and lookup(function)
}


@pytest.mark.slow
def test_every_function():
    z, w = (sample((3, 3), np.complex64, seed) + 0.125 for seed in range(2))
    arguments = z, w, z[1].copy(), sample((3, 3), np.float32, 5), 1.5 - 0.25j
    failures, agreements = [], 0
    for function in sorted((f for f in EVERY if f.__name__ not in OTHERWISE), key=lambda f: f.__name__):
        for call in CALLS:
            case = eval(f"lambda z, w, v, x, c: function({call})", {"function": function})
            expected = Outcome.of(case, arguments)
            lacks_loop = isinstance(function, np.ufunc) and call in ARRAYS_ONLY
            if expected.error is not None and not lacks_loop:
                continue
            try:
                actual = Outcome.of(lambda *given, case=case: fs.jit(case)._interpret(given, {}), arguments)
                actual.assert_like(expected, scale=10, layout=False)
                agreements += 1
            except fs.Error:
                pass
            except AssertionError as error:
                failures.append(f"{function.__name__}({call}): {error}")
    assert not failures, "\n".join(failures)
    assert agreements > 1000
