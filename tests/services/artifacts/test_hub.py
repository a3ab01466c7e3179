"""Hub ids, through the real hub libraries and a small hub on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

import rowsift
from rowsift.errors import InputError, NotFoundError
from tests import support


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        found = re.fullmatch(r"(/api)?(?:/datasets|/models)?/(team/\w+)(?:/(\w+)/\w+/?(.*))?", path)
        files = self.server.repos.get(found[2]) if found else None
        if files is None:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if found[3] == "resolve" and found[4] in files:
            data = files[found[4]]
            return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})
        if found[3] == "resolve" or found[4]:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tree = [
            {"type": "file", "path": name, "size": len(one), "oid": hashlib.sha1(one).hexdigest()}
            for name, one in files.items()
        ]
        info = {"id": found[2], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(tree if found[3] in ("tree", "paths-info") else info).encode(), {})

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server, pytest.MonkeyPatch.context() as patch:
        server.repos = {
            "team/tiny": {path.name: path.read_bytes() for path in model.iterdir()},
            "team/pickled": {"config.json": (model / "config.json").read_bytes(), "pytorch_model.bin": b"x"},
            "team/rows": {
                "train.jsonl": b'{"text": "The box", "code": "007", "day": "2024-01-01"}\n',
                "test.jsonl": b'{"context": "The", "choices": ["a", "box"], "label": 1}\n' * 2,
            },
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("HF_HOME", str(folder / "cache"))
        patch.delenv("HF_HUB_OFFLINE")
        with rowsift.connect(store=folder / "store") as client:
            yield server.repos, client
        server.shutdown()


def test_a_hub_data_set_is_read_unchanged_at_its_latest_commit(hub):
    repos, client = hub
    assert client.inspect("team/rows").records() == [{"text": "The box", "code": "007", "day": "2024-01-01"}]
    assert client.inspect("team/rows::test").summary["rows"] == 2
    repos["team/rows"]["train.jsonl"] += b'{"text": "A parcel"}\n'
    assert client.inspect("team/rows").summary["rows"] == 2


def test_a_hub_model_equals_its_folder_on_the_hubs_test_split(hub, model):
    _, client = hub
    assert client.eval("team/rows", "team/tiny").records() == client.eval("team/rows::test", model).records()


def test_what_the_hub_lacks_is_named(hub):
    _, client = hub
    with pytest.raises(NotFoundError, match="no file or folder 'team/nothing'"):
        client.inspect("team/nothing")
    with pytest.raises(InputError, match="no split 'dev'"):
        client.inspect("team/rows::dev")
    with pytest.raises(NotFoundError, match="no model 'team/nothing'"):
        client.eval(support.sample("benchmark"), "team/nothing")
    with pytest.raises(InputError, match="no safetensors weights"):
        client.eval(support.sample("benchmark"), "team/pickled")


def test_a_card_is_followed_only_within_its_data_set(hub, tmp_path):
    repos, client = hub

    def with_files(path):
        card = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": path}]}]}
        repos["team/card"] = {"README.md": f"---\n{json.dumps(card)}\n---\n".encode(), "a.jsonl": b'{"text": "a"}\n'}
        return client.inspect("team/card")

    assert with_files("a.jsonl").records() == [{"text": "a"}]
    own = support.write_jsonl(tmp_path / "own.jsonl", [{"text": "private"}])
    for path in (str(own), own.as_uri(), "../rows/train.jsonl", f"{os.environ['HF_ENDPOINT']}/team/rows"):
        with pytest.raises(InputError, match="keeps rows outside itself"):
            with_files(path)
