"""A shard that runs out of memory is run again with smaller settings."""

import numpy as np
import pytest
import torch

from rowsift_services.modeling.model import LanguageModel
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers.prefetch import ShardPrefetcher
from rowsift_services.scoring.score_job import ScoreHandler
from tests import support

POOL, REFERENCES = support.pairs(15, longest=20), support.pairs(15, seed=1, longest=20)


def failing_above(monkeypatch, tokens):
    """In the backward pass, when the later layers have already added their gradients to the sums."""
    states = LanguageModel._forward

    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def forward(model, batch, positions):
        def arm(_module, _inputs, output):
            if output.requires_grad and batch.ids.numel() > tokens:
                output.register_hook(fail)

        with model.network.model.layers[0].register_forward_hook(arm):
            return states(model, batch, positions)

    monkeypatch.setattr(LanguageModel, "_forward", forward)


def test_scores_are_the_same_after_running_out_midway(client, server, model, monkeypatch):
    whole = client.score(POOL, REFERENCES, method="grad-dot", model=model)
    failing_above(monkeypatch, 130)
    again = support.run_here(
        ScoreHandler(support.twin_job(Store(server._log.parent), client, whole, "short of memory"), 1)
    )
    expected = whole.table()["score"].to_numpy()
    np.testing.assert_allclose(support.stored_scores(again), expected, atol=1e-5 * np.abs(expected).max())
    assert again.notices == ["The device ran out of memory, so the job went on in smaller batches."]


def test_checkpointing_follows_when_no_batch_is_small_enough(client, server, model, monkeypatch):
    whole = client.score(POOL, REFERENCES, method="grad-dot", model=model)
    forward = LanguageModel._forward

    def forward_if_checkpointed(model, batch, positions):
        if torch.is_grad_enabled() and not model.checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(model, batch, positions)

    monkeypatch.setattr(LanguageModel, "_forward", forward_if_checkpointed)
    again = support.run_here(
        ScoreHandler(support.twin_job(Store(server._log.parent), client, whole, "room for one block"), 1)
    )
    expected = whole.table()["score"].to_numpy()
    np.testing.assert_allclose(support.stored_scores(again), expected, atol=1e-5 * np.abs(expected).max())
    assert "The device ran out of memory, so the job went on with activation checkpointing." in again.notices


def test_a_row_that_never_fits_ends_the_job(client, server, model, monkeypatch):
    whole = client.score(POOL, REFERENCES, method="grad-dot", model=model)
    failing_above(monkeypatch, 25)
    with pytest.raises(torch.OutOfMemoryError):
        support.run_here(
            ScoreHandler(support.twin_job(Store(server._log.parent), client, whole, "far too little memory"), 1)
        )


def test_a_shard_is_read_ahead_once_and_anew_for_a_second_try():
    read = []
    reader = ShardPrefetcher(lambda shard: read.append(shard) or [shard], shards=7, workers=3)
    assert [reader.take(shard) for shard in (0, 3, 3, 6)] == [[0], [3], [3], [6]]
    assert read == [0, 3, 6, 3, 6]
