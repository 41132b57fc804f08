"""What loading leaves in memory."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from benchmarks.published import start
from fusile import nn
from fusile.models.mapping import mapped
from fusile.models.weights import Weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells what is resident.")

SHAPE = (2048, 1024)

LATE_GENERATORS = """
import sys
import numpy as np
import fusile as fs
from fusile.tools import cli
fs.models.from_pretrained
assert not {"numpy.random", "rich", "multiprocessing", "huggingface_hub", "triton"} & set(sys.modules)
seeded = fs.jit(lambda x: x + np.random.default_rng(3).random())
assert seeded(np.zeros(1)) == seeded(np.zeros(1)) == np.random.default_rng(3).random()
assert len(seeded._programs) == 1
rng = np.random.default_rng(3)
try:
    fs.jit(lambda x: x + rng.random())(np.zeros(1))
except fs.Error as error:
    print(error)
"""


def resident_bytes(path):
    found = re.findall(rf"{re.escape(str(path))}\n(?:[A-Z].*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    assert found
    return 1024 * sum(map(int, found))


@pytest.mark.parametrize(
    "read",
    [
        lambda tensors: Weights(tensors, "file").tie("a", "b"),
        lambda tensors: Weights(tensors, "file", np.float16).take("a", SHAPE).all(),
        lambda tensors: nn.quantize(Weights({"a.weight": tensors["a"]}, "file").embedding("a", *SHAPE), "bfloat16"),
    ],
    ids=["tied", "converted", "quantised"],
)
def test_a_tensor_that_was_read_only_to_be_replaced_is_given_back(tmp_path, read):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({name: np.ones(SHAPE, np.float32) for name in "ab"}, path)
    tensors = mapped(path)
    assert read(tensors)
    assert resident_bytes(path) <= tensors["a"].nbytes / 2  # The system may map 2 MiB around a page.
    assert tensors["a"].all() and resident_bytes(path) >= tensors["a"].nbytes


@pytest.mark.slow
def test_what_is_not_needed_is_not_imported_and_a_trace_still_knows_numpys_generators():
    assert "fs.random" in subprocess.check_output([sys.executable, "-c", LATE_GENERATORS], text=True)


@pytest.mark.pretrained
def test_the_peak_of_a_process_is_little_more_than_gpt2s_weights():
    found = start.measure("openai-community/gpt2", 1)
    assert found.weight_bytes * 0.9 < found.warm_bytes <= found.cold_bytes < found.weight_bytes * 1.3
