"""The reward, and the three stages."""

import json
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from rowsift.errors import InputError, PreconditionError
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.training import networks
from rowsift_services.training.sage import examples as sage_examples
from rowsift_services.training.sage import reward
from rowsift_services.training.sage.settings import StageSettings
from rowsift_services.training.sage.trainers import StageTrainer
from rowsift_services.training.settings import Settings
from rowsift_services.variants import catalog, examples, prompts
from rowsift_services.variants.verdicts import Verdict
from tests import questions, support
from tests.questions import KETTLE, TEXTS


def grpo_prompt(name):
    return sage_examples.GrpoPrompt(name, KETTLE, catalog.load(name).plan(KETTLE, Random(0)))


def accepting(candidates):
    return [Verdict(0.9)] * len(candidates)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("restatement", json.dumps({"context": KETTLE.context, "answer": KETTLE.answer})),
        ("restatement", json.dumps({"context": "Tea time. she", "answer": " "})),
        ("causal", json.dumps(TEXTS | {"wrong2": TEXTS["wrong1"].lower()})),
        ("causal", '{"reason": "It was ti'),
    ],
    ids=["copy", "empty field", "repeated choice", "unparsable"],
)
def test_a_broken_reply_earns_nothing_from_a_verifier_that_accepts_all(name, reply):
    assert reward.rewards([grpo_prompt(name)] * 2, [reply, json.dumps(TEXTS)], accepting) == [0, 0.9]


def test_no_verdict_is_no_reward_rather_than_zero():
    verdicts = [Verdict(no_verdict="too long"), Verdict(0.2)]
    replies = [json.dumps(TEXTS), "", json.dumps(TEXTS)]
    assert reward.rewards([grpo_prompt("causal")] * 3, replies, lambda _: verdicts) == [None, 0, 0.2]


def start(base, folder, adapter=None, **settings):
    tokenizer = support.tokenizer(chat=True)
    tokenizer.pad_token = tokenizer.eos_token
    network = networks.prepare(base, adapter, Settings(), LoadSpec("float32"))
    return StageTrainer(network, tokenizer, StageSettings(**settings), folder), network, tokenizer


def weights(run):
    return torch.cat([value.flatten() for name, value in run.state().items() if name.startswith("weight/")]).clone()


@pytest.mark.parametrize(("other", "learns"), [(None, False), (0.0, True)])
def test_grpo_learns_nothing_from_a_missing_verdict(sage, instruction_model, tmp_path, monkeypatch, other, learns):
    monkeypatch.setattr(reward, "rewards", lambda *_: [0.8, other, 0.8, other])
    adapter = sage.folder / "generator"
    run, *_ = start(instruction_model, tmp_path, adapter, batch_size=1, samples=4, kl=0, temperature=2)
    before = weights(run)
    run.train_grpo([grpo_prompt("causal")], prompts.ModelCard(catalog.SAGE_TYPES), accepting)
    assert (not torch.equal(weights(run), before)) == learns


