"""Hub ids, through the real hub libraries and a small hub on loopback."""

import json
import os

import pytest

from rowsift.errors import InputError, NotFoundError
from tests import support
from tests.hub import connected


@pytest.fixture(scope="module")
def hub(tmp_path_factory, model):
    repos = {
        "team/tiny": {path.name: path.read_bytes() for path in model.iterdir()},
        "team/pickled": {"config.json": (model / "config.json").read_bytes(), "pytorch_model.bin": b"x"},
        "team/rows": {
            "train.jsonl": b'{"text": "The box", "code": "007", "day": "2024-01-01"}\n',
            "test.jsonl": b'{"context": "The", "choices": ["a", "box"], "label": 1}\n' * 2,
        },
    }
    with connected(tmp_path_factory.mktemp("hub"), repos) as client:
        yield repos, client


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
