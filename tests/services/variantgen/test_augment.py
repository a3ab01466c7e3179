"""Quotas and outcomes, through the real services. A threshold of 0 leaves the outcome to the generator's server."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

import rowsift
from rowsift.errors import InputError, UnavailableError
from rowsift_services.variants import catalog
from tests import questions, support
from tests.questions import BOILING, KETTLE

ORIGINALS = questions.records(questions.originals())


@pytest.fixture
def augment(client, sage, hosted):
    settings = {"verifier": sage.folder / "verifier", "backend": "hosted", "threshold": 0, "fresh": True}
    return lambda rows=ORIGINALS, **changes: client.augment(rows, **settings | changes)


def test_quotas_are_filled_with_balanced_answers_and_controls(augment, hosted):
    built = augment(quota=8)
    rows = built.records()
    assert Counter(row["type"] for row in rows) == dict.fromkeys(catalog.SAGE_TYPES, 8)
    for name in catalog.SAGE_TYPES:
        labels = Counter(row["label"] for row in rows if row["type"] == name)
        assert labels == ({0: 1, 1: 1, 2: 1, 3: 1, 4: 4} if name == "critical" else dict.fromkeys(range(4), 2))
    for row in rows:
        source = ORIGINALS[row["original_id"]]
        assert {key: row[f"original_{key}"] for key in source} == source
        if row["type"] == "critical" and row["label"] < 4:
            assert (row["context"], row["choices"][row["label"]]) == (
                source["context"],
                source["choices"][source["label"]],
            )
    assert built.summary["per_accepted"]["written_tokens"] == 7
    assert built.summary["trained"] == {"generator": False, "verifier": True}
    assert any("The generator is untrained" in notice for notice in built.notices)
    assert len(hosted.seen) == 52
    assert {(request["model"], request["key"], request["response_format"]["type"]) for request in hosted.seen} == {
        ("writer", "Bearer hosted-key", "json_schema")
    }


def test_malformed_replies_are_counted_by_reason_and_tried_again(augment, hosted, tmp_path):
    bad = [questions.chat("Sure!"), questions.chat('{"context": "A', "length"), questions.chat("{}")]
    hosted.answer = lambda body: bad.pop() if bad else questions.well_written(body)
    built = augment(types="restatement", quota=5, rejected=tmp_path / "rejected.jsonl")
    reasons = {"the reply is not JSON": 1, "the reply was still going at its limit": 1, "the reply lacks a field": 1}
    assert (built.summary["rows"], built.summary["attempts"], built.summary["reasons"]) == (5, 8, reasons)
    assert built.summary["structural_rate"]["value"] == 5 / 8
    assert {attempt["reply"] for attempt in support.read_jsonl(tmp_path / "rejected.jsonl")} == {
        "Sure!",
        '{"context": "A',
        "{}",
    }


def test_the_cap_ends_it_and_the_shortfall_is_reported(augment, tmp_path):
    built = augment(ORIGINALS[:2], types="causal", quota=3, attempts=2)
    assert [built.summary[key] for key in ("rows", "shortfall", "attempts")] == [2, 1, 6]
    assert (
        "causal has 2 of 3 variants after 6 attempts. Most often (4), it repeats an accepted variant." in built.notices
    )

    with pytest.raises(InputError, match="No variant was accepted"):
        augment(types="causal", quota=2, threshold=1, output=tmp_path / "a.jsonl", rejected=tmp_path / "b.jsonl")
    assert [attempt["outcome"] for attempt in support.read_jsonl(tmp_path / "b.jsonl")] == ["rejected"] * 10
    assert not (tmp_path / "a.jsonl").exists()


@pytest.mark.parametrize(("quota", "rows", "attempts"), [(None, 3, 8), (8, 8, 13)])
def test_a_hopeless_original_gets_only_its_own_attempts(augment, hosted, quota, rows, attempts):
    numbers = count()

    def answer(body):
        texts = questions.TEXTS | {"reason": f"It was day {next(numbers)}."}
        return questions.chat("Sure!" if "box" in str(body) else json.dumps(texts))

    hosted.answer = answer
    summary = augment(ORIGINALS[:4], types="causal", quota=quota).summary
    assert (summary["rows"], summary["attempts"]) == (rows, attempts)


def test_a_request_that_always_fails_does_not_block_the_job(augment, hosted):
    hosted.answer = lambda body: (500, "oops") if "box" in str(body) else questions.well_written(body)
    summary = augment(ORIGINALS[:3], types="causal", attempts=2).summary
    assert (summary["rows"], summary["outcomes"]["no_reply"], summary["shortfall"]) == (2, 2, 1)


def test_a_rewritten_context_keeps_the_space_after_its_prefix(augment):
    row = {"activity_label": "Home", "ctx": "[header] How to make tea [title] Boil water.", "label": 0}
    (variant,) = augment([row | {"endings": ["Pour it.", "Sing."]}], types="restatement").records()
    assert (variant["prompt_before"], variant["original_context"][:3]) == ("Home: ", "How")


def test_unsuited_and_unusable_originals_are_counted_and_named(augment):
    items = [BOILING, replace(BOILING, choices=("0 C", "all of the above"), label=0), replace(KETTLE, label=7)]
    built = augment(questions.records(items), types="negation")
    assert built.summary["types"]["negation"]["not_applicable"] == {"a choice refers to other choices": 1}
    assert built.summary["rows"] == 1
    assert "1 of 3 rows get no variants" in built.notices[0]
    with pytest.raises(InputError, match="label"):
        augment([original | {"label": ""} for original in ORIGINALS])


def test_a_dead_server_is_tried_four_times_and_loses_nothing(augment, hosted):
    numbers = count()
    hosted.answer = lambda body: questions.well_written(body) if next(numbers) < 64 else (503, "away")
    settings = {"types": "causal,reverse,restatement,scenario", "quota": 20, "seed": 5, "fresh": False}
    with pytest.raises(UnavailableError, match=r"answers 503.*The 64 accepted variants are kept"):
        augment(**settings)
    assert len(hosted.seen) == 64 + 4 * 16

    hosted.answer, hosted.seen = questions.well_written, []
    resumed = augment(**settings)
    assert (len(hosted.seen), resumed.summary["rows"]) == (16, 80)
    assert resumed.records() == augment(**settings | {"fresh": True}).records()


def test_a_request_that_is_refused_is_in_no_pass_rate(augment, hosted):
    hosted.answer = lambda body: (400, "no") if "box" in str(body) else questions.well_written(body)
    summary = augment(ORIGINALS[:5], types="causal", attempts=1).summary
    assert (summary["outcomes"]["no_reply"], summary["retries"], summary["pass_rate"]["value"]) == (1, 0, 1)


def test_a_reasoning_model_writes_variants_and_its_unfinished_thoughts_are_in_no_pass_rate(augment, hosted):
    def answer(body):
        for name in ("max_tokens", "temperature"):
            if name in body:
                return 400, {"error": {"message": "Unsupported.", "param": name}}
        has_room = body["max_completion_tokens"] > 3000 and "box" not in str(body)
        return questions.well_written(body) if has_room else questions.chat("", "length")

    hosted.answer = answer
    built = augment(ORIGINALS[:5], types="causal", attempts=1)
    assert built.summary["reasons"] == {"the model was still reasoning at its limit": 1}
    assert (built.summary["rows"], built.summary["outcomes"]["no_reply"]) == (4, 1)
    assert built.summary["structural_rate"]["value"] == 1
    assert any("samples at its own" in notice for notice in built.notices)


def test_an_endpoint_without_schemas_still_serves(augment, hosted):
    hosted.answer = lambda body: (
        (400, "response_format?") if "response_format" in body else questions.well_written(body)
    )
    built = augment(types="causal", quota=3)
    assert built.summary["rows"] == 3
    assert any("not constrained" in notice for notice in built.notices)


def test_transformers_writes_the_same_at_any_batch_size(client, sage):
    settings = {"model": sage.folder, "backend": "transformers", "threshold": 0, "quota": 4, "fresh": True}
    whole, single = (client.augment(ORIGINALS, batch_tokens=size, precision="float64", **settings) for size in (999, 1))
    assert whole.summary["shortfall"] == 0
    assert whole.summary["per_accepted"] == single.summary["per_accepted"]
    assert [row | {"probability": 0} for row in whole.records()] == [
        row | {"probability": 0} for row in single.records()
    ]


def test_shuffle_needs_no_model_and_keeps_the_benchmarks_prompt(cli, tmp_path):
    (tmp_path / "quiz.csv").write_text("question,A,B,C,D,answer\nWhat is 2 + 2?,3,4,5,6,B\n")
    done = cli("augment", "quiz.csv", "--types", "shuffle", "-o", "out.jsonl")
    assert "Wrote 1 variants of 1 originals" in done.stdout
    (row,) = support.read_jsonl(tmp_path / "out.jsonl")
    assert (row["choices"][row["label"]], row["label"] == 1) == ("4", False)
    assert (row["prompt_before"], row["prompt_after"]) == ("Question: ", "\nAnswer:")


def test_an_installed_type_is_written_and_checked(sage, hosted, tmp_path, monkeypatch):
    source = shutil.copytree(support.ROOT / "examples/variant_type", tmp_path / "plugin")
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("ROWSIFT_ENDPOINT_OWN_URL", hosted.url)
    monkeypatch.setenv("ROWSIFT_ENDPOINT_OWN_MODEL", "writer")
    with rowsift.connect(store=tmp_path / "store") as client:
        built = client.augment(
            ORIGINALS[:2], types="aside", verifier=sage.folder / "verifier", backend="own", threshold=0
        )
        assert [row["context"] for row in built.records()] == [
            f"It is a Monday. {original['context']}" for original in ORIGINALS[:2]
        ]
    assert "The verifier was not trained on the type 'aside'." in built.notices
    assert "no bearing on the answer" in json.dumps(hosted.seen)
