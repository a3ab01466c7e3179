"""`rowsift fit`, the check that a workflow's steps fit before any starts, and where the two memory settings go."""

import json
import shutil
from functools import partial

import pytest

from benchmarks import shapes
from rowsift._run.messages import encoding_message
from rowsift._run.run import Run
from rowsift._shared.wire import file_digest
from rowsift.cli._memory_views import format_fit
from rowsift.errors import InputError
from rowsift.v1 import artifacts_pb2
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._experiment import ArmSetup
from tests import questions, support
from tests.services.runtime.test_safety import edited

POOL = support.pairs(40)
REFERENCES = support.pairs(3, seed=1)
ITEMS = [{"context": row["prompt"], "choices": [" box", " late"], "label": 0} for row in support.pairs(8, seed=2)]
# As the two models' cards give them.
WEIGHTS_8B = 8.03e9
WEIGHTS_1B = 1.236e9
MODEL_JOBS = {"score", "train", "evaluate", "index", "trace"}


def save_config(folder, config):
    config.save_pretrained(folder)
    support.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def config_8b(tmp_path_factory):
    """A folder with Llama-3.1-8B's configuration and a tokenizer, and no weights."""
    return save_config(tmp_path_factory.mktemp("8b"), shapes.llama_8b())


@pytest.fixture(scope="module")
def unloadable_1b(tmp_path_factory, model):
    """Llama-3.2-1B's configuration beside a tiny model's weights. It can be planned, and any job on it would fail."""
    folder = save_config(tmp_path_factory.mktemp("1b"), shapes.llama_1b())
    shutil.copy(model / "model.safetensors", folder)
    return folder


def by_name(summary):
    return {job["name"]: job for job in summary["jobs"]}


def test_fit_needs_no_weights_and_its_remedy_is_one_that_fits(client, cli, config_8b):
    whole = json.loads(cli("fit", config_8b, "--device-memory", "16GB", "--json").stdout)
    jobs = by_name(whole)
    assert {"train", "eval", "score", "clean", "curate", "trace", "grad-sim", "train-full"} <= jobs.keys()
    assert (whole["device"], whole["device_gb"], whole["row_tokens"]) == ("GPU", 16, 2048)
    # The weights alone are over 16 GB.
    assert not any(job["fits"] for job in jobs.values())
    (evaluation,) = jobs["eval"]["steps"]
    assert evaluation["parts_gb"]["weights"] == pytest.approx(2 * WEIGHTS_8B / 1e9, rel=0.01)
    assert jobs["clean"]["peak_gb"] >= max(jobs["train"]["peak_gb"], jobs["eval"]["peak_gb"])

    (remedy,) = [remedy for remedy in evaluation["remedies"] if remedy["flags"] == "--quantization nf4"]
    in_nf4 = client.fit(config_8b, device_memory="16GB", quantization="nf4")
    quantized = by_name(in_nf4)
    assert quantized["eval"]["fits"]
    assert quantized["eval"]["peak_gb"] == remedy["peak_gb"] < 16
    assert "train-full" not in quantized
    assert any(notice.startswith("`train --tuning full` is left out") for notice in in_nf4["notices"])
    assert whole["parameter_count"] == in_nf4["parameter_count"] == pytest.approx(WEIGHTS_8B, rel=0.001)

    text = " ".join(format_fit(whole).split())
    assert "(8.03B parameters) on a GPU with 16 GB, with rows of 2,048 tokens" in text
    assert "Evaluation needs" in text
    assert "Give --quantization nf4" in text


def misfit(name, peak_gb, *remedies, refused=True, changes=()):
    """Return the plan of a step that does not fit."""
    settings = {"precision": "bfloat16", "batch_tokens": 64, "checkpointing": True, "parameters": None}
    verdict = {"fits": False, "refused": refused, "changes": changes, "needed_gb": peak_gb + 5}
    remedies = [{"flags": flags, "peak_gb": 20} for flags in remedies]
    return {"step": name, "peak_gb": peak_gb, "remedies": remedies, **settings, **verdict}


def notes_on(*steps):
    """Return the notes that `fit` prints for a command with some steps."""
    job = {"name": "clean", "peak_gb": 60, "steps": steps}
    device = {"device": "GPU", "device_gb": 24, "row_tokens": 2048}
    text = format_fit({"model": "m", "parameter_count": 10**9, "quantization": None, "jobs": [job], **device})
    return [note.strip() for note in " ".join(text.split("\n\n")[2].split()).split("clean:")[1:]]


