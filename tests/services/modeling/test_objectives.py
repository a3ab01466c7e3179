"""Objectives that Rowsift does not ship, each one class, through scoring and training and against plain autograd."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from rowsift_services.modeling import packed_attention
from rowsift_services.modeling.encoding.encoder import Encoded, Encoder, Vocabulary
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.gradients.selection import select_parameters
from rowsift_services.modeling.gradients.sketches import Sketcher
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import segment_sums
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.training import loop
from rowsift_services.training.settings import Settings
from tests import support

BETA = 0.3


@dataclass
class Pair:
    chosen: Encoded
    rejected: Encoded
    reference_margin: float


class Preference:
    """DPO: a row is two sequences, and its loss is not linear in their log-probabilities."""

    is_linear = False

    def encode(self, entries, encoder, *, whole=False):
        return [Pair(*encoder.encode([entry.row, entry.row.worse()], whole=whole), 0) for entry in entries]

    def sequences(self, row):
        return row.chosen, row.rejected

    def row_losses(self, token_log_probs, rows):
        counts = [sequence.target_count for row in rows for sequence in self.sequences(row)]
        chosen, rejected = segment_sums(token_log_probs, counts).view(-1, 2).T
        references = token_log_probs.new_tensor([row.reference_margin for row in rows])
        return -logsigmoid(BETA * (chosen - rejected - references))

    def example(self, random):
        return Pair(random_sequence(random), random_sequence(random), random.normal())

    def plain_loss(self, network, row):
        margin = plain_log_probs(network, row.chosen).sum() - plain_log_probs(network, row.rejected).sum()
        return -logsigmoid(BETA * (margin - row.reference_margin))


@dataclass
class WeightedRow:
    sequence: Encoded
    weights: np.ndarray


class TokenWeighted:
    """Each target has a weight, which may be negative or 0."""

    is_linear = True

    def sequences(self, row):
        return (row.sequence,)

    def row_losses(self, token_log_probs, rows):
        weights = token_log_probs.new_tensor(np.concatenate([row.weights for row in rows]))
        return -segment_sums(weights * token_log_probs, [len(row.weights) for row in rows])

    def example(self, random):
        sequence = random_sequence(random)
        return WeightedRow(sequence, random.choice([-0.5, 0.25, 2, 3], sequence.target_count))

    def plain_loss(self, network, row):
        return -plain_log_probs(network, row.sequence) @ torch.tensor(row.weights, dtype=torch.float64)


def random_sequence(random):
    length = random.integers(6, 14)
    return Encoded(random.integers(4, 900, length, dtype=np.int32), np.arange(length) >= length - random.integers(2, 5))


def plain_log_probs(network, sequence):
    ids = torch.tensor(sequence.ids).long()
    targets = np.flatnonzero(sequence.targets)
    return network(ids[None]).logits[0].log_softmax(-1)[targets - 1, ids[targets]]


def examples(objective):
    random = np.random.default_rng(0)
    return [objective.example(random) for _ in range(5)]


def plain_gradients(base, objective, rows, names):
    """Return [rows, *shape] by parameter, from one backward pass for each row."""
    network = support.load_plainly(base).requires_grad_(True)
    parameters = [network.get_parameter(name) for name in names]
    by_row = [torch.autograd.grad(objective.plain_loss(network, row), parameters) for row in rows]
    return dict(zip(names, map(torch.stack, zip(*by_row, strict=True)), strict=True))


def flattened(gradients):
    return torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1)


def assert_close(found, expected):
    # Some layers compute in float32 whatever the model's precision.
    np.testing.assert_allclose(found, expected, atol=1e-5 * float(np.abs(np.asarray(expected)).max()))


each_objective = pytest.mark.parametrize("objective", [Preference(), TokenWeighted()], ids=["pairs", "weights"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return support.save_model(tmp_path_factory.mktemp("tied"), "llama-tied")


@pytest.fixture
def frozen(base):
    return LanguageModel.load(base, None, LoadSpec("float64", device="cpu"))


@each_objective
# The first needs the logits, and the second takes the chunked head.
@pytest.mark.parametrize("selector", ["all", "all-linear"])
@pytest.mark.parametrize("path", ["packed", "padded", "slow"])
def test_gradients_equal_autograd(base, frozen, monkeypatch, objective, selector, path):
    names = list(select_parameters(frozen.network, selector))
    if path == "padded":
        monkeypatch.setattr(packed_attention, "ARCHITECTURES", ())
    if path == "slow":
        frozen.slow_parameters[selector] = names[::2]
    rows = examples(objective)
    expected = plain_gradients(base, objective, rows, names)
    gradients = Gradients.for_model(frozen, selector, objective)
    assert bool(gradients.slow_parameters) == (path == "slow")

    for frozen.batch_tokens in (1, 1024):
        found = gradients.weighted_sums(rows, np.eye(len(rows)), unit=False)
        assert_close(flattened(found), flattened(expected))
        # A pair's norm is that of its two sides' summed gradient.
        first_direction = gradients.weighted_sums(rows[:1], [[1.0]], unit=True)
        cosines = torch.cosine_similarity(flattened(expected), flattened(expected)[:1])
        assert_close(gradients.dots(rows, first_direction, unit=True)[:, 0], cosines)


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_the_factors_of_pairs_have_every_token_of_both_sides_and_no_padding(base, frozen, monkeypatch, path):
    if path == "padded":
        monkeypatch.setattr(packed_attention, "ARCHITECTURES", ())
    name, rows, visited = "model.layers.0.mlp.up_proj.weight", examples(Preference()), []
    Gradients.for_model(frozen, name, Preference()).visit(rows, visited.append)
    ((left, right),) = (gradients.factors() for gradients in visited)
    assert len(left) == sum(len(row.chosen.ids) - 1 + len(row.rejected.ids) - 1 for row in rows)
    assert_close(left.T @ right, plain_gradients(base, Preference(), rows, [name])[name].sum(0))


@each_objective
def test_the_targets_parts_add_up_to_the_cosine_and_sketches_keep_it(frozen, objective):
    rows = examples(objective)
    gradients = Gradients.for_model(frozen, "all", objective)
    directions = gradients.weighted_sums(rows[:1], [[1.0]], unit=True)
    cosines = gradients.dots(rows, directions, unit=True)[:, 0]
    parts = gradients.dots_by_target(rows[1], {name: stacked[0] for name, stacked in directions.items()})
    assert parts.sum() == pytest.approx(cosines[1], abs=1e-5)
    sketches = Sketcher(8192, frozen.device).sketch(gradients, rows)
    np.testing.assert_allclose(sketches @ sketches[0], cosines, atol=0.05)


def test_a_stored_pair_points_away_from_the_same_pair_with_its_sides_swapped(base, frozen):
    sides = [(" is late", " has come"), (" has come", " is late")]
    entries = support.entries([{"prompt": "The parcel", "chosen": good, "rejected": bad} for good, bad in sides])
    rows = Preference().encode(entries, Encoder(Vocabulary(base), Encoding()))
    gradients = Gradients.for_model(frozen, "all", Preference())
    cosines = gradients.dots(rows, gradients.weighted_sums(rows[:1], [[1.0]], unit=True), unit=True)[:, 0]
    assert cosines == pytest.approx([1, -1], abs=1e-5)


def test_a_row_of_no_weight_has_a_gradient_of_zero(frozen):
    rows = examples(TokenWeighted())
    rows[1].weights *= 0
    gradients = Gradients.for_model(frozen, "all", TokenWeighted())
    cosines = gradients.dots(rows, gradients.weighted_sums(rows[:1], [[1.0]], unit=True), unit=True)[:, 0]
    assert cosines[:2] == pytest.approx([1, 0])


@each_objective
@pytest.mark.parametrize("batch_tokens", [1, 1024])
def test_a_training_step_has_autograd_s_loss_and_gradient(base, objective, batch_tokens):
    rows = examples(objective)
    settings = Settings(tuning="full", average="rows", batch_size=len(rows), clip=0)
    trainer = loop.LanguageModelTrainer(support.load_plainly(base).requires_grad_(True), rows, settings, objective)
    trainer.model.batch_tokens = batch_tokens
    trainer.step()

    plain = support.load_plainly(base).requires_grad_(True)
    loss = torch.stack([objective.plain_loss(plain, row) for row in rows]).mean()
    loss.backward()
    assert trainer.history[0].loss == pytest.approx(loss.item())
    moments = trainer.moments()
    for name, parameter in plain.named_parameters():
        # After one step, Adam's first moment is a tenth of the gradient.
        assert_close(10 * moments[f"exp_avg/{name}"], parameter.grad)
