"""Model-based scores against plain autograd, one row at a time."""

import re

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from rowsift.errors import CancelledError
from rowsift_services.modeling import matmul
from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary
from rowsift_services.modeling.gradients import operations
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.methods.gradient import GradDot, GradSim
from rowsift_services.scoring.methods.representation import RDS, RepSim
from rowsift_services.scoring.methods.spans import Spans
from rowsift_services.scoring.passes import score_in_memory
from tests import support

# One row is long enough that forming a layer's gradient is cheaper than comparing its tokens in pairs.
POOL = [*support.pairs(9), {"prompt": "the parcel " * 40, "completion": " is late" * 20}]
REFERENCES = support.pairs(3, seed=1)
REGEX = r"\.1\.(mlp|ln|input_layernorm)|embed|wte"


def scores(method, base, adapter=None, parameters="all", precision="float64", batch_tokens=1024, notices=None):
    model = LanguageModel.load(base, adapter, LoadSpec(precision))
    model.batch_tokens = batch_tokens
    encoder = Encoder(Vocabulary(base, adapter), Encoding())
    notice = ([] if notices is None else notices).append
    context = ScoringContext(method, support.entries(REFERENCES), encoder, lambda: model, parameters, notice)
    return score_in_memory(context, support.entries(POOL))[:, 0]


def by_autograd(base, adapter, parameters, dtype="float64"):
    """The dot product of each pool row with each reference, and the product of their norms."""
    model = support.load_plainly(base, adapter, dtype).requires_grad_(True)
    pattern = {"all": "", "lora": "lora_"}.get(parameters, parameters)
    chosen = [value for name, value in model.named_parameters() if re.search(pattern, name)]

    def gradients(rows):
        each = (torch.autograd.grad(support.pair_loss(model, row), chosen, materialize_grads=True) for row in rows)
        return np.array([torch.cat([part.flatten() for part in parts]).double().numpy() for parts in each])

    pool, references = gradients(POOL), gradients(REFERENCES)
    return pool @ references.T, np.outer(np.linalg.norm(pool, axis=1), np.linalg.norm(references, axis=1))


@pytest.mark.parametrize("parameters", ["all", "lora", REGEX])
@pytest.mark.parametrize("architecture", support.ARCHITECTURES)
def test_gradient_scores_equal_autograd(tmp_path, architecture, parameters, record_property):
    base = support.save_model(tmp_path / "base", architecture)
    adapter = support.save_adapter(tmp_path / "adapter", base) if parameters == "lora" else None
    dots, norms = by_autograd(base, adapter, parameters)
    notices = []
    errors = [
        np.abs(scores(GradDot(), base, adapter, parameters, notices=notices) - dots.mean(1)) / norms.mean(1),
        np.abs(scores(GradSim(), base, adapter, parameters, notices=notices) - (dots / norms).mean(1)),
    ]
    record_property("error", float(np.max(errors)))
    assert np.max(errors) <= 1e-6
    assert notices == [], "every layer of these models belongs on the fast path"


@pytest.mark.parametrize("method", [GradDot(), GradSim(), RepSim()], ids=repr)
@pytest.mark.parametrize("architecture", support.ARCHITECTURES)
def test_batched_equals_one_at_a_time(tmp_path, architecture, method):
    base = support.save_model(tmp_path, architecture)
    alone = scores(method, base, batch_tokens=1)
    np.testing.assert_allclose(scores(method, base, batch_tokens=4096), alone, atol=1e-6 * np.abs(alone).max())


def test_all_on_an_adapter_covers_its_base_too(model, adapter):
    dots, norms = by_autograd(model, adapter, "all")
    np.testing.assert_allclose(scores(GradSim(), model, adapter, "all"), (dots / norms).mean(1), atol=1e-6)


@pytest.mark.parametrize("architecture", ["gemma2", "mixtral"])
def test_scaled_and_capped_models_and_experts_are_exact(tmp_path, architecture):
    base, notices = support.save_model(tmp_path, architecture), []
    dots, norms = by_autograd(base, None, "all", "float32")
    found = scores(GradSim(), base, precision="float32", notices=notices)
    np.testing.assert_allclose(found, (dots / norms).mean(1), atol=1e-5)
    assert notices == []


OTHER_ARCHITECTURES = {
    # Its table of positions is given the attention mask, and its last states are narrower than the others.
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "num_attention_heads": 4},
    "bloom": {"num_attention_heads": 4},
    "falcon": {"num_attention_heads": 4},
}


