"""Builds from a mock of the hub on loopback: what is fetched, and what a failure says."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints import byte_tokenizer, write_checkpoint
from tests.driving import engine
from tests.published.making import write_gguf

SMALL = ("--backend", "cpu", "--batch", 1, "--k", 0, "--max-context", 32, "--threads", 1)
TAGGED = "a" * 40  # the commit of the tag v1


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].strip("/").split("/")
        api = parts[:2] == ["api", "models"]
        name = parts[3 if api else 1]
        folder, self.commit = self.server.root / name, self.server.commit
        if not folder.exists():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        ref = parts[5 if api else 3]
        if ref in ("v1", TAGGED):
            folder, self.commit = folder.with_name(f"{name}-v1"), TAGGED
        elif ref not in ("main", self.commit):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if api:
            described = describe(folder, "tree" in parts, self.commit)
            return self.reply(200, json.dumps(described).encode())
        if name == "gated":
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        self.server.fetched.add(parts[-1])
        body = (folder / parts[-1]).read_bytes()
        return self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": self.commit}
        for header in (usual | (headers or {})).items():
            self.send_header(*map(str, header))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def describe(folder, as_tree, commit):
    files = sorted(folder.iterdir())
    if not as_tree:
        return {
            "id": f"someone/{folder.name}",
            "gguf": {"architecture": "rwkv7"} if folder.name == "rwkv" else None,
            "sha": commit,
            "siblings": [{"rfilename": f.name} for f in files],
        }
    oids = [hashlib.sha1(file.read_bytes()).hexdigest() for file in files]
    return [
        {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": oid}
        for file, oid in zip(files, oids, strict=True)
    ]


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, server.commit = tmp_path / "hub", set(), "0" * 40
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "DRAFTGRAPH_CACHE": str(tmp_path / "cache"),
        }
        others = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith("HF_") and "proxy" not in k.lower()
        }

        def build(model, *flags, status=0):
            arguments = ("build", model, "-o", tmp_path / "bundle", *SMALL, *flags)
            return engine(*arguments, status=status, env=others | own).stderr

        def serve(model, home, *flags, status=0):
            asked = json.dumps({"prompt": "a", "max_tokens": 8, "ignore_eos": True})
            environment = others | own | {"HF_HOME": str(tmp_path / home)}
            run = engine(
                "serve", model, *SMALL, *flags, input=asked, env=environment, status=status
            )
            if status:
                return run.stderr
            return json.loads(run.stdout)["token_ids"], len([*tmp_path.glob("cache/bundles/*")])

        server.build, server.serve = build, serve
        write_checkpoint(server.root / "plain")
        yield server
        server.shutdown()


def test_a_gated_or_missing_model_is_named_as_such(hub):
    write_checkpoint(hub.root / "gated")
    assert "someone/gated is gated" in hub.build("someone/gated", status=1)
    assert "has no such model" in hub.build("someone/missing", status=1)


def test_what_does_not_fit_is_refused_before_any_weights_are_fetched(hub):
    other = byte_tokenizer()
    vocab = json.loads(other.to_str())
    tokens = vocab["model"]["vocab"].items()
    vocab["model"]["vocab"] = {one + "x" * (at > 1): at for one, at in tokens}  # none in common
    write_checkpoint(hub.root / "other", tokenizer=type(other).from_str(json.dumps(vocab)))
    assert "another tokenizer" in hub.build("someone/plain", "--draft", "someone/other", status=1)
    assert "at most 512" in hub.build("someone/plain", "--max-context", 999, status=1)
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def test_a_stale_index_is_passed_over_and_a_warm_cache_needs_no_network(hub):
    stale = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (hub.root / "plain" / "model.safetensors.index.json").write_text(json.dumps(stale))
    hub.build("someone/plain")
    hub.shutdown()
    hub.server_close()
    hub.build("someone/plain")
    assert "could not be fetched" in hub.build("someone/cold", status=1)


def test_a_cached_bundle_serves_wherever_the_hubs_files_lie_until_the_model_changes(hub):
    first = hub.serve("someone/plain", "home")
    hub.fetched.clear()
    assert hub.serve("someone/plain", "moved") == first and "model.safetensors" not in hub.fetched
    shutil.rmtree(hub.root / "plain")
    write_checkpoint(hub.root / "plain", seed=1)
    hub.commit = "1" * 40
    second = hub.serve("someone/plain", "moved")
    assert second[0] != first[0] and (first[1], second[1]) == (1, 2)
    hub.shutdown()
    hub.server_close()
    assert hub.serve("someone/plain", "empty") == second


def test_a_revision_is_what_is_served_and_no_other_stands_in_for_it(hub):
    write_checkpoint(hub.root / "plain-v1", seed=1)
    name, tagged = "someone/plain", ("--revision", "v1")
    newest, pinned = hub.serve(name, "home")[0], hub.serve(name, "home", *tagged)
    assert pinned[0] != newest and pinned[1] == 2
    assert "no branch, tag or commit v2" in hub.serve(name, "home", "--revision", "v2", status=1)
    assert "is on this machine" in hub.build(hub.root / "plain", *tagged, status=1)
    hub.shutdown()
    hub.server_close()
    assert hub.serve(name, "empty")[0] == newest  # though the other was built later
    assert hub.serve(name, "empty", *tagged) == pinned
    assert hub.serve(name, "empty", "--revision", TAGGED[:7]) == pinned


def test_one_gguf_file_of_a_repository_is_fetched_with_an_adapter_from_another(hub):
    for name in ("files", "rwkv", "adapter"):
        (hub.root / name).mkdir()
    for name in ("files/small.gguf", "files/large.gguf", "rwkv/other.gguf"):
        write_gguf(hub.root / name, "Q4_0")
    (hub.root / "adapter/adapter_config.json").write_text('{"peft_type": "LORA"}')
    norm = {"base_model.model.model.norm.weight": np.ones(64, np.float32)}
    save_file(norm, hub.root / "adapter/adapter_model.safetensors")
    assert "someone/files/FILE: large.gguf, small.gguf" in hub.build("someone/files", status=1)
    assert "'rwkv7' is not supported" in hub.build("someone/rwkv/other.gguf", status=1)
    arguments = ("someone/files/small.gguf", "--lora", "someone/adapter")
    assert "target: Q4_0 as int4, 16 tensors: exact" in hub.build(*arguments)
    assert hub.fetched == {"small.gguf", "adapter_config.json", "adapter_model.safetensors"}
    hub.shutdown()
    hub.server_close()
    hub.build(*arguments)
