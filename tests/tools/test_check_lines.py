"""The line that `check` names, for faults planted in each stage, for honest differences, and for NaNs."""

import importlib
import inspect
import sys

import numpy as np
import pytest

import fusile as fs
from fusile.dialects import verify
from fusile.frontend.trace import Trace
from fusile.passes import pipeline

X = np.linspace(0.1, 2, 24, dtype=np.float32).reshape(4, 6)
SIGNED = X - 1


def line(function, text):
    lines, first = inspect.getsourcelines(function)
    number = first + next(number for number, source in enumerate(lines) if text in source)
    return f"{inspect.getsourcefile(function)}:{number}"


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Makes a stage, and so all that follow, compute one op in place of another."""
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))

    def plant(stage, old="sin", new="cos", keeps_lines=True):
        def swapped(module):
            return verify.parse(verify.to_text(module, keeps_lines).replace(f'.{old}"', f'.{new}"'))

        if stage == "traced":
            op = Trace.op
            broken = lambda self, name, /, *args, **kwargs: op(self, new if name == old else name, *args, **kwargs)  # noqa: E731
            # Our own frames are hidden from the search for the user's line.
            broken.__code__ = broken.__code__.replace(co_filename=op.__code__.co_filename)
            monkeypatch.setattr(Trace, "op", broken)
        else:
            name = "tiled" if stage == "code" else stage
            sound = pipeline.STAGES[name]
            monkeypatch.setitem(pipeline.STAGES, name, lambda module, target: sound(swapped(module), target))

    return plant


def straight(x):
    unused = np.sin(x * 3)
    a = np.exp(x).T
    b = np.sin(a) + 1
    c = b - b.max(axis=0)
    return c * 2, np.where(x < 100, x, unused)


def looped(x):
    def late(v):
        w = np.sin(v) * 2
        return w + 1

    def step(i, v):
        v = v * 0.9 + 0.1
        return fs.cond(i > 2, late, lambda v: v, v)

    y = fs.fori_loop(0, 6, step, x)
    return y.sum(axis=0)


def scanned(x):
    def step(total, row):
        wave = np.sin(total + row)
        return total + wave, wave * 2

    _, rows = fs.scan(step, x[0], x)
    return rows @ x.T


def rolled(x):
    u = np.tile(x, (8, 1))
    for step in range(1, 32):
        u[:step] *= 0.99
        u[step] += np.sin(u[step - 1])
        u -= 0.01
    return u


STAGES = ["traced", "optimized", "fused", "code"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("function", "text"),
    [
        (straight, "b = np"),
        (rolled, "np.sin"),
        (looped, "np.sin"),
        pytest.param(scanned, "np.sin", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_traced_to_its_stage_and_line(function, text, stage, plant):
    plant(stage)
    before = sys.gettrace()
    comparison = fs.check(function, X)
    assert (comparison.stage, comparison.line) == (stage, line(function, text)), comparison
    assert comparison.line in str(comparison) and "np.sin" in str(comparison) and "cancel" not in str(comparison)
    assert (comparison.kernel is not None) == (stage == "code") and sys.gettrace() is before
    assert comparison.kernel is None or comparison.kernel in str(comparison)


@pytest.mark.parametrize("stage", STAGES)
def test_a_helper_in_another_file_and_complex_numbers(stage, plant, tmp_path, monkeypatch):
    (tmp_path / "waves.py").write_text(
        "import numpy as np\n\ndef wave(z):\n    y = np.arctan(z.real)\n    return y * z\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "waves", raising=False)
    waves = importlib.import_module("waves")
    plant(stage, "arctan", "tanh")
    comparison = fs.check(lambda z: waves.wave(z + 1) * 2, (X + 1j).T)
    assert (comparison.stage, comparison.line) == (stage, f"{tmp_path / 'waves.py'}:4"), comparison


def test_a_pass_that_also_loses_its_locations(plant):
    plant("optimized", keeps_lines=False)
    assert fs.check(straight, X).line == line(straight, "b = np")


def test_a_fault_in_triton_code(plant):
    pytest.importorskip("triton")
    plant("code")
    comparison = fs.check(fs.jit(straight, target="triton-interpreter", dynamic={"x": {0: "B"}}), X)
    assert (comparison.stage, comparison.line) == ("code", line(straight, "b = np"))


def test_a_fault_that_no_kernel_has_alone(monkeypatch):
    jitted = fs.jit(straight)
    program = jitted.compile(X)
    launch = program._launch
    monkeypatch.setattr(program, "_launch", lambda *operands: tuple(x + 1 for x in launch(*operands)))
    comparison = fs.check(jitted, X)
    assert (comparison.stage, comparison.line) == ("code", line(straight, "return")) and "alone" in str(comparison)


def test_cancellation_is_named_as_such():
    def residue(x):
        scaled = x * 3
        centred = scaled - scaled.mean()
        total = centred.sum()
        return total * 1

    comparison = fs.check(residue, np.random.default_rng(0).random(100_000, np.float32))
    assert not comparison and comparison.line == line(residue, "total =") and "cancellation" in str(comparison)


def test_exceptions_have_lines():
    def branchy(x):
        y = x + 1
        return y if y.sum() > 0 else -y

    assert fs.check(branchy, X).line == line(branchy, "return")


@pytest.mark.parametrize("stage", ["traced", "fused", "code"])
def test_a_fault_that_shows_as_an_exception(stage, plant):
    def looked_up(x):
        position = np.sin(x / 8) * 20
        return x[0, position.astype(int)]

    plant(stage)
    comparison = fs.check(looked_up, X)
    assert (comparison.where, comparison.stage, comparison.line) == ("exception", stage, line(looked_up, "np.sin"))


def test_a_nan_that_numpy_gives_too():
    def entropy(x):
        guarded = np.where(x > 0, np.sqrt(x), 0)
        cut = np.arcsin(x * 3)[2, :1]
        logs = np.log(x + guarded)
        return (logs.T @ x).sum(axis=0) + cut

    comparison = fs.check(entropy, SIGNED)
    assert comparison and (comparison.stage, comparison.line) == (None, None)
    assert (comparison.nan_stage, comparison.nan_line) == ("traced", line(entropy, "logs ="))
    assert "log(-0.9) at [0, 0]" in str(comparison) and "np.log(x + guarded)" in str(comparison)
    assert "sqrt" not in str(comparison) and "arcsin" not in str(comparison)

    discarded = fs.check(lambda x: np.where(x > 0, np.sqrt(x), 0), SIGNED)
    assert discarded.nan_stage is None and str(discarded) == "It agrees with NumPy."


def test_a_nan_in_one_turn_of_a_loop_and_through_indexing():
    def decay(x):
        def step(level, row):
            level = level - 1
            return level, row * np.sqrt(level)

        _, rows = fs.scan(step, np.float32(2.5), x)
        sums = np.zeros(4, np.float32)
        np.add.at(sums, np.array([3, 1, 1, 0]), np.sort(rows, axis=1).cumsum(axis=1)[:, -1])
        return sums[np.array([1, 3])]

    comparison = fs.check(decay, X)
    assert comparison and comparison.nan_line == line(decay, "sqrt") and "run 2 times before" in str(comparison)


def test_a_nan_that_an_input_brings():
    holed = X.copy()
    holed[1, 2] = np.nan
    comparison = fs.check(lambda a, data: np.exp(data["x"]) + a, X, {"x": holed})
    assert comparison and (comparison.nan_stage, comparison.nan_line) == ("traced", None)
    assert "`data['x']`, at [1, 2]" in str(comparison)
    assert "`rate`" in str(fs.check(lambda x, rate: x * (rate / 2), X, float("nan")))
    assert "value `x`" in str(fs.check(lambda x: x, holed))
    assert str(fs.check(lambda x: x[0] + 1, holed)) == "It agrees with NumPy."


def test_the_overflow_behind_a_nan_and_a_formula_that_passes_one_on():
    def middle(x):
        e = np.exp(x * 100)
        share = e / e.sum(axis=1, keepdims=True)
        return np.median(share, axis=1)

    comparison = fs.check(middle, X)
    assert comparison and comparison.nan_line == line(middle, "share =") and "divide(inf, inf)" in str(comparison)
    assert f"{line(middle, 'e =')}\n    e = np.exp" in str(comparison).partition("The infinity comes from exp(")[2]


def test_a_nan_in_a_derivative():
    def norm(x):
        squares = (x * x).sum()
        return np.sqrt(squares - 100)

    assert fs.check(fs.grad(norm), X).nan_line == line(norm, "sqrt")


@pytest.mark.parametrize("stage", STAGES)
def test_a_nan_that_a_fault_makes(stage, plant):
    def rooted(x):
        shifted = np.cosh(x) - 1
        root = np.sqrt(shifted)
        return root * 2

    plant(stage, "cosh", "cos")
    comparison = fs.check(rooted, X)
    assert (comparison.stage, comparison.line) == (stage, line(rooted, "cosh")), comparison
    assert (comparison.nan_stage, comparison.nan_line) == (stage, line(rooted, "sqrt")), comparison