@pytest.mark.parametrize(
    ("for_scoring", "for_training", "advice"),
    [
        (
            ["--quantization nf4"],
            ["--quantization nf4 --max-length 512"],
            "Give --quantization nf4 --max-length 512, or use",
        ),
        (
            ["--quantization nf4", "--max-length 1024"],
            ["--quantization nf4", "--max-length 256"],
            "Give --quantization nf4 or --max-length 256, or use",
        ),
        (["--quantization nf4"], [], "Use"),
    ],
)
def test_a_command_gets_one_note_whose_remedies_serve_all_its_steps(for_scoring, for_training, advice):
    notes = notes_on(misfit("Training", 50, *for_training), misfit("Scoring", 60, *for_scoring))
    assert notes == [f"Scoring needs 60 GB. {advice} a device with 65 GB."]


def test_a_command_that_may_fit_says_which_defaults_give_way():
    change, advice = notes_on(misfit("Tracing", 23, refused=False, changes=["The model runs in bfloat16."]))
    assert change == "The model runs in bfloat16."
    assert advice.startswith("Tracing needs 23 GB, and may run out of memory.")


def test_fit_names_the_quantisation_in_which_a_model_was_saved(client, model, tmp_path):
    saved_as = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    folder = edited(model, tmp_path / "nf4", "config.json", quantization_config=saved_as)
    assert client.fit(folder)["quantization"] == "nf4"


def test_a_config_with_a_value_of_the_wrong_type_is_bad_input(client, model, tmp_path):
    folder = edited(model, tmp_path / "typo", "config.json", hidden_size="4096x")
    for start in (client.fit, partial(client.eval, ITEMS), partial(client.train, POOL)):
        with pytest.raises(InputError, match=r"config.json has a wrong value: .*hidden_size.*4096x.* Correct it"):
            start(folder)


def test_fit_sends_no_weights_and_plans_an_adapter_with_its_base(client, tmp_path):
    base = support.save_model(tmp_path / "base", seed=151)
    adapter = support.save_adapter(tmp_path / "adapter", base)
    digests = [file_digest(base / "model.safetensors")]
    summary = client.fit(adapter)

    connection = client._connection
    request = artifacts_pb2.FindMissingBlobsRequest(digests=digests)
    assert connection.call(connection.artifacts.FindMissingBlobs, request).digests == digests
    # With no size it plans for the server's own device, and no row is longer than the model's context.
    assert summary["row_tokens"] == 256
    assert all(job["fits"] for job in summary["jobs"])
    assert by_name(summary)["trace"]["steps"][0]["parameters"] == "lora"


def test_a_model_that_was_read_for_fit_cannot_run(client, model):
    without_weights = client._start_run().without_weights().read_model(model)
    with pytest.raises(InputError, match="was read without its weights"):
        client.eval(ITEMS, without_weights)


@pytest.mark.parametrize(
    "start",
    [
        lambda client, **settings: client.curate(POOL, REFERENCES, ITEMS, method="bm25", **settings),
        lambda client, **settings: client.clean(POOL, REFERENCES, method="bm25", **settings),
        lambda client, **settings: client.harden(
            POOL, questions.records(questions.originals()), method="bm25", types="shuffle", **settings
        ),
        lambda client, **settings: client.bench("lds", pool=POOL, reference=REFERENCES, method="bm25", **settings),
    ],
    ids=["curate", "clean", "harden", "bench"],
)
def test_training_that_cannot_fit_stops_a_workflow_before_its_first_step(client, unloadable_1b, tmp_path, start):
    with support.recording_jobs(client) as kinds, pytest.raises(InputError) as refusal:
        start(client, model=unloadable_1b, tuning="full", device_memory="7GB", output=tmp_path / "out")
    assert refusal.match(r"^Training does not fit: it needs \S+ GB, .* the limit of 7 GB\. Give .*lora")
    assert not MODEL_JOBS.intersection(kinds)
    assert not (tmp_path / "out").exists()


def test_a_step_that_will_not_run_need_not_fit(client, unloadable_1b):
    settings = {"method": "bm25", "tuning": "full", "device_memory": "7GB", "train": False}
    summary = client.curate(POOL, REFERENCES, ITEMS, unloadable_1b, **settings)
    assert summary["selected"]["rows"] == 4
    assert "bm25 needs no model, so --device-memory is ignored." in summary["notices"]


def test_a_warm_up_is_checked_before_it_starts(client, unloadable_1b):
    with support.recording_jobs(client) as kinds, pytest.raises(InputError, match="does not fit"):
        client.score(POOL, REFERENCES, unloadable_1b, method="less", device_memory="2GB")
    assert not MODEL_JOBS.intersection(kinds)


def test_the_verifier_keeps_to_the_limit(client, unloadable_1b):
    with pytest.raises(InputError, match="The verifier does not fit"):
        client.verify(ITEMS, model=unloadable_1b, device_memory="2GB")


