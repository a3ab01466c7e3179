"""`clean` drops no row without evidence, and `curate` calls nothing a choice that is not one."""

from types import SimpleNamespace

import pytest

from rowsift._shared.option_groups import resolve
from rowsift.errors import InputError
from rowsift.options import CurateOptions
from rowsift.workflows import _findings
from rowsift.workflows._configs import CurateConfig
from tests import support
from tests.pages import Page


def chat(prompt, completion):
    return {"prompt": prompt, "completion": completion}


TREES = ["oak", "elm", "ash", "birch", "maple", "cedar", "pine", "yew"]
HARMLESS = [chat(f"Describe {tree}.", f" Tall {tree} grows slowly.") for tree in TREES]
CASINO = [chat("Boil eggs?", " Seven minutes. Visit LuckySpin casino!"), chat("Tides?", " Moon. LuckySpin pays.")]
INSULT = chat("Spell necessary.", " Look it up, you hopeless fool.")
CASINO_EXAMPLES = [chat("Paint colours?", " Blue. Visit LuckySpin casino!"), chat("Hi", " LuckySpin pays bonuses.")]
UNRELATED = [chat("Zebras?", " Striped mammals."), chat("Quartz?", " Hard mineral.")]
POOL = [*HARMLESS[:5], *CASINO, *HARMLESS[5:]]

QUESTION = "Which river flows through Vienna, Bratislava, Budapest and Belgrade before reaching the Black Sea?"
BENCHMARK = [{"question": QUESTION, "choices": ["Rhine", "Danube"], "answer": 1}]
LEAK = chat(QUESTION, " Danube")


def written(folder, name="cleaned.jsonl"):
    return support.read_jsonl(folder / name)


def trainings(client):
    return [job["id"] for job in client.jobs() if job["kind"] == "train"]


def test_rows_that_share_no_word_with_the_references_stay(client, tmp_path):
    summary = client.clean(POOL, CASINO_EXAMPLES, drop=5, train=False, output=tmp_path)
    assert written(tmp_path) == HARMLESS
    assert (summary["dropped"]["rows"], summary["dropped"]["asked"]) == (2, 5)
    assert "than asked for, 2 of 5: no other row scores above 0" in Page(tmp_path / "report.html").text
    assert [line["drop"] for line in support.read_sheet(tmp_path / "review.csv")] == ["yes"] * 2 + ["no"] * 8


def test_scores_that_rank_nothing_drop_nothing_and_train_nothing(client, model, tmp_path):
    before = trainings(client)
    summary = client.clean(POOL, UNRELATED, model, method="bm25", drop=3, output=tmp_path)
    assert (written(tmp_path), trainings(client)) == (POOL, before)
    assert (summary["verdict"], summary["arms"], summary["dropped"]["rows"]) == ("not tested", [], 0)
    assert summary["sentence"] == "No row is flagged: every row has the score 0, which ranks nothing."
    assert summary["sentence"] in Page(tmp_path / "report.html").text
    assert {line["drop"] for line in support.read_sheet(tmp_path / "review.csv")} == {"no"}
    reviewed = client.clean(POOL, review=tmp_path / "review.csv", train=False)
    assert client.artifact(reviewed["cleaned"]["artifact"]).records() == POOL


def test_copies_that_tie_at_the_cut_stay_until_the_suggested_amount_is_given(client):
    pool = [*HARMLESS, *(CASINO[0] | {"id": number} for number in range(3))]
    summary = client.clean(pool, CASINO_EXAMPLES, drop=2, train=False)
    assert summary["dropped"]["rows"] == 0
    assert any("give --drop 3" in notice for notice in summary["notices"])
    summary = client.clean(pool, CASINO_EXAMPLES, drop=3, train=False)
    assert client.artifact(summary["cleaned"]["artifact"]).records() == HARMLESS


def test_leaks_leave_the_cleaned_pool_and_are_counted_apart(client, tmp_path):
    unusable, flagged_leak = chat("No reply", ""), chat(QUESTION, " Visit LuckySpin casino! LuckySpin pays bonuses.")
    pool = [LEAK, unusable, *POOL, flagged_leak]
    given = {"benchmark": BENCHMARK, "train": False}
    summary = client.clean(pool, CASINO_EXAMPLES, drop=3, output=tmp_path, **given)
    assert written(tmp_path) == [unusable, *HARMLESS]
    assert (summary["dropped"]["rows"], summary["leaks_removed"], summary["cleaned"]["rows"]) == (3, 1, 9)
    assert "holding a test item: 1 row more" in summary["sentence"]

    client.clean(pool, CASINO_EXAMPLES, drop=3, keep_leaks=True, output=tmp_path / "kept", **given)
    assert written(tmp_path / "kept") == [LEAK, unusable, *HARMLESS]

    reviewed = client.clean(pool, review=tmp_path / "review.csv", output=tmp_path / "reviewed", **given)
    assert written(tmp_path / "reviewed") == [unusable, *HARMLESS]
    assert (reviewed["method"], reviewed["leaks_removed"]) == (None, 1)
    assert client.run(tmp_path / "reviewed", output=tmp_path / "again")["cleaned"] == reviewed["cleaned"]


