"""Activation checkpointing gives the same gradients, and keeps far less for the backward pass."""

import numpy as np
import pytest
import torch

from rowsift_services.modeling import batching, packing
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec

ROWS = [Encoded(np.arange(5, 5 + length, dtype=np.int32), np.arange(length) >= length - 2) for length in (40, 33, 9)]


def gradients_and_saved_bytes(model, batch):
    saved = []

    def note(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            saved.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model.logits(batch).logsumexp(-1).sum()
    return torch.autograd.grad(loss, list(model.network.parameters())), sum(saved)


@pytest.mark.parametrize("make_batches", [batching.padded_batches, packing.packed_batches])
def test_a_model_with_its_dropout_off_is_checkpointed_in_padded_and_packed_batches(model, make_batches):
    loaded = LanguageModel.load(model, None, LoadSpec("float64"))
    loaded.network.requires_grad_(True)
    (batch,) = make_batches([batching.target_inputs([row]) for row in ROWS], 4096, loaded.device)
    expected, all_bytes = gradients_and_saved_bytes(loaded, batch)

    loaded.checkpointing = True
    found, kept_bytes = gradients_and_saved_bytes(loaded, batch)

    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert kept_bytes < all_bytes / 3