@pytest.mark.parametrize("make", [sage_examples.make_verifier_example, sage_examples.make_generator_example])
def test_the_supervised_loss_is_transformers_own(instruction_model, tmp_path, make):
    run, _, tokenizer = start(instruction_model, tmp_path, batch_size=6)
    made = (make(variant, tokenizer) for variant in examples.verifier_examples(questions.variants(3), seed=0))
    rows = [example for example in made if isinstance(example, sage_examples.SftExample)][:6]
    run.train_sft(rows)
    network = support.load_plainly(instruction_model)
    counts = [sum(label >= 0 for label in row.labels) for row in rows]
    losses = [network(torch.tensor([row.ids]), labels=torch.tensor([row.labels])).loss.item() for row in rows]
    expected = sum(count * loss for count, loss in zip(counts, losses, strict=True)) / sum(counts)
    assert run.history[0]["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_a_resumed_stage_ends_with_the_same_weights(sage, instruction_model, tmp_path, stage):
    def train(saved):
        adapter = sage.folder / "generator" if stage == "grpo" else None
        run, _, tokenizer = start(instruction_model, tmp_path, adapter, batch_size=2, samples=4, learning_rate=1e-3)
        states, run.saved_state = [], saved
        run.after_step = lambda: states.append({name: tensor.clone() for name, tensor in run.state().items()})
        if stage == "grpo":
            card = prompts.ModelCard(catalog.SAGE_TYPES)
            run.train_grpo([grpo_prompt("causal")] * 6, card, lambda some: [Verdict(n / 8) for n in range(len(some))])
        else:
            run.train_sft(
                [sage_examples.make_generator_example(variant, tokenizer) for variant in questions.variants(1)[:6]]
            )
        return states, weights(run)

    states, whole = train({})
    later, resumed = train(states[0])
    assert (len(states), len(later)) == (3, 2)
    assert torch.equal(resumed, whole)
    assert not torch.equal(*(next(v for k, v in state.items() if k.startswith("weight/")) for state in states[::2]))


def test_all_three_stages_learn_and_are_measured_on_other_questions(sage, client, instruction_model):
    stages, counts = sage.summary["stages"], sage.summary["originals"]
    assert all(stages[name]["last_loss"] < stages[name]["first_loss"] / 2 for name in ("verifier", "generator"))
    rates = {generator["name"]: generator["structural_rate"]["value"] for generator in sage.summary["generators"]}
    assert rates["untrained"] < 0.5 < min(rates["sft"], rates["sft+grpo"])
    before, after = (
        load_file(sage.folder / name / "adapter_model.safetensors") for name in ("generator-sft", "generator")
    )
    assert before.keys() == after.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert support.load_plainly(instruction_model, sage.folder / "generator")

    def originals(artifact, field):
        rows = client.artifact(client.artifact(artifact).spec[field]).records()
        return {row.get("original_context", row["context"]) for row in rows}

    taught = originals(stages["generator"]["artifact"], "data") | originals(stages["verifier"]["artifact"], "data")
    unseen = originals(sage.summary["verifier"]["artifact"], "dataset")
    assert unseen == originals(sage.summary["generators"][0]["artifact"], "benchmark")
    assert (len(taught), len(unseen), len(taught | unseen)) == (counts["train"], counts["held_out"], 24)


def test_asking_again_trains_nothing(sage, client):
    before = len(client.jobs())
    again = client.sage_train(questions.variant_records(), **sage.settings)
    assert (again["stages"], len(client.jobs())) == (sage.summary["stages"], before)


def test_stages_can_be_run_one_after_another(sage, client, tmp_path):
    def run(stages, **changes):
        options = {key: value for key, value in questions.OPTIONS.items() if key.partition(".")[0] in stages}
        settings = sage.settings | {"stages": stages, "options": options, "output": tmp_path} | changes
        return client.sage_train(questions.variant_records(), **settings)

    run("verifier")
    whole = run("generator,grpo", verifier=tmp_path / "verifier")
    assert (whole["verifier"], list(whole["stages"])) == (sage.summary["verifier"], ["verifier", "generator", "grpo"])
    with pytest.raises(InputError, match="GRPO would start from the base model"):
        run("grpo", verifier=tmp_path / "verifier", model=None)
    again = run("grpo", verifier=tmp_path / "verifier", model=tmp_path / "generator-sft")
    assert [generator["name"] for generator in again["generators"]] == ["given", "grpo"]
    assert again["stages"]["generator"] == sage.summary["stages"]["generator"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"options": {"grpo.samples": 1}}, InputError, "samples"),
        ({"options": {"samples": 4}}, InputError, "STAGE.KEY"),
        ({"stages": "grpo"}, InputError, "GRPO needs a verifier"),
        ({"preset": "paper"}, PreconditionError, "Colocated vLLM needs a GPU"),
        ({"variants": questions.records(questions.originals())}, InputError, "No row holds its original"),
    ],
)
def test_a_mistake_stops_it_before_any_training(client, instruction_model, changes, error, message):
    if changes.get("preset") and torch.cuda.is_available():
        pytest.skip("there is a GPU")
    before = sum(job["kind"] == "train-variant-model" for job in client.jobs())
    with pytest.raises(error, match=message):
        client.sage_train(**{"variants": questions.variant_records(), "model": instruction_model} | changes)
    assert sum(job["kind"] == "train-variant-model" for job in client.jobs()) == before
