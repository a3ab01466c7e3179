"""Hub ids, through the real hub libraries and a small hub on loopback."""

import json
import os
import socket

import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict

from rowsift.errors import InputError, NotFoundError
from tests import quantized, support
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


def test_a_hub_model_is_read_for_planning_without_its_weights(hub, tmp_path_factory):
    repos, client = hub
    repos["team/planned"] = repos["team/tiny"] | {"model.safetensors": b"not to be fetched"}
    assert client._start_run().without_weights().read_model("team/planned").summary["config_only"]
    (cached,) = tmp_path_factory.getbasetemp().glob("hub[0-9]*/cache/hub/models--team--planned/snapshots/*")
    assert {"config.json", "tokenizer.json"} <= {path.name for path in cached.iterdir()}
    assert not (cached / "model.safetensors").exists()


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


@pytest.mark.parametrize("noun", ["model", "data set"])
def test_gated_missing_and_failing_repositories_are_told_apart(hub, noun):
    repos, client = hub
    files = repos["team/tiny" if noun == "model" else "team/rows"]
    closed, broken = f"team/closed-{noun[0]}", f"team/broken-{noun[0]}"
    repos.update({closed: files, broken: files, "gated": [closed], "down": [broken]})

    def refusal(repo):
        with pytest.raises(NotFoundError) as raised:
            client.inspect([{"text": "a b"}], model=repo) if noun == "model" else client.inspect(repo)
        return str(raised.value)

    gated, missing, failing = refusal(closed), refusal("team/mistyped"), refusal(broken)
    assert f"{noun} {closed} is gated. Accept its licence on its page, {os.environ['HF_ENDPOINT']}/" in gated
    assert "HF_TOKEN" in gated
    assert f"has no public {noun} of that name" in missing
    assert "answers with HTTP status 410" in failing
    assert "gated" not in missing + failing


def test_a_cached_adapter_outlives_its_access_to_the_hub(hub, adapter):
    repos, client = hub
    files = {path.name: path.read_bytes() for path in adapter.iterdir()}
    config = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "team/tiny"}
    repos["team/adapter"] = files | {"adapter_config.json": json.dumps(config).encode()}
    first = client._start_run().read_model("team/adapter")
    repos["gated"] = ["team/adapter"]
    assert client._start_run().read_model("team/adapter").id == first.id


def test_an_adapter_takes_the_4_bit_base_that_it_names(hub, model, adapter, tmp_path):
    repos, client = hub
    base = quantized.save_with_bitsandbytes(tmp_path / "base", model)
    repos["team/tiny-4bit"] = {path.name: path.read_bytes() for path in base.iterdir()}
    files = {path.name: path.read_bytes() for path in adapter.iterdir()}
    config = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "team/tiny-4bit"}
    repos["team/qlora"] = files | {"adapter_config.json": json.dumps(config).encode()}
    rows = support.pairs(4)
    result = client.eval(rows, "team/qlora", mode="loss")
    plain = support.load_plainly(quantized.save_rounded(tmp_path / "rounded", model), adapter)
    assert result.summary["metrics"]["loss"] == pytest.approx(support.token_loss(plain, rows).item(), rel=1e-5)
    assert result.summary["quantization"] == "nf4"
    assert not any("adapter" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("settings", "how"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "with gptq"),
        ({"text_config": {"quantization_config": {"quant_method": "compressed-tensors"}}}, "with compressed-tensors"),
        # As MLX saves a model.
        ({"quantization": {"group_size": 64, "bits": 4}}, "in a format that it does not name"),
    ],
)
def test_other_quantised_formats_are_refused_from_their_config_alone(hub, settings, how):
    repos, client = hub
    repos["team/other"] = {"config.json": json.dumps(settings).encode()}
    with pytest.raises(InputError, match=f"team/other is quantised {how}, .* Give the model that it was made from"):
        client._start_run().read_model("team/other")


def test_a_hub_that_cannot_be_reached_is_named_as_the_cause(monkeypatch):
    from huggingface_hub import HfApi, constants

    from rowsift_services.runtime import hub_errors

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        api = HfApi(endpoint=f"http://127.0.0.1:{unused.getsockname()[1]}", token=False)
        with pytest.raises(NotFoundError, match="cannot be reached"), hub_errors.explained("a/b", None, "data set"):
            api.dataset_info("a/b")


def test_a_saved_data_set_on_the_hub_gives_the_files_that_it_lists(hub, tmp_path):
    repos, client = hub
    rows = [{"text": f"row {number}"} for number in range(5)]
    saved = DatasetDict(train=Dataset.from_list(rows[:3]), test=Dataset.from_list(rows[3:]))
    saved.save_to_disk(tmp_path)
    files = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in tmp_path.rglob("*.*")}
    repos["team/saved"] = files | {"train/cache-0123456789abcdef.arrow": files["test/data-00000-of-00001.arrow"]}
    assert client.inspect("team/saved").records() == rows[:3]
    assert client.inspect("team/saved::test").records() == rows[3:]


def test_each_file_of_a_hub_data_set_is_read_or_named(hub):
    repos, client = hub
    repos["team/mixed"] = {
        "train-0.jsonl": b'{"text": "first"}\n',
        "train-1.jsonl.zst": pa.compress(b'{"text": "second"}\n', "zstd", asbytes=True),
        "extra.jsonl": b'{"text": "third"}\n',
        "more.7z": b"packed",
        "LICENSE": b"Free to use.",
    }
    dataset = client.inspect("team/mixed")
    assert dataset.records() == [{"text": "first"}, {"text": "second"}]
    notices = " ".join(dataset.notices)
    assert ("extra.jsonl" in notices, "more.7z" in notices, "LICENSE" in notices) == (True, True, False)
