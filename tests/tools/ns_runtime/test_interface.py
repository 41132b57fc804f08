"""The C interface of one small network that has every kind of state, and of a few that have almost none."""

import platform
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from tests.backends.cpu.standalone.hosting import assert_close, tool, valgrind
from tests.tools.ns_runtime.native import Hosted, Library, run

HERE = Path(__file__).parent
IDS = np.float32([0, 7, 3, 3, 1, 5, 2])
GOLD = np.eye(3, dtype=np.float32)[IDS.astype(int) % 3]
STORED_WEIGHTS = np.arange(248, dtype=np.float32) / 256 - 0.5
LAYOUT = "words_w 0 64\nmix_g_w 64 32\nmix_e1_w 96 64\nmix_e2_w 160 64\nhead_w 224 24\n"
FUNCTIONS = """weight_count_static runtime_init free model_weight_count model_layout model_get_weights
    model_output_numel eval_infer runtime_train_step objective_loss save_checkpoint load_checkpoint expert_count
    expert_birth expert_merge expert_kill last_error""".split()
is_x86 = platform.machine() == "x86_64"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Valgrind has no AVX-512."""
    return Library(HERE / "small.ns", tmp_path_factory.mktemp("small"), "sse4" if is_x86 else None)


@pytest.fixture
def hosted(small):
    with Hosted(small) as model:
        yield model


def network(folder, body):
    (path := folder / "net.ns").write_text(f"network Net {{\n{body}\n}}")
    return path


def test_bad_input_is_refused_and_changes_nothing(small, tmp_path):
    assert run(small.host(HERE / "checks.c", "gcc", "-pthread"), cwd=tmp_path) == "All is refused.\n"


def test_a_step_takes_all_its_memory_before_it_writes(small):
    """That is the result, the temporaries and one thread's scratch. No later refusal stops it."""
    assert run(small.host(HERE / "starved.c", "gcc")) == "3\n"


def test_a_cpp_host_with_both_include_paths_is_clean_under_valgrind(small):
    assert run(*valgrind(), small.host(HERE / "host.cpp", "g++", "-std=c++11")) == LAYOUT


def test_only_the_interface_is_exported_and_only_the_system_is_needed(small):
    library, expected = small.folder / "libmodel.so", {f"ns_{name}" for name in FUNCTIONS}
    for arguments in (["-D", library], ["-g", small.folder / "model.o"]):
        assert set(run(tool("nm"), "--defined-only", *arguments).split()[2::3]) == expected
    for line in run(tool("ldd"), library).splitlines():
        assert re.match(r"\s*(linux-vdso|lib(c|m|pthread)\.so|\S*/ld-linux)", line)


def test_training_and_experts_follow_python(small, hosted):
    model, state = small.model, small.model.initial_state()
    changes = [
        (lambda: hosted.expert_birth(1), lambda: model.birth(1, fs.random.key(0))),
        (lambda: hosted.expert_merge(2, 0), lambda: model.merge(2, 0)),
        (lambda: hosted.expert_birth(2), lambda: model.birth(2, fs.random.key(1))),
        (lambda: hosted.expert_kill(1), lambda: model.kill(1)),
    ]
    with fs.eager():
        for rows, (in_c, in_python) in zip((7, 1, 2, 7), changes):
            ids, gold = IDS[:rows], GOLD[:rows]
            assert_close(hosted.infer(ids), model(ids).ravel())
            assert_close(hosted.loss(ids, gold), model.loss(ids, gold))
            model, state, loss = model.train_step(state, IDS, GOLD, lr=0.01)
            assert_close(hosted.step(IDS, GOLD, 0.01), loss)
            model = in_python()
            assert in_c() == model.expert_count
            assert_close(hosted.weights, model.flat_weights())


def test_a_failed_check_shows_its_value(hosted):
    for id in (-3, 8):
        assert hosted.eval_infer(np.float32([1, id]), np.empty(6, np.float32), 2) == -1
        assert hosted.error == f"`words` takes ids from 0 to 7, but was given {id}."


def test_stored_checkpoints(small, hosted, tmp_path):
    assert hosted.load_checkpoint(HERE / "small.nsm1") == 0 and hosted.expert_count() == 4
    np.testing.assert_array_equal(hosted.weights, STORED_WEIGHTS)
    assert hosted.load_checkpoint(HERE / "small.nsm2") == 0 and hosted.expert_count() == 3
    assert hosted.save_checkpoint(tmp_path / "from_c") == 0
    small.model.load_checkpoint(HERE / "small.nsm2").save_checkpoint(tmp_path / "from_python")
    expected = struct.pack("<IQ248fIQ4B", 0x4E534D32, 248, *STORED_WEIGHTS, 1, 4, 1, 0, 1, 1)
    for path in (tmp_path / "from_c", tmp_path / "from_python", HERE / "small.nsm2"):
        assert path.read_bytes() == expected


