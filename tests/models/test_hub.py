"""Loading by name, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import sys
import threading

import numpy as np
import pytest
from huggingface_hub import constants, try_to_load_from_cache

import fusile as fs
from fusile.models import from_pretrained
from fusile.models.hub_cache import Uncached, look_up
from fusile.models.sources import source_of
from fusile.tools.cli import main
from tests.models import tiny
from tests.models.gguf.converting import converted, written

COMMIT = "c0" * 20


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the folder `root/name` as the model `lab/name`, with the headers that the hub sends."""

    def do_HEAD(self):
        _, _, name, _, revision, file = self.path.split("/", 5)
        self.server.requests.append((self.command, revision, file))
        path, data = self.server.root / name / file, b""
        if name in ("gated", "down"):
            status, headers = (401, {"X-Error-Code": "GatedRepo"}) if name == "gated" else (503, {})
        elif not (self.server.root / name).exists():
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif revision not in ("main", "v1", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not path.exists():
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        else:
            data = path.read_bytes()
            status, headers = 200, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
        if self.server.is_mirror and status != 200:
            status, headers = 404, {}
        self.send_response(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *message):
        pass


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    tiny.saved(root / "tiny", "llama", max_shard_size="50KB")
    (root / "tiny" / "pytorch_model.bin").touch()
    return root


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.is_mirror = root, [], False
    threading.Thread(target=server.serve_forever, args=(0.005,)).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("revision", [None, "v1"])
def test_only_what_is_needed_is_downloaded_once_and_from_one_commit(hub, root, revision):
    model = from_pretrained("lab/tiny", revision=revision)
    assert np.array_equal(model(tiny.tokens()), from_pretrained(root / "tiny")(tiny.tokens()))
    needed = ["config.json", "generation_config.json", *(path.name for path in (root / "tiny").glob("model*"))]
    assert sorted(file for method, _, file in hub.requests if method == "GET") == sorted(needed)
    assert {(own, file == "config.json") for _, own, file in hub.requests} == {
        (revision or "main", True),
        (COMMIT, False),
    }
    hub.requests.clear()
    assert from_pretrained("lab/tiny", revision=revision).config == model.config
    assert not hub.requests


def test_the_cache_is_read_as_the_hubs_client_reads_it(hub):
    source = source_of("lab/tiny", "v1")
    assert source.find("config.json") and not source.find("absent.json")
    found = {}
    for revision in (None, "v1", COMMIT):
        for file in ("config.json", "absent.json", "other.json"):
            theirs = try_to_load_from_cache("lab/tiny", file, revision=revision)
            ours = found[revision, file] = look_up("lab/tiny", revision, file)
            assert str(ours) == theirs if isinstance(theirs, str) else (ours is Uncached.UNKNOWN) == (theirs is None)
    assert found["v1", "absent.json"] is Uncached.ABSENT and found[COMMIT, "config.json"].is_file()
    assert look_up("lab--tiny", "v1", "config.json") is Uncached.UNKNOWN


def test_with_no_network_only_a_cached_model_loads(hub, monkeypatch):
    config = from_pretrained("lab/tiny").config
    stop(hub)
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("It waited to try again."))
    assert from_pretrained("lab/tiny").config == config
    assert source_of("lab/tiny").find("never_asked_for.json") is None
    with pytest.raises(ConnectionError, match="hub cannot be reached .*\nFix: connect to the network") as caught:
        from_pretrained("lab/other")
    assert isinstance(caught.value, fs.Error)


def test_a_mirror_that_answers_every_fault_with_a_plain_404(hub):
    hub.is_mirror = True
    assert from_pretrained("lab/tiny").context_length == tiny.CONTEXT
    assert source_of("lab/tiny").find("chat_template.jinja") is None
    with pytest.raises(FileNotFoundError, match="lab/tiny has no tokenizer.json"):
        source_of("lab/tiny").require("tokenizer.json")
    with pytest.raises(FileNotFoundError, match="neither a folder nor a model"):
        from_pretrained("lab/tinny")


def test_a_mirror_may_lack_the_first_file_that_is_asked_for(hub):
    hub.is_mirror = True
    assert source_of("lab/tiny").find("tokenizer.json") is None
    with pytest.raises(FileNotFoundError, match="neither a folder nor a model"):
        source_of("lab/tinny").find("tokenizer.json")


def test_a_reference_in_the_cache_may_be_handwritten_or_damaged(hub, tmp_path):
    path, reference = source_of("lab/tiny").require("config.json"), tmp_path / "cache/models--lab--tiny/refs/main"
    reference.write_text(f"{COMMIT}\n")
    assert look_up("lab/tiny", None, "config.json") == path
    reference.write_bytes(b"\xff\0")
    assert look_up("lab/tiny", None, "config.json") is Uncached.UNKNOWN


def test_a_cached_model_loads_when_the_hub_no_longer_gives_it(hub, tmp_path):
    from_pretrained("lab/tiny")
    hub.root = tmp_path
    assert from_pretrained("lab/tiny").context_length == tiny.CONTEXT
    assert source_of("lab/tiny").find("chat_template.jinja") is None


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(fs.Error, match="HF_HUB_OFFLINE is set"):
        from_pretrained("lab/tiny")
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("lab/tinny", None, "neither a folder nor a model .*\nFix: check the spelling"),
        ("lab/a--b", None, "neither a folder nor a model"),
        ("lab/gated", None, "is a gated model.*\nFix: .*hf auth login"),
        ("lab/down", None, "cannot be reached .*503"),
        ("lab/tiny", "v2", "has no revision 'v2'"),
        ("lab/tiny", "../../other", "`revision` must name a branch"),
        ("./lab/tiny", None, "There is no folder ./lab/tiny"),
    ],
)
def test_a_refusal_is_explained_at_the_first_answer(hub, name, revision, message):
    with pytest.raises(fs.Error, match=message):
        from_pretrained(name, revision=revision)
    assert len(hub.requests) <= 1


def test_a_mistyped_folder_that_looks_like_a_name(hub, tmp_path):
    (tmp_path / "lab" / "tuned").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match=r"Did you mean lab/tuned\?"):
        from_pretrained("lab/tunde")


def test_only_a_name_needs_the_hubs_package(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert from_pretrained(root / "tiny").context_length == tiny.CONTEXT
    with pytest.raises(ImportError, match=r"pip install 'fusile\[models\]'"):
        from_pretrained("lab/tiny")


def test_of_a_model_in_gguf_only_the_named_file_is_downloaded(hub, root):
    folder = root / "packed"
    folder.mkdir()
    reference, *contents = converted(folder, "qwen2")
    written(folder, "qwen2", *contents)
    model = from_pretrained("lab/packed", gguf_file="model.gguf", revision="v1")
    tiny.assert_close(model(tiny.tokens()), tiny.logits(reference, tiny.tokens()))
    assert {request[1:] for request in hub.requests} == {("v1", "model.gguf")}
    with pytest.raises(fs.Error, match="gguf_file="):
        from_pretrained("lab/packed")


def test_the_command_names_each_download_where_it_draws_no_bar(hub, capsys):
    assert main(["generate", "lab/tiny", "Hello"]) == 1
    first, *_, last = capsys.readouterr().err.partition("fusile generate:")[0].splitlines()
    assert (first, last) == ("Fetching config.json of lab/tiny", "Fetching tokenizer.json of lab/tiny")
