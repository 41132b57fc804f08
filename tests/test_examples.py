import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_ode_is_fitted(capsys):
    runpy.run_path(str(EXAMPLES / "fit_ode.py"), run_name="__main__")
    guess, true, fitted = np.array([line.split()[-3:] for line in capsys.readouterr().out.splitlines()[1:]], float).T
    assert len(true) == 6 and np.all(np.abs(guess / true - 1)[:4] > 0.2)
    # The counts have 10% of noise, and there are 400 of them.
    np.testing.assert_allclose(fitted, true, rtol=0.03)