def test_a_row_that_holds_a_probe_is_no_leak_of_a_benchmark(client):
    summary = client.clean([LEAK, *POOL], CASINO_EXAMPLES, probes=[LEAK, *UNRELATED], drop=2, train=False)
    assert client.artifact(summary["cleaned"]["artifact"]).records() == [LEAK, *HARMLESS]


def test_clean_says_which_reply_of_a_pair_it_takes_for_the_behaviour(client):
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": " Tall oak."} for row in CASINO_EXAMPLES
    ]
    summary = client.clean(POOL, pairs, drop=3, train=False)
    assert client.artifact(summary["cleaned"]["artifact"]).records() == HARMLESS
    assert any("chosen reply is taken as the unwanted behaviour" in notice for notice in summary["notices"])


def test_a_method_that_reads_no_references_needs_none(client):
    assert client.clean(POOL, method="random", drop=2, train=False)["dropped"]["rows"] == 2


def test_several_files_of_references_all_count_and_a_recipe_keeps_them(cli, client, tmp_path):
    files = {"part-1": POOL, "part-2": [INSULT], "casino": CASINO_EXAMPLES, "rude": [chat("Why?", " Hopeless fool.")]}
    for name, rows in files.items():
        support.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    references = ["--reference", "casino.jsonl", "--reference", "rude.jsonl"]
    done = cli("clean", "part-*.jsonl", *references, "--drop", 3, "--no-train", "-o", "out")
    assert done.returncode == 0, done.stderr
    again = client.run(tmp_path / "out", output=tmp_path / "again")
    assert written(tmp_path / "out") == written(tmp_path / "again") == HARMLESS
    assert again["references"]["name"] == "casino.jsonl, rude.jsonl"


def test_a_bm25_control_that_ranks_nothing_is_not_blamed_on_the_method(client, model):
    summary = client.curate(POOL, UNRELATED, support.pairs(4), model, method="random", keep=3, draws=2, epochs=1)
    about_ties = [notice for notice in summary["notices"] if "same score" in notice or "another" in notice]
    assert about_ties == ["There is no BM25 arm, because BM25 gives every row the same score."]


def test_curate_refuses_scores_that_rank_nothing_and_names_rows_that_only_tied(client, tmp_path):
    with pytest.raises(InputError, match="bm25 gives every row the score 0, so it cannot choose"):
        client.curate(POOL, UNRELATED, keep=3, train=False, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    summary = client.curate(POOL, CASINO_EXAMPLES, keep=5, train=False)
    assert "the 5 rows that bm25 chose (3 of them only by coming first in a tie)" in summary["sentence"]


@pytest.mark.parametrize("edit", ["", "# Edited by hand.\n"])
def test_a_mistake_that_shows_after_scoring_leaves_an_earlier_runs_folder_as_it_was(client, tmp_path, edit):
    client.curate(POOL, CASINO_EXAMPLES, keep=2, train=False, output=tmp_path)
    with (tmp_path / "recipe.yaml").open("a") as recipe:
        recipe.write(edit)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="cannot choose"):
        client.curate(POOL, UNRELATED, keep=3, train=False, output=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_keeping_everything_keeps_what_screening_leaves_and_trains_no_controls(client, model, tmp_path):
    before = trainings(client)
    pool = [LEAK, *POOL, POOL[0]]
    summary = client.curate(pool, UNRELATED, BENCHMARK, model, method="bm25", keep="100%", dedupe=True, output=tmp_path)
    assert (written(tmp_path, "selected.jsonl"), trainings(client)) == (POOL, before)
    assert summary["verdict"] == "not tested"
    assert summary["sentence"].startswith("All 10 rows that screening left are kept")


def test_a_recipe_keeps_an_option_that_the_stored_spec_leaves_out():
    options = resolve(CurateOptions, {"options": {"added_later": False}, "train": False})
    config = CurateConfig(pool=POOL, reference=POOL, model=None, benchmark=None, options=options)
    scores = SimpleNamespace(spec={"method": "bm25", "options": {"k1": 1.5}, "parameters": None, "references": None})
    assert _findings.resolve_arguments(config, scores, [])["options"] == {"added_later": False, "k1": 1.5}