@pytest.mark.parametrize("architecture", OTHER_ARCHITECTURES)
def test_other_architectures_are_exact(tmp_path, architecture):
    sizes = {"vocab_size": 900, "hidden_size": 32, "num_hidden_layers": 2} | OTHER_ARCHITECTURES[architecture]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes)).save_pretrained(tmp_path)
    support.tokenizer().save_pretrained(tmp_path)
    dots, norms = by_autograd(tmp_path, None, "all")
    np.testing.assert_allclose(scores(GradSim(), tmp_path), (dots / norms).mean(1), atol=1e-6)
    assert np.ptp(scores(Spans(), tmp_path)) > 0


def test_a_dora_adapter_is_exact(model, tmp_path):
    """DoRA also runs its two layers on an identity matrix, which holds no row's tokens."""
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False, use_dora=True)
    torch.manual_seed(0)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(tmp_path)
    dots, norms = by_autograd(model, tmp_path, "lora")
    np.testing.assert_allclose(scores(GradSim(), model, tmp_path, "lora"), (dots / norms).mean(1), atol=1e-6)


def failing_with(error):
    def make_factor(*_):
        raise error

    return lambda *_: operations.FactorRecipe(make_factor)


def test_a_rule_that_raises_falls_back_to_autograd(model, monkeypatch):
    monkeypatch.setitem(operations.RULES, "mul", failing_with(TypeError("unexpected input")))
    (dots, norms), notices = by_autograd(model, None, "all"), []
    np.testing.assert_allclose(scores(GradSim(), model, notices=notices), (dots / norms).mean(1), atol=1e-6)
    assert notices[0].startswith("5 parameters")


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("can't allocate memory"), CancelledError("stopped")]
)
def test_a_lack_of_memory_or_a_cancellation_is_not_blamed_on_a_rule(model, monkeypatch, error):
    monkeypatch.setitem(operations.RULES, "mul", failing_with(error))
    with pytest.raises(type(error)):
        scores(GradSim(), model)


@pytest.mark.parametrize("library", ["torch", "onednn"])
@pytest.mark.parametrize("architecture", ["gpt2", "neox"])
def test_both_matrix_libraries_are_right(tmp_path, monkeypatch, architecture, library):
    if library == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "library", lambda: library)
    base = support.save_model(tmp_path, architecture)
    dots, norms = by_autograd(base, None, "all")
    np.testing.assert_allclose(scores(GradSim(), base, precision="float32"), (dots / norms).mean(1), atol=1e-5)


@pytest.mark.parametrize("architecture", support.ARCHITECTURES)
def test_rep_sim_is_the_cosine_of_last_hidden_states(tmp_path, architecture):
    base = support.save_model(tmp_path, architecture)
    model = support.load_plainly(base)

    def state(row):
        ids = torch.tensor([support.pair_tokens(row)[0]])
        return model(ids, output_hidden_states=True).hidden_states[-1][0, -1].detach()

    expected = [
        np.mean([torch.cosine_similarity(state(row), state(reference), 0) for reference in REFERENCES]) for row in POOL
    ]
    np.testing.assert_allclose(scores(RepSim(), base), expected, atol=1e-6)


def test_rds_is_the_cosine_of_states_weighted_by_position(model):
    plain = support.load_plainly(model)

    def state(row):
        states = plain(torch.tensor([support.pair_tokens(row)[0]]), output_hidden_states=True).hidden_states[-1][0]
        return sum(number * token_state for number, token_state in enumerate(states.detach(), start=1))

    expected = [
        np.mean([torch.cosine_similarity(state(row), state(reference), 0) for reference in REFERENCES]) for row in POOL
    ]
    np.testing.assert_allclose(scores(RDS(), model), expected, atol=1e-6)


def test_a_higher_grad_dot_means_that_a_step_on_the_row_helps_more(model):
    gains = []
    for row in POOL:
        network = support.load_plainly(model)
        before = sum(support.pair_loss(network, reference).item() for reference in REFERENCES)
        support.pair_loss(network, row).backward()
        torch.optim.SGD(network.parameters(), lr=1e-3).step()
        gains.append(before - sum(support.pair_loss(network, reference).item() for reference in REFERENCES))
    assert np.corrcoef(gains, scores(GradDot(), model))[0, 1] > 0.99
