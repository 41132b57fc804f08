"""Loading: external data, and models that are damaged or not supported."""

import numpy as np
import onnx
import pytest

import fusile as fs
from tests.onnx.graphs import assert_equal, floats, loaded, parsed

W, X = floats(4, 3), floats(2, 4)
PRODUCT = "g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }"


def save_external(path, **entries):
    proto = parsed(PRODUCT)
    tensor = proto.graph.initializer.add(name="w", dims=W.shape, data_type=1, data_location=1)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def test_a_model_loads_from_a_path_or_bytes(tmp_path):
    proto = parsed(PRODUCT, w=W)
    onnx.save(proto, tmp_path / "whole.onnx")
    onnx.save(parsed(PRODUCT, w=W), tmp_path / "parts.onnx", save_as_external_data=True, size_threshold=0)
    for source in (proto.SerializeToString(), str(tmp_path / "whole.onnx"), tmp_path / "parts.onnx"):
        assert_equal(fs.onnx.load(source)(X), [X @ W])


def test_external_data_is_mapped_at_any_offset(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "w").write_bytes(b"abc" + W.tobytes() + b"rest")
    model = fs.onnx.load(save_external(tmp_path / "m.onnx", location="data/w", offset=3))
    assert_equal(model(X), [X @ W])
    assert not model.weights["w"].flags.aligned


def test_the_links_of_the_hub_cache_are_followed(tmp_path):
    snapshot = tmp_path / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    save_external(tmp_path / "blobs" / "1", location="m.onnx_data")
    (tmp_path / "blobs" / "2").write_bytes(W.tobytes())
    (snapshot / "m.onnx").symlink_to("../../../blobs/1")
    (snapshot / "m.onnx_data").symlink_to("../../../blobs/2")
    assert_equal(fs.onnx.load(snapshot / "m.onnx")(X), [X @ W])


@pytest.mark.parametrize("location", ["../w", "a/../../w", "{}/w", "link", "folder/w", "..\\w", "C:\\w"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    (tmp_path / "w").write_bytes(W.tobytes())
    path = save_external(tmp_path / "model" / "m.onnx", location=location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "w")
    (path.parent / "folder").symlink_to(tmp_path)
    with pytest.raises(fs.Error, match="outside the model's folder"):
        fs.onnx.load(path)


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"offset": 4}, "ends at byte 52 of 'w', which has only 48"),
        ({"length": 2**62}, "which has only 48"),
        ({"length": 44}, "it has 44 bytes, not 48"),
        ({"offset": -4}, "not a number of bytes"),
        ({"location": "other"}, "has no such file"),
        ({"location": "."}, "has no such file"),
        ({"location": ""}, "no file name"),
    ],
)
def test_external_data_is_checked(tmp_path, entries, message):
    (tmp_path / "w").write_bytes(W.tobytes())
    with pytest.raises(fs.Error, match=message):
        fs.onnx.load(save_external(tmp_path / "m.onnx", **{"location": "w", **entries}))


def test_what_is_no_model(tmp_path):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    for source, message in [
        (tmp_path / "none.onnx", "does not exist"),
        (tmp_path, "is not a file"),
        (tmp_path / "pointer", "Git LFS"),
        (save_external(tmp_path / "m.onnx", location="w").read_bytes(), "not loaded from a folder"),
        (parsed(PRODUCT).graph, "from a GraphProto"),
    ]:
        with pytest.raises(fs.Error, match=message):
            fs.onnx.load(source)


def test_every_truncation_is_refused():
    proto = parsed(PRODUCT, w=W)
    del proto.opset_import[1]
    data = proto.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(fs.Error):
            fs.onnx.load(data[:length])


def test_a_damaged_byte_gives_an_answer_or_our_error():
    text = """g (float[N, 4] x) => (float[?, ?] y) { p = MatMul(x, w)  s = Constant<value_ints = [-1, 2]>()
        q = Reshape(p, s)  y = local.Flip(q) }
        <domain: "local", opset_import: ["": 18]> Flip (x) => (y) { y = Transpose<perm = [1, 0]>(x) }"""
    data, refused = parsed(text, w=W).SerializeToString(), 0
    for position in range(len(data)):
        for bits in (1, 8, 128):
            try:
                with fs.eager():
                    fs.onnx.load(data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :])(X)
            except fs.Error:
                refused += 1
    assert refused > len(data)


@pytest.mark.parametrize("dims", [[4, 4], [-4, -3], [2**40, 2**40]])
@pytest.mark.parametrize("raw", [False, True])
def test_a_tensor_must_fill_its_shape(dims, raw):
    proto, data = parsed(PRODUCT), {"raw_data": W.tobytes()} if raw else {"float_data": W.ravel()}
    proto.graph.initializer.add(name="w", dims=dims, data_type=1, **data)
    with pytest.raises(fs.Error, match="the tensor 'w'"):
        fs.onnx.load(proto)


def function(name, body):
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} (x) => (y) {{ {body} }}'


DOUBLING = [function(f"F{n}", f"t = local.F{n + 1}(x)  y = local.F{n + 1}(t)") for n in range(40)]


@pytest.mark.parametrize(
    "nodes, functions, message",
    [
        ("y = Neg(z)", [], "'z', which is an input of the Neg node that makes 'y', is not defined"),
        ("z = Neg(x)", [], "'y', which is an output, is not defined"),
        ("y = Neg(z)  z = Neg(y)", [], "form a cycle"),
        ("y = Neg(x)  y = Abs(x)", [], "'y' is defined twice"),
        ("y = Neg(x, x)", [], "cannot have 2 inputs"),
        ("y = Concat(x, x)", [], "lacks its attribute 'axis'"),
        ("y = Neg<axis = 1>(x)", [], "attribute 'axis', which its operator lacks"),
        ("y = Flatten<axis = 1.0>(x)", [], "not of the type INT"),
        ("z = Frob(x)  y = local.Nicate(z)", [], r"Frob \(opset 18\), local.Nicate \(opset 1\)"),
        ("y = other.Neg(x)", [], "no opset is imported"),
        ("y = local.A(x)", [function("A", "y = local.B(x)"), function("B", "y = local.A(x)")], "A calls itself"),
        ("y = local.F0(x)", DOUBLING, "once its functions are inlined"),
    ],
)
def test_a_graph_is_checked(nodes, functions, message):
    with pytest.raises(fs.Error, match=message):
        loaded(f"g (float[2] x) => (float[2] y) {{ {nodes} }} {' '.join(functions)}")


def test_nodes_may_be_out_of_order():
    assert_equal(loaded("g (float[2, 4] x) => (float[2, 4] y) { y = Neg(z)  z = Abs(x) }")(X), [-np.abs(X)])


def test_a_newer_opset_is_refused():
    with pytest.raises(fs.Error, match="opset 99"):
        loaded(PRODUCT, opset=99, w=W)
