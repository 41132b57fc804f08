"""examples/neuralscript/host.c, with each network beside it."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from tests.backends.cpu.standalone.hosting import valgrind
from tests.tools.ns_runtime.native import Library, run

EXAMPLES = Path(__file__).parents[3] / "examples" / "neuralscript"
ROWS, STEPS, STEPS_BETWEEN_BIRTHS, RATE = 64, 300, 30, np.float32(0.005)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=sorted(EXAMPLES.glob("*.ns")), ids=lambda path: path.stem)
def source(request):
    return request.param


def draws():
    state = 1
    while True:
        state = (state * 1664525 + 1013904223) % 2**32
        yield (state >> 8) / 2**24


def losses_in_python(model):
    """What the host does, step for step."""
    stream, network = draws(), model._definition.network
    width, classes = np.prod(network.input.shape[1:], dtype=int), network.output.shape[-1]

    def drawn(*shape):
        return np.fromiter(stream, np.float32, np.prod(shape)).reshape(shape)

    model = model.with_weights((2 * drawn(model.weight_count) - 1) / 8)
    centres, state, births = 2 * drawn(classes, width) - 1, model.initial_state(), 0
    for step in range(STEPS):
        if step and step % STEPS_BETWEEN_BIRTHS == 0 and model.alive is not None and not model.alive.all():
            model, births = model.birth(1, fs.random.key(births)), births + 1
        numbers = drawn(ROWS, 1 if width == 1 else 1 + width)
        labels = (numbers[:, 0] * classes).astype(int) % classes
        x = np.float32((labels - 1) % classes) if width == 1 else centres[labels] + (numbers[:, 1:] - 0.5) / 4
        gold, rate = np.eye(classes, dtype=np.float32)[labels], RATE * (STEPS - step) / STEPS
        model, state, loss = model.train_step(state, x, gold, lr=rate)
        yield loss


def test_it_trains_as_python_does_and_reloads(source, tmp_path, tmp_path_factory):
    """Both run on one instruction set, since training magnifies any difference in rounding."""
    library = Library(source, tmp_path_factory.mktemp("out"), None)
    said = run(library.host(EXAMPLES / "host.c", "gcc", "-std=c99"), tmp_path / "saved", "1")
    losses, experts = np.array(re.findall(r"loss (\S+)  experts (\d+)", said), float).T
    assert losses.tolist() == [float(f"{loss:.6f}") for loss in losses_in_python(library.model)]
    assert "predicts the same" in said and (experts[-1] > experts[0]) == (library.model.alive is not None)
    assert library.model.load_checkpoint(tmp_path / "saved").expert_count == experts[-1]


def test_it_is_clean_under_valgrind_as_cpp(source, tmp_path, tmp_path_factory):
    """Valgrind has no AVX-512, and is slow at fused multiply-adds."""
    library = Library(source, tmp_path_factory.mktemp("out"), "sse4" if platform.machine() == "x86_64" else None)
    host = library.host(EXAMPLES / "host.c", "g++", "-DSTEPS=32", "-DLOW_LOSS=3")
    assert "predicts the same" in run(*valgrind(), host, tmp_path / "saved")
