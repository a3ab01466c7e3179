"""Arms train side by side on several workers, and a dry run plans the arms that a real run has."""

import threading
from contextlib import contextmanager

import pytest

from rowsift._shared.terminal import ProgressDisplay
from rowsift.errors import CancelledError
from tests import support

POOL = support.pairs(120)
REFERENCES = support.pairs(3, 1)
ITEMS = support.pairs(12, 2)
# Enough steps for each arm's progress to be seen on its way.
CURATION = {"method": "bm25", "keep": 16, "draws": 2, "metric": "loss", "epochs": 20, "batch_size": 2}


@pytest.fixture
def watch_training(monkeypatch):
    """Give a function the share done of every training job that the client waits for, whenever one changes."""

    def watch(on_change):
        fractions = {}
        lock = threading.RLock()

        @contextmanager
        def job(display, label):
            def show_progress(progress):
                if label.startswith("Training"):
                    with lock:
                        fractions[label] = progress.fraction
                        on_change(dict(fractions))

            yield show_progress
            with lock:
                fractions.pop(label, None)

        monkeypatch.setattr(ProgressDisplay, "job", job)

    return watch


def leaves(value, path=()):
    """Yield each number and text of a summary with its place. Models' ids are left out, since rounding changes them."""
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, (*path, key))
    elif not str(value).startswith(("model-", "result-")):
        yield path, value


def test_two_workers_train_two_arms_at_once_and_find_what_one_worker_does(client, model, watch_training):
    seen = []
    watch_training(seen.append)
    in_turn = client.curate(POOL, REFERENCES, ITEMS, model, **CURATION)
    assert max(map(len, seen)) == 1

    seen.clear()
    side_by_side = client.curate(POOL, REFERENCES, ITEMS, model, workers=2, fresh=True, **CURATION)
    assert max(map(len, seen)) == 2
    assert max(sum(0 < fraction < 1 for fraction in fractions.values()) for fractions in seen) == 2
    expected = {
        place: pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value
        for place, value in leaves(in_turn)
    }
    assert dict(leaves(side_by_side)) == expected


def test_a_cancelled_arm_ends_the_run_and_no_further_arm_starts(client, model, watch_training):
    def endless_jobs():
        jobs = client.jobs()
        return [job for job in jobs if job["kind"] == "train" and job["spec"]["settings"]["epochs"] == 9999]

    cancelled = []

    def cancel_one_of_two(fractions):
        if len(fractions) == 2 and not cancelled:
            cancelled.append(endless_jobs()[0]["id"])
            client.cancel(cancelled[0])

    watch_training(cancel_one_of_two)
    try:
        with pytest.raises(CancelledError, match="was cancelled"):
            client.curate(POOL, REFERENCES, ITEMS, model, workers=2, **CURATION | {"epochs": 9999})
        assert [job["state"] for job in endless_jobs() if job["id"] not in cancelled] == ["running"]
    finally:
        for job in endless_jobs():
            client.cancel(job["id"])


def planned_runs(estimate):
    return {step["step"]: (step["runs"], step["rows"]) for step in estimate["plan"]}


def test_a_dry_run_of_clean_plans_the_arms_and_benchmarks_of_the_real_run(client, model):
    settings = {"method": "random", "drop": 6, "draws": 2, "epochs": 1, "batch_size": 64}
    estimate = client.clean(POOL, ITEMS, model, dry_run=True, **settings)
    summary = client.clean(POOL, ITEMS, model, **settings)
    sizes = [arm["rows"] for arm in summary["arms"] if arm["role"] != "untrained"]
    (ordinary,) = summary["other_benchmarks"]
    assert planned_runs(estimate) == {
        "score": (1, summary["pool"]["usable"]),
        "train": (len(sizes), round(sum(sizes) / len(sizes))),
        "evaluate on the references": (len(summary["arms"]), summary["benchmark"]["items"]),
        "evaluate on ordinary rows": (len(ordinary["arms"]), ordinary["items"]),
    }
    assert estimate["more_draws"] is None
    # `random` runs no model. Training is planned for the pool's real rows, and not for the usual 2,048 tokens.
    training, *evaluations = estimate["memory"]
    assert [step["step"] for step in estimate["memory"]] == ["Training", "Evaluation", "Evaluation"]
    assert training["row_tokens"] == max(len(support.pair_tokens(row)[0]) for row in POOL)
    assert all(step["fits"] for step in (training, *evaluations))


def test_a_dry_run_trains_each_candidate_once_and_shares_the_workers(client, model, monkeypatch):
    # Every timed sample takes one second.
    ticks = iter(range(10**10, 10**11))
    monkeypatch.setattr("rowsift.workflows._estimates.time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    settings = {"method": "bm25", "compare": {"keep": [4, 8]}, "metric": "loss", "workers": 2, "dry_run": True}
    estimate = client.curate(POOL[:8] + POOL[:2], REFERENCES, ITEMS[:8], model, **settings)
    _, training, on_tuning_items, on_held_out_items = estimate["plan"]
    # Two candidates and three draws train in three turns. The winner, the draws and the untrained model are tested.
    assert (training["runs"], training["seconds"]) == (5, 3)
    assert (on_tuning_items["runs"], on_held_out_items["runs"]) == (2, 5)
    # Two more draws take one turn, three more take two, and each is evaluated.
    assert estimate["more_draws"] == {"draws": 5, "seconds": 1 + 2 + 5}
