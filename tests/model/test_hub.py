"""Models by name. The real client talks to a stand-in for the hub on this machine."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from gpt2lab._errors import LabError
from gpt2lab.model import _hub, _pytorch
from gpt2lab.model._checkpoint import read_checkpoint
from tests.model.saved_models import VOCAB, as_saved, assert_tensors, write_model, write_shards

WHOLE_VOCAB = json.dumps(VOCAB | {"aa": 257, "bb": 258, "cc": 259})


class Handler(BaseHTTPRequestHandler):
    """Every repository holds the files of the server's folder."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.requests.append(name)
        file = self.server.folder / name
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header(*("ETag", hashlib.sha1(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound"))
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
def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, write):
    (write(hub.folder) / "vocab.json").write_text(WHOLE_VOCAB)
    assert_tensors(read_checkpoint("distilgpt2"))
    assert (hub.cache / "models--distilbert--distilgpt2").is_dir()
    hub.requests.clear()
    assert read_checkpoint("distilbert/distilgpt2").tokenizer.encode("bb") == [258]
    assert hub.requests == []


def test_a_model_that_borrows_gpt2s_tokenizer_needs_no_network_either(hub):
    hub.folder.mkdir()
    (hub.folder / "vocab.json").write_text(WHOLE_VOCAB)
    _hub.fetch_tokenizer(_hub.GPT2)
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
        read_checkpoint("owner/model", keep=True)


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub):
    write_model(hub.folder, model_type="llama")
    with pytest.raises(LabError, match="llama"):
        read_checkpoint("owner/model")
    assert set(hub.requests) == {"config.json"}


def test_pytorchs_weights_are_downloaded_only_if_they_can_be_read(hub, monkeypatch):
    (write_model(hub.folder) / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    monkeypatch.setattr(_pytorch, "is_installed", lambda: False)
    with pytest.raises(LabError, match="needs PyTorch"):
        read_checkpoint("owner/model")
    assert "pytorch_model.bin" not in hub.requests
    monkeypatch.setattr(_pytorch, "is_installed", lambda: True)
    assert _hub.fetch_weights("owner/model").name == "pytorch_model.bin"


def test_an_unknown_name(hub):
    with pytest.raises(LabError, match="Check the name"):
        read_checkpoint("owner/model")