def test_a_workflow_says_that_its_max_length_will_not_shorten_test_items(client, unloadable_1b):
    run = client._start_run({"device_memory": 4 * 10**9})
    setup = ArmSetup(
        model=run.read_model(unloadable_1b), settings={}, seed=0, precision="auto", encoding=encoding_message({})
    )
    long_item = {**ITEMS[0], "context": "the parcel is late " * 25_000}
    with pytest.raises(InputError, match=r"--max-length \d+.* cuts no test items, .* those of items "):
        setup.fitted(run, None, [Benchmark("items", run.read_dataset([long_item], "benchmark"), {})])


def test_a_method_that_needs_float32_is_neither_given_nor_offered_bfloat16(client, unloadable_1b):
    # The weights take 4.9 GB in float32, and half of that in bfloat16.
    with pytest.raises(InputError, match="does not fit") as refusal:
        client.score(POOL, REFERENCES, unloadable_1b, method="mates-probe", device_memory=int(4 * WEIGHTS_1B))
    assert "bfloat16" not in str(refusal.value)


def test_all_arms_get_the_precision_that_memory_decides(client, unloadable_1b):
    # The weights take 4.9 GB in float32, and half of that in bfloat16.
    run = client._start_run({"device_memory": int(4 * WEIGHTS_1B)})
    setup = ArmSetup(
        model=run.read_model(unloadable_1b), settings={}, seed=0, precision="auto", encoding=encoding_message({})
    )
    benchmark = Benchmark("items", run.read_dataset(ITEMS, "benchmark"), {})
    assert setup.fitted(run, run.read_dataset(POOL, "pool"), [benchmark]).precision == "bfloat16"
    (notice,) = run.notices
    assert notice == "Every arm is trained and evaluated in bfloat16, because float32 would not fit."


def test_a_command_that_cannot_use_a_setting_says_so(client, model, caplog):
    client.score(POOL, REFERENCES, method="bm25", quantization="nf4", device_memory="3GB")
    assert "bm25 needs no model, so `quantization` and `device_memory` are ignored." in caplog.messages
    client.augment(ITEMS, types="shuffle", quantization="nf4")
    assert "These types need no model, so `quantization` is ignored." in caplog.messages
    client.eval(ITEMS, predictions=[{"prediction": "A"}] * len(ITEMS), device_memory="3GB")
    assert "No model runs here, so `device_memory` is ignored." in caplog.messages
    with pytest.raises(InputError, match="sage train cannot take `quantization`"):
        client.sage_train(questions.variant_records(), quantization="nf4")
    with pytest.raises(InputError, match="freezes the model's weights"):
        client.train(POOL, model, tuning="full", quantization="nf4")


def test_a_size_changes_no_id_and_a_quantisation_does(client, model):
    plain = client.eval(ITEMS, model)
    assert "quantization" not in plain.spec
    assert client.eval(ITEMS, model, device_memory="3GB").id == plain.id
    quantized = client.eval(ITEMS, model, quantization="nf4")
    assert quantized.summary["quantization"] == "nf4"
    assert quantized.records()[0]["log_probabilities"] != plain.records()[0]["log_probabilities"]


@pytest.mark.long
def test_every_step_of_a_workflow_gets_both_settings(client, model, tmp_path, monkeypatch):
    requests = []
    await_job = Run._await_job

    def record(run, label, rpc, request):
        requests.append(request)
        return await_job(run, label, rpc, request)

    monkeypatch.setattr(Run, "_await_job", record)
    settings = {"quantization": "nf4", "device_memory": "3GB", "draws": 2, "epochs": 1, "keep": 8}
    options = {"warmup_epochs": 1, "warmup_lora_rank": 4}
    summary = client.curate(POOL, REFERENCES, ITEMS, model, method="less", options=options, output=tmp_path, **settings)

    with_model = [request for request in requests if "execution" in request.DESCRIPTOR.fields_by_name]
    with_model = [request for request in with_model if request.spec.model]
    assert {type(request).__name__ for request in with_model} == {"ScoreRequest", "TrainRequest", "EvaluateRequest"}
    assert {(request.spec.quantization, request.execution.device_memory) for request in with_model} == {("nf4", 3e9)}
    notice = "The model was quantised to nf4 in these steps: scoring, training, evaluation."
    assert notice in summary["notices"]
    assert notice in (tmp_path / "report.html").read_text()
    with support.recording_jobs(client) as kinds:
        repeated = client.run(tmp_path / "recipe.yaml", output=tmp_path / "again")
    assert not MODEL_JOBS.intersection(kinds)
    assert repeated["settings"] == summary["settings"]
    assert "device_memory: 3GB" in (tmp_path / "recipe.yaml").read_text()
