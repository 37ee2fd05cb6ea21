"""Revisions, gates and working offline, with the real Hub client and a Hub of our own."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, snapshot_download

from inflight.models.checkpoints.files import open_checkpoint
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from tests.adapters.support import save_adapter
from tests.models.checkpoints.test_checkpoints import assert_matches, assert_refused
from tests.models.test_families import TOKENS, logits_in_steps
from tests.support import save_tiny_model

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
ROUTE = re.compile(r"(?:/api/models)?/acme/(\w+)(?:/(revision|tree|resolve)/(\w+)/?([\w./-]*))?")


class Hub(BaseHTTPRequestHandler):
    """Has acme/open, acme/gated, and acme/pickled, which lacks safetensors."""

    def do_GET(self):
        self.server.paths.append(self.path)
        if self.server.status:
            return self.reply(self.server.status)
        model, action, revision, name = ROUTE.match(self.path).groups()
        commit = COMMITS.get(revision or "main", revision)
        if model not in ("open", "gated", "pickled"):
            return self.reply(401, error="RepoNotFound")
        if commit not in self.server.folders:
            return self.reply(404, error="RevisionNotFound")
        folder = self.server.folders[commit]
        paths = folder.rglob("*.json" if model == "pickled" else "*.*")
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        if action == "tree":
            listing = [{"type": "file", "path": key, "size": len(it), "oid": digest(it)} for key, it in files.items()]
            return self.reply(200, json.dumps(listing).encode())
        if action != "resolve":
            return self.reply(200, json.dumps({"id": f"acme/{model}", "sha": commit}).encode())
        if model == "gated" and self.headers["authorization"] != "Bearer accepted":
            return self.reply(401, error="GatedRepo")
        return self.reply(200, files[name], commit) if name in files else self.reply(404, b"", commit, "EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", commit="", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": commit, "X-Error-Code": error}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if self.path.endswith(self.server.cut) else body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.folders = [], {commit: tmp_path / name for name, commit in COMMITS.items()}
        server.status, server.cut = None, ()  # of every answer; the files whose connections drop
        server.main = save_tiny_model(tmp_path / "main")
        server.v2 = save_tiny_model(tmp_path / "v2", num_hidden_layers=1)
        (tmp_path / "v2/model.safetensors").unlink()
        server.v2.save_pretrained(tmp_path / "v2", max_shard_size="150KB")
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "stranger")
        for module in "file_download", "utils._http":  # which wait between their tries
            monkeypatch.setattr(f"huggingface_hub.{module}.time", SimpleNamespace(**vars(time) | {"sleep": float}))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("revision", ["v2", COMMITS["v2"]])
def test_a_revision_chooses_both_config_and_weights(hub, revision):
    assert_matches("acme/open", hub.main)
    ours = logits_in_steps("acme/open", backend="reference", revision=revision)
    assert (ours - hub.v2(TOKENS).logits).abs().max() < 2e-4


def test_a_gated_model_says_what_to_do_and_loads_with_the_token(hub, monkeypatch):
    assert_refused("acme/gated", "acme/gated is gated: accept its terms .* HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "accepted")
    assert_matches("acme/gated", hub.main)


def test_what_the_hub_lacks_is_named(hub, tmp_path):
    assert_refused("acme/absent", "Cannot find the model 'acme/absent'")
    assert_refused("./no/such/folder", "Cannot find the model")
    assert_refused("acme/open", "no such revision", revision="v3")
    assert_refused("acme/pickled", "no safetensors")
    assert_refused(tmp_path / "main", "drop --revision", revision="v2")


def test_a_refused_config_costs_no_download_of_weights(hub, tmp_path):
    (tmp_path / "main/config.json").write_text('{"model_type": "no_such_family"}')
    assert_refused("acme/open", "no_such_family")
    assert hub.paths and not any("safetensors" in path for path in hub.paths)


def test_a_folder_needs_no_hub_nor_does_a_model_loaded_before(hub, tmp_path, monkeypatch):
    assert_matches(tmp_path / "main", hub.main)
    assert not hub.paths
    assert_matches("acme/open", hub.main)
    hub.paths.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_matches("acme/open", hub.main)
    assert_refused("acme/gated", "HF_HUB_OFFLINE is set")
    assert not hub.paths


def test_offline_a_download_may_lack_what_is_not_read(hub, tmp_path, monkeypatch):
    (tmp_path / "main/original").mkdir()
    unread = ["original/params.json", "original/config.json", "tokenizer.model", "tekken.json"]
    for name in [*unread, "tokenizer.json"]:
        (tmp_path / "main" / name).write_text("{}")
    snapshot_download("acme/open", ignore_patterns=unread)
    snapshot_download("acme/open", revision="v2", ignore_patterns="generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_matches("acme/open", hub.main)
    assert_refused("acme/open", "the cache lacks some or all of it", revision="v2")


def test_an_adapter_is_fetched_with_its_base_at_the_revision_that_it_names(hub, tmp_path):
    oracle = save_adapter(hub.v2, tmp_path / "main", target_modules=["q_proj"], revision="v2")
    oracle.peft_config["default"].base_model_name_or_path = "acme/open"
    oracle.peft_config["default"].save_pretrained(tmp_path / "main")
    model = load_model(ModelSettings(model="acme/open", backend="reference"))
    assert len(model.layers) == len(model.adapter_weights) == 1


def test_the_files_of_a_slow_tokenizer_are_fetched(hub, tmp_path):
    for name in "vocab.json", "merges.txt":
        (tmp_path / "main" / name).write_text("{}")
    assert {"vocab.json", "merges.txt"} < {path.name for path in open_checkpoint("acme/open").folder.iterdir()}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_download_is_named_and_the_next_start_completes_it(hub, name):
    hub.cut = name
    assert_refused("acme/open", "Cannot download acme/open: .*closed connection.* Check the network")
    hub.cut = ()
    assert_matches("acme/open", hub.main)


@pytest.mark.parametrize(("status", "words"), [(429, r"too many requests \(429\)"), (503, "The Hub answers 503")])
def test_a_hub_that_turns_us_away_is_named_and_the_cache_still_serves(hub, status, words):
    assert_matches("acme/open", hub.main)
    open_checkpoint("acme/open", "v2")
    hub.status = status
    assert_refused("acme/gated", words)
    assert_refused("acme/open", words, revision="v2")  # whose weights are still to come
    assert_matches("acme/open", hub.main)


def test_a_hub_that_cannot_be_reached_is_not_taken_for_a_misspelling(hub, monkeypatch, unused_port):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unused_port}")
    assert_refused("acme/open", "Cannot download acme/open: ConnectError.* Check the network")
