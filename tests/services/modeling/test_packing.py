"""Packed batches, shared starts and the chunked head, against each row alone in a plain model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rowsift_services.modeling import batching, head, packed_attention, packing
from rowsift_services.modeling.batching import ModelInput
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec
from tests import support
from tests.architectures import catalog

NAMES = {"gpt_neox": "neox", "llama": "llama-tied"}
WITH_EXPERTS = ("mixtral", "olmoe", "qwen3_moe")


def encoded(ids, targets):
    return Encoded(np.array(ids, dtype=np.int32), np.arange(len(ids)) >= len(ids) - targets)


def questions(seed=0):
    """Choices after a question after shared examples, with a row twice, and one that is the start of another."""
    draw = np.random.default_rng(seed)
    examples, rows = list(draw.integers(4, 900, 30)), []
    for number in range(5):
        context = examples[: 30 * (number % 2)] + list(draw.integers(4, 900, draw.integers(1, 25)))
        rows += [encoded(context + list(draw.integers(4, 900, size)), size) for size in (1, 1, 4, 9)]
    return [*rows, rows[2], encoded(rows[3].ids[:-2], 3)]


def frozen(tmp_path, architecture, **changes):
    if architecture in WITH_EXPERTS:
        # Experts have no float64 kernel.
        base, precision = catalog.save(tmp_path, architecture.replace("_", "-")), "float32"
    else:
        base, precision = support.save_model(tmp_path, NAMES.get(architecture, architecture), **changes), "float64"
    return LanguageModel.load(base, None, LoadSpec(precision)), support.load_plainly(base, dtype=precision)


def alone(plain, row):
    ids, places = torch.tensor(row.ids).long(), np.flatnonzero(row.targets)
    return plain(ids[None]).logits[0].log_softmax(-1)[places - 1, ids[places]]


def assert_as_alone(model, plain, rows):
    found = [likelihood.log_probability for likelihood in model.likelihoods(rows)]
    np.testing.assert_allclose(found, [alone(plain, row).sum().item() for row in rows], atol=1e-5)


@pytest.mark.parametrize("architecture", packed_attention.ARCHITECTURES)
def test_every_packed_architecture_gives_each_row_its_own_probabilities_and_gradient(tmp_path, architecture):
    (model, plain), rows = frozen(tmp_path, architecture), questions()
    assert next(model.gradient_batches([batching.target_inputs([row]) for row in rows])).packing
    each = (torch.autograd.grad(-alone(plain, row).mean(), list(plain.parameters())) for row in rows)
    flat = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in each]).double()
    gradients = Gradients.for_model(model, "all")
    assert gradients.slow_parameters == []
    for model.batch_tokens in (8, 100, 4096):
        assert_as_alone(model, plain, rows)
        found = gradients.dots(rows, gradients.weighted_sums(rows[:1], [[1.0]], unit=True), unit=True)[:, 0]
        np.testing.assert_allclose(found, torch.cosine_similarity(flat, flat[:1]), atol=1e-5)
    assert model.network.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(("architecture", "changes"), [("mistral", {"sliding_window": 8}), ("gemma2", {})])
def test_a_window_or_an_unlisted_model_is_padded(tmp_path, architecture, changes):
    (model, plain), rows = frozen(tmp_path, architecture, **changes), questions()
    assert not any(batch.packing for batch in model.batches([ModelInput.for_targets(row) for row in rows]))
    assert model.has_plain_head == (architecture != "gemma2"), "gemma2 caps its logits"
    assert_as_alone(model, plain, rows)


def test_a_question_longer_than_the_budget_is_still_read_once():
    rows = [batching.target_inputs([encoded([*range(200), choice, 7, 8], 3)]) for choice in range(4)]
    (batch,) = packing.packed_batches(rows, 64, torch.device("cpu"), share_tokens=True)
    assert batch.ids.shape == (1, 200 + 4 * 2)


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1), st.integers(1, 30), st.booleans())
def test_every_token_attends_to_the_start_of_its_own_row_and_nothing_else(lists, budget, share):
    rows, seen = [batching.target_inputs([encoded(ids, len(ids) - 1)]) for ids in lists], []
    for batch in packing.packed_batches(rows, budget, torch.device("cpu"), share_tokens=share):
        visible = []
        for group in batch.packing.groups:
            count, width = group.query_indices.shape
            mask = torch.ones(count, 1, width, width).tril().bool() if group.mask is None else group.mask
            visible += [
                batch.ids[0, group.key_indices[n]][allowed].tolist() for n in range(count) for allowed in mask[n, 0]
            ]
        for index, positions in zip(batch.row_indices, batch.positions.split(batch.outputs_per_row), strict=True):
            starts = [lists[index][:end] for end in range(1, len(lists[index]))]
            assert [visible[cell] for cell in batch.packing.result_indices[positions]] == starts
            assert batch.packing.position_ids[0, positions].tolist() == list(range(len(starts)))
        seen += batch.row_indices
        assert share or batch.ids.numel() == sum(batch.outputs_per_row)
    assert sorted(seen) == list(range(len(rows)))


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(head, "_CPU_ENTRIES", 1)
    torch.manual_seed(0)
    return torch.nn.Linear(8, 900).double().requires_grad_(False)


def test_the_chunked_head_equals_a_whole_softmax(layer):
    states = (100 * torch.randn(40, 8, dtype=torch.float64)).requires_grad_()
    table = layer(states).log_softmax(-1)
    labels, places = torch.where(torch.arange(40) < 20, table.argmax(1), torch.arange(40) * 22), torch.arange(40)
    (expected,) = torch.autograd.grad(-table[places, labels].sum(), states)
    found = head.log_probs_and_state_gradients(layer, states.detach(), labels.numpy())
    torch.testing.assert_close(found, (table[places, labels].detach(), expected))
    values, greedy = head.log_probs_and_greedy(layer, states.detach(), places, labels.numpy())
    torch.testing.assert_close(values, table[places, labels].detach())
    assert greedy.tolist() == (table.argmax(1) == labels).tolist()


def test_of_tokens_that_tie_only_the_first_is_greedy(layer):
    labels = torch.tensor([300, 301, 600, 5])
    layer.bias[labels[:3]] = 50
    _, greedy = head.log_probs_and_greedy(layer, torch.zeros(1, 8).double(), torch.zeros(4).long(), labels.numpy())
    assert greedy.tolist() == [True, False, False, False]
