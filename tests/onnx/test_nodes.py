"""A sample of the node test cases of the `onnx` package. `make test-onnx` runs them all."""

import importlib

import onnx
import pytest
from onnx.backend.test.case import node

from fusile.importers.onnx import schemas
from scripts import list_operators
from tests.onnx import nodes

SAMPLE = {
    "center_crop_pad": "center_crop_pad_crop_expanded",
    "dft": "dft_inverse",
    "gemm": "gemm_all_attributes",
    "hannwindow": "hannwindow",
    "identity": "identity_opt",
    "if_": "if_opt",
    "loop": "loop16_seq_none",
    "rangeop": "range_float16_type_positive_delta",
    "scan": "scan_sum",
    "sequence_map": "sequence_map_add_2_sequences",
    "splittosequence": "split_to_sequence_nokeepdims",
    "tile": "tile",
}


@pytest.mark.parametrize("module, name", SAMPLE.items())
def test_a_case_passes(module, name):
    """Importing a module makes its cases, which is far quicker than collecting them all."""
    importlib.import_module(f"{node.__name__}.{module}")
    nodes.check(next(case for case in node._NodeTestCases if case.name == f"test_{name}"))


@pytest.mark.skipif(onnx.defs.onnx_opset_version() != schemas.NEWEST_OPSET, reason="another onnx has other operators")
def test_the_docs_list_the_operators():
    assert list_operators.PAGE.read_text("utf-8") == list_operators.page(), "run `make docs`"