def test_a_network_with_no_train_and_no_experts(tmp_path):
    body = """input: Tensor[Dynamic, 4] float32
        output: Tensor[Dynamic, 62] float32
        layer only = Dense(in: 4, out: 62, activation: ReLU)
        forward(x) { return x -> only }"""
    library, x = Library(network(tmp_path, body), tmp_path), np.linspace(-1, 1, 124, dtype=np.float32)
    with Hosted(library) as hosted:
        assert [hosted.model_output_numel(count) for count in (0, 3, 4, 6, 8, 2**63)] == [0, 0, 62, 0, 124, 0]
        assert hosted.eval_infer(x, x, 6) == -1 and "rows of 4 floats" in hosted.error
        assert hosted.runtime_train_step(x, x, 8, x, 0.1) == -1 == hosted.objective_loss(x, x, 8, x)
        assert "no `train`" in hosted.error
        assert (
            hosted.expert_count() == hosted.expert_birth(1) == hosted.expert_merge(0, 1) == hosted.expert_kill(0) == 0
        )

        expected = library.model(x[:8].reshape(2, 4)).ravel()
        assert hosted.eval_infer(x, x, 8) == 0
        assert_close(x, expected)

        assert hosted.load_checkpoint(HERE / "small.nsm2") == -1
        assert hosted.load_checkpoint(HERE / "small.nsm1") == 0 == hosted.save_checkpoint(tmp_path / "saved")
        assert (tmp_path / "saved").read_bytes() == struct.pack("<IQ248f", 0x4E534D31, 248, *STORED_WEIGHTS)


@pytest.mark.parametrize(
    ("shapes", "result", "counts"),
    [
        (("Dynamic, 2", "Dynamic, 2"), "x", {6: 6, 5: 0}),
        (("Dynamic, 2", "2, Dynamic"), "transpose(x)", {6: 6}),
        (("Dynamic, 2", "Dynamic, Dynamic"), "x @ transpose(x)", {6: 9, 2**40: 0}),
        (("Dynamic, 2", "2, 2"), "slice(x, 0, 1, 3)", {6: 4, 8: 4, 4: 0}),
        (("3, 2", "3, 2"), "x + x", {6: 6, 2: 2, 12: 12, 3: 0}),
        (("3, 2", "2, 3"), "reshape(x, 2, 3)", {6: 6, 2: 0, 12: 0}),
        (("2", "4"), "concat(x, softmax(x), 0)", {2: 4, 6: 12, 3: 0}),
    ],
)
def test_outputs_of_other_shapes_with_no_weights(tmp_path, shapes, result, counts):
    body = "input: Tensor[{}] float32\noutput: Tensor[{}] float32\nforward(x) {{ return {} }}".format(*shapes, result)
    library, x = Library(network(tmp_path, body), tmp_path / "out"), np.arange(6, dtype=np.float32).reshape(3, 2)
    with Hosted(library) as hosted:
        assert {count: hosted.model_output_numel(count) for count in counts} == counts
        assert_close(hosted.infer(x), library.model(x).ravel())


@pytest.mark.parametrize(
    ("shape", "parameters", "words"),
    [("Dynamic, Dynamic", "x", "`x` with a Dynamic size"), ("Dynamic, 2", "x, y", "takes 2 tensors")],
)
def test_what_one_count_cannot_describe_is_refused(tmp_path, shape, parameters, words):
    body = f"input: Tensor[{shape}] float32\noutput: Tensor[{shape}] float32\nforward({parameters}) {{ return x }}"
    with pytest.raises(fs.Error, match=f"net.ns:4:1: `forward` .*{words}"):
        Library(network(tmp_path, body), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_train_with_no_labels_in_half_precision(tmp_path):
    body = """input: Tensor[Dynamic, 3] float32
        output: Tensor[Dynamic, 3] float32
        layer only = Dense(in: 3, out: 3, activation: Identity)
        forward(x) { return x -> only }
        train(x: Tensor[Dynamic, 3]) -> float32 {
            grad { var loss = cross_entropy(x @ only, x) }
            return loss
        }"""
    with Hosted(Library(network(tmp_path, body), tmp_path, fp16=True)) as hosted:
        losses = [hosted.step(GOLD, None, 0.3) for _ in range(20)]
    assert losses[-1] < 0.01 < losses[0]


@pytest.mark.slow
def test_bad_input_from_the_object_file_is_clean_under_valgrind(small, tmp_path):
    host = small.host(HERE / "checks.c", "gcc", "-pthread", linked=[small.folder / "model.o", "-lm"])
    assert run(*valgrind(), host, cwd=tmp_path) == "All is refused.\n"


@pytest.mark.slow
@pytest.mark.skipif(not is_x86, reason="it emulates an old x86-64 CPU")
def test_an_unsuitable_cpu_gets_no_model(tmp_path):
    body = "input: Tensor[Dynamic] float32\noutput: Tensor[Dynamic] float32\nforward(x) { return tanh(x) }"
    host = Library(network(tmp_path, body), tmp_path, "avx2").host(HERE / "host.cpp", "g++")
    assert "compiled for, which is avx2" in run(tool("qemu-x86_64"), "-cpu", "Nehalem", host, status=2)


@pytest.mark.slow
@pytest.mark.skipif(not is_x86, reason="it cross-compiles from x86-64")
def test_on_arm(tmp_path):
    emulator, compiler = [tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"], tool("aarch64-linux-gnu-gcc")
    host = Library(HERE / "small.ns", tmp_path / "out", "neon").host(HERE / "checks.c", compiler, "-pthread")
    (empty := tmp_path / "empty").mkdir()
    assert run(*emulator, host, cwd=empty) == "All is refused.\n"
