"""Models by name. The real client talks to a stand-in for the hub on this machine."""

import hashlib
import json
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from gpt2lab.checkpoints import formats
from gpt2lab.checkpoints import hub as hub_module
from gpt2lab.checkpoints.checkpoint import read_checkpoint
from gpt2lab.cli import main
from gpt2lab.errors import LabError
from tests.model.saved_models import TENSORS, VOCAB, as_saved, assert_tensors, write_model, write_shards

WHOLE_VOCAB = json.dumps(VOCAB | {"aa": 257, "bb": 258, "cc": 259})
RETRAINED = as_saved() | {"wte.weight": -TENSORS["wte"]}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Handler(BaseHTTPRequestHandler):
    """Every repository holds the files of the server's folder, and any change to them is a new commit."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.requests.append(name)
        file = self.server.folder / name
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if content else 404)
        if content or not self.server.is_mirror:
            files = sorted(self.server.folder.glob("*"))
            commit = hashlib.sha1(b"".join(each.name.encode() + each.read_bytes() for each in files))
            self.send_header("X-Repo-Commit", commit.hexdigest())
            header = ("ETag", hashlib.sha1(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound")
            self.send_header(*header)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.cache, server.requests = tmp_path / "served", tmp_path / "cache", []
    server.is_mirror = False  # a mirror's 404 has none of the hub's headers
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def unplug():
        server.shutdown()
        server.socket.shutdown(socket.SHUT_RDWR)  # the port stays ours, and refuses connections

    server.unplug = unplug
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("write", [write_model, write_shards])
@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("name", ["distilgpt2", "owner/model"])
def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, write, is_mirror, name):
    hub.is_mirror = is_mirror
    (write(hub.folder) / "vocab.json").write_text(WHOLE_VOCAB)
    assert_tensors(read_checkpoint(name))
    hub.requests.clear()
    assert read_checkpoint(hub_module.hub_repository(name)).tokenizer.encode("bb") == [258]
    assert hub.requests == []


def test_a_model_that_borrows_gpt2s_tokenizer_needs_no_network_either(hub):
    hub.folder.mkdir()
    (hub.folder / "vocab.json").write_text(WHOLE_VOCAB)
    hub_module.fetch_tokenizer(hub_module.GPT2)
    (hub.folder / "vocab.json").unlink()
    write_model(hub.folder, as_saved() | {"wte.weight": np.ones((50257, 8), np.float32)}, vocab_size=50257)
    read_checkpoint("owner/model")
    hub.unplug()
    assert read_checkpoint("owner/model").tokenizer.encode("bb") == [258]


def test_no_network_and_no_cache(hub):
    hub.unplug()
    with pytest.raises(LabError, match=r"not in the cache.*refused"):
        read_checkpoint("gpt2")


def test_a_download_that_was_cut_short_goes_on(hub):
    write_shards(hub.folder)
    read_checkpoint("owner/model")
    next(hub.cache.rglob("model-2-of-2.safetensors")).unlink()
    assert_tensors(read_checkpoint("owner/model"))


def test_a_cache_that_cannot_be_written_costs_a_download_each_time(hub, monkeypatch):
    write_model(hub.folder)
    hub.cache.write_text("a file, where a folder should be")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(hub.cache / "token"))
    with pytest.warns(UserWarning, match="HF_HOME"):
        assert_tensors(read_checkpoint("owner/model"))
    with pytest.raises(LabError, match="HF_HOME"):
        read_checkpoint("owner/model", refresh=True)


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub):
    write_model(hub.folder, model_type="llama")
    with pytest.raises(LabError, match="llama"):
        read_checkpoint("owner/model")
    assert set(hub.requests) == {"config.json"}


def test_pytorchs_weights_are_downloaded_only_if_they_can_be_read(hub, monkeypatch):
    (write_model(hub.folder) / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LabError, match="needs PyTorch"):
        read_checkpoint("owner/model")
    assert "pytorch_model.bin" not in hub.requests
    monkeypatch.setattr(formats, "safe_pytorch", lambda what: None)
    assert hub_module.read_repository("owner/model", lambda file: file.name, None, refresh=False) == "pytorch_model.bin"


def test_weights_that_are_uploaded_later_are_found(hub):
    (write_model(hub.folder) / "model.safetensors").unlink()
    with pytest.raises(LabError, match=r"model\.safetensors"):
        read_checkpoint("owner/model")
    write_model(hub.folder)
    assert_tensors(read_checkpoint("owner/model"))


def test_a_cached_commit_that_fails_gives_way_to_the_latest(hub):
    write_model(hub.folder, n_layer=3)
    hub_module.read_repository("owner/model", str, None, refresh=False)  # as another program would cache it
    write_model(hub.folder)
    assert_tensors(read_checkpoint("owner/model"))
    hub.unplug()
    assert_tensors(read_checkpoint("owner/model"))


def test_a_cached_commit_that_fails_with_no_network_says_why_it_failed(hub):
    write_model(hub.folder, n_layer=3)
    hub_module.read_repository("owner/model", str, None, refresh=False)
    hub.unplug()
    with pytest.raises(LabError, match=r"no floating-point tensor h\.2"):
        read_checkpoint("owner/model")


def test_fetch_brings_the_latest_commit_and_load_keeps_to_the_cached_one(hub, capsys):
    write_model(hub.folder)
    read_checkpoint("owner/model")
    write_model(hub.folder, RETRAINED)
    (hub.folder / "vocab.json").write_text(WHOLE_VOCAB)
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert_tensors(read_checkpoint("owner/model"))
    assert main(["fetch", "owner/model", "--json"]) == 0
    hub.unplug()
    for source in "owner/model", json.loads(capsys.readouterr().out)["path"]:
        checkpoint = read_checkpoint(source)
        assert_tensors(checkpoint, TENSORS | {"wte": -TENSORS["wte"]})
        assert (checkpoint.end_tokens, len(checkpoint.tokenizer)) == ({7}, 260)


def test_a_fetch_that_fails_says_so_and_keeps_the_cached_model(hub, capsys):
    write_model(hub.folder)
    read_checkpoint("owner/model")
    (hub.folder / "model.safetensors").write_bytes(b"half an upload")
    assert main(["fetch", "owner/model"]) == 2 and "damaged" in capsys.readouterr().err
    hub.unplug()
    assert main(["fetch", "owner/model"]) == 2 and "may be out of date" in capsys.readouterr().err
    assert_tensors(read_checkpoint("owner/model"))


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_refused_before_the_weights_are_downloaded(hub, has_base):
    (write_model(hub.folder) / "adapter_config.json").write_text("{}")
    if not has_base:
        (hub.folder / "config.json").unlink()
    with pytest.raises(LabError, match="adapter"):
        read_checkpoint("owner/model")
    assert "model.safetensors" not in hub.requests


@pytest.mark.parametrize("name", ["spiece.model", "tokenizer.model", "vocab.txt"])
def test_another_kind_of_tokenizer_is_seen_with_and_without_a_network(hub, name):
    write_model(hub.folder, as_saved() | {"wte.weight": np.ones((50304, 8), np.float32)}, vocab_size=50304)
    (hub.folder / name).write_text("pieces")
    for then in hub.unplug, lambda: None:
        with pytest.warns(UserWarning, match=name):
            checkpoint = read_checkpoint("owner/model")
        assert (checkpoint.tokenizer, checkpoint.config.vocabulary) == (None, 50304)
        then()


def test_a_cache_that_has_only_some_files_is_completed_or_else_used_with_a_warning(hub):
    (write_model(hub.folder) / "vocab.json").write_text(WHOLE_VOCAB)
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    read_checkpoint("owner/model")
    next(hub.cache.rglob("generation_config.json")).unlink()
    assert read_checkpoint("owner/model").end_tokens == {7}
    shutil.rmtree(next(hub.cache.rglob(".no_exist")))
    hub.unplug()
    with pytest.warns(UserWarning, match="gpt2lab fetch owner/model"):
        assert_tensors(read_checkpoint("owner/model"))
    next(hub.cache.rglob("vocab.json")).unlink()
    with pytest.raises(LabError, match="not in the cache"):
        read_checkpoint("owner/model")


def test_an_unknown_name(hub):
    with pytest.raises(LabError, match="Check the name"):
        read_checkpoint("owner/model")
