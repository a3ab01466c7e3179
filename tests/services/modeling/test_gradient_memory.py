"""Gradients in little memory: the same numbers, and a peak that does not grow with the model's depth."""

import numpy as np
import pytest
import torch

from benchmarks.counting.counter import MemoryCounter
from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.gradients.selection import select_parameters
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import Encoding, LoadSpec
from tests import formulas, support

ROWS = support.pairs(4)
LONG_ROW = {"prompt": "the parcel", "completion": " is late" * 60}
DEPTH = 8


def encode(base, rows):
    return Encoder(Vocabulary(base), Encoding()).encode([entry.row for entry in support.entries(rows)])


@pytest.mark.parametrize("architecture", ["llama-tied", pytest.param("gpt2", marks=pytest.mark.long), "mixtral"])
@pytest.mark.parametrize(
    ("slow_share", "checkpointing", "gradient_bytes"),
    [("none", True, 10**9), ("half", True, 10**9), ("half", False, 0)],
)
def test_saving_memory_changes_no_number(tmp_path, architecture, slow_share, checkpointing, gradient_bytes):
    base = support.save_model(tmp_path, architecture)
    expected = formulas.flat(formulas.gradients(support.load_plainly(base, dtype="float32"), ROWS, ""))
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    model = LanguageModel.load(base, None, LoadSpec("float32"))
    model.checkpointing = checkpointing
    model.gradient_bytes = gradient_bytes
    slow = Gradients.for_model(model, "all").slow_parameters
    if slow_share == "half":
        slow[:] = {*slow, *list(select_parameters(model.network, "all"))[::2]}
    gradients = Gradients.for_model(model, "all")
    rows = encode(base, ROWS)

    weights = np.array([[0.5, 0, 0.25, 0.25], [0, 1, 0, 0]])
    sums = gradients.weighted_sums(rows, weights, unit=True)
    found = torch.cat([values.flatten(1) for values in sums.values()], 1)
    np.testing.assert_allclose(found, weights @ unit, atol=1e-6)
    np.testing.assert_allclose(gradients.dots(rows, sums, unit=True), unit @ (weights @ unit).T, atol=1e-5)

    visits = []
    gradients.visit(rows, lambda visited: visits.extend((visited.name, row) for row in visited.rows))
    assert sorted(visits) == sorted((name, row) for name in sums for row in range(len(rows)))


@pytest.fixture(scope="module")
def deep_base(tmp_path_factory):
    sizes = {"num_hidden_layers": DEPTH, "hidden_size": 128, "intermediate_size": 512}
    return support.save_model(tmp_path_factory.mktemp("deep"), "llama-untied", **sizes)


@pytest.fixture
def deep(deep_base):
    return LanguageModel.load(deep_base, None, LoadSpec("float32"))


def peak_bytes(run, *held):
    """Return the most bytes of new tensors that exist at once in a call, beside some that are there already."""
    with MemoryCounter("cpu") as counter:
        for tensor in held:
            tensor.detach()
        before = counter.live_bytes
        run()
    return counter.peak_bytes - before


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.network.parameters())


def test_the_probe_holds_no_whole_gradient(deep):
    with_gradients = peak_bytes(lambda: Gradients.for_model(deep, "all"), *deep.network.parameters())
    # Both passes keep the same activations, since the embedding comes first.
    activations = peak_bytes(lambda: Gradients.for_model(deep, "embed"), *deep.network.parameters())
    assert with_gradients - activations < weight_bytes(deep) / 4


def test_the_slow_path_holds_no_whole_gradient(deep_base, deep):
    deep.slow_parameters["all"] = list(select_parameters(deep.network, "all"))
    deep.gradient_bytes = weight_bytes(deep) // 4
    gradients = Gradients.for_model(deep, "all")
    rows = encode(deep_base, [{"prompt": "the", "completion": " parcel"}])
    peak = peak_bytes(lambda: gradients.weighted_sums(rows, [[1.0]], unit=True), *deep.network.parameters())
    # The sum itself is as large as the weights.
    assert peak < 1.25 * weight_bytes(deep)


@pytest.mark.parametrize("work", [pytest.param("dots", marks=pytest.mark.long), "unit sums"])
def test_checkpointing_frees_the_layers_inputs(deep_base, deep, work):
    gradients = Gradients.for_model(deep, "all-linear")
    rows = encode(deep_base, [LONG_ROW])
    directions = gradients.weighted_sums(rows, [[1.0]], unit=True)

    def activation_bytes():
        if work == "dots":
            held = [*deep.network.parameters(), *directions.values()]
            return peak_bytes(lambda: gradients.dots(rows, directions, unit=True), *held)
        peak = peak_bytes(lambda: gradients.weighted_sums(rows, [[1.0]], unit=True), *deep.network.parameters())
        return peak - sum(values.nbytes for values in directions.values())

    whole = activation_bytes()
    deep.checkpointing = True
    # One block is an eighth. Every layer's input, if it were kept, would be a quarter more.
    assert activation_bytes() < whole / 3


def test_token_scores_hold_one_blocks_activations_and_gradients(deep_base, deep):
    gradients = Gradients.for_model(deep, "all")
    rows = encode(deep_base, [LONG_ROW])
    direction = {name: sums[0] for name, sums in gradients.weighted_sums(rows, [[1.0]], unit=True).items()}
    held = [*deep.network.parameters(), *direction.values()]
    one_backward_pass = peak_bytes(lambda: gradients.visit(rows, lambda _: None), *held)
    deep.checkpointing = True
    assert peak_bytes(lambda: gradients.dots_by_target(rows[0], direction), *held) < one_backward_pass * 2 / 3
