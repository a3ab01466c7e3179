"""The loss without whole logits, against transformers' own logits and plain autograd."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from rowsift_services.modeling import batching
from rowsift_services.modeling.batching import ModelInput
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.training import log_probs
from tests import support
from tests.architectures import catalog

IDS = np.random.default_rng(0).integers(4, 900, (2, 24), dtype=np.int32)
TARGETS = 2 * 23
VOCABULARY = 900


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(log_probs, "_CPU_WHOLE_LOGITS", 0)
    monkeypatch.setattr(log_probs, "_CPU_CHUNK_LOGITS", 10 * VOCABULARY)
    monkeypatch.setattr(log_probs, "_MIN_CHUNK_POSITIONS", 1)


def chunked(network, checkpointing=False):
    model = LanguageModel(network)
    model.checkpointing = checkpointing
    batch = batching.single_batch([[ModelInput.at(ids, np.arange(len(ids) - 1))] for ids in IDS], model.device)
    return log_probs.target_log_probs(model, batch)


def plain(network):
    ids = torch.as_tensor(IDS, dtype=torch.long)
    logits = network(input_ids=ids[:, :-1], use_cache=False).logits
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None]).flatten().double()


def derivatives(values, network, order=1):
    """Return the gradient of a loss that weighs each token differently, or that of this gradient's squared norm."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    loss = (values.square() * torch.linspace(-1, 2, len(values))).mean()
    gradients = torch.autograd.grad(loss, parameters, create_graph=order == 2, materialize_grads=True)
    if order == 2:
        gradients = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), parameters)
    return torch.cat([gradient.flatten() for gradient in gradients])


def assert_near(ours, theirs, tolerance):
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


def network_with(head):
    network = support.network("gemma2" if head == "capped" else "llama-untied", attn_implementation="eager").double()
    if head == "trained":
        return network
    more = {
        "token rows": {"trainable_token_indices": {"embed_tokens": [5, int(IDS[0, 3])], "lm_head": [int(IDS[0, 3])]}},
        "adapted": {"target_modules": ["v_proj", "lm_head"]},
    }.get(head, {})
    config = LoraConfig(**{"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False} | more)
    return get_peft_model(network, config)


HEADS = ["frozen", "trained", "capped", "token rows", "adapted"]


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("head", HEADS)
def test_every_kind_of_head_gives_autograds_first_and_second_derivatives(head, order):
    network = network_with(head)
    ours, theirs = chunked(network, checkpointing=True), plain(network)
    assert_near(ours, theirs, 1e-9)
    assert_near(derivatives(ours, network, order), derivatives(theirs, network, order), 1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_autograd_keeps_the_logits_of_at_most_one_chunk(head):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        network = network_with(head)
        chunked(network)
    widths = {network.config.hidden_size, 2}
    logits = [tensor for tensor in saved if tensor.shape[-1:] == (VOCABULARY,) and tensor.shape[-2] not in widths]
    assert sum(tensor.numel() for tensor in logits) < TARGETS * VOCABULARY / 2


@pytest.mark.parametrize("architecture", [name for name in catalog.ARCHITECTURES if name not in catalog.WRAPPERS])
def test_whatever_an_architecture_does_after_its_head_is_done_to_each_chunk(architecture):
    network = catalog.network(architecture)
    network.get_output_embeddings().requires_grad_(False)
    ours, theirs = chunked(network), plain(network)
    assert_near(ours, theirs, 1e-6)
    assert_near(derivatives(ours, network), derivatives(theirs, network), 1e-4)


def test_steps_after_the_head_may_branch_and_work_in_place():
    network = network_with("frozen")
    forward = network.forward

    def unusual(**arguments):
        output = forward(**arguments)
        logits = output.logits * torch.sigmoid(input=output.logits)
        logits[..., :4] = -30
        logits /= 2
        output.logits = logits
        return output

    network.forward = unusual
    assert_near(derivatives(chunked(network), network), derivatives(plain(network), network), 1e-7)
