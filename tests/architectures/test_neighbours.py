"""A row's result does not depend on the other rows of its batch."""

import numpy as np
import pytest
import torch
import transformers as hf

from rowsift.errors import InputError
from rowsift_services.modeling.encoding.encoder import Encoded, Encoder, Vocabulary
from rowsift_services.modeling.generation import generate, prompt_batches
from rowsift_services.modeling.loading.weights import load_causal_lm
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import CROSS_ENTROPY
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.methods.gradient import GradSim
from rowsift_services.scoring.passes import score_in_memory
from rowsift_services.training.loop import LanguageModelTrainer
from rowsift_services.training.settings import Settings
from rowsift_services.variantgen.local import _BatchReader
from tests import support
from tests.architectures import catalog

FLOAT32 = LoadSpec("float32")
SWITCH = catalog.ORIGINAL_CONTEXT
# Lengths that stay below longrope's switch, that pass it while they are continued, and that start beyond it.
PROMPTS = [np.random.default_rng(0).integers(4, 900, length, np.int32) for length in (3, 7, 21, 23, 23, 26, 31)]
STEPS = 6


@pytest.fixture(scope="module", params=["phi3", "llama"])
def longrope(request, saved, tmp_path_factory):
    """A model with longrope. Llama's rows would be packed, and Phi-3's padded."""
    if request.param == "phi3":
        return saved("phi3-longrope")
    rope = catalog.ARCHITECTURES["phi3-longrope"].text["rope_parameters"]
    return catalog.save(tmp_path_factory.mktemp("longrope"), "llama", rope_parameters=rope)


def encoded(lengths):
    # The rows start alike, so that packing would let them share tokens.
    return [Encoded(np.arange(10, 10 + length, dtype=np.int32), np.arange(length) > 0) for length in lengths]


def plain_log_probability(network, row):
    ids = torch.as_tensor(row.ids).long()
    return -torch.nn.functional.cross_entropy(network(input_ids=ids[None, :-1]).logits[0], ids[1:], reduction="sum")


def test_longrope_likelihoods_are_those_of_each_row_alone(longrope):
    rows = encoded([SWITCH - 2, SWITCH + 1, SWITCH + 2, SWITCH + 4])
    plain = support.load_plainly(longrope, dtype="float32")
    found = [likelihood.log_probability for likelihood in LanguageModel.load(longrope, None, FLOAT32).likelihoods(rows)]
    np.testing.assert_allclose(found, [plain_log_probability(plain, row).item() for row in rows], rtol=1e-5)


def test_longrope_scores_are_those_of_each_row_alone(longrope):
    pool = support.entries([{"text": "the parcel is late " * count} for count in (2, 4, 5, 6, 7, 9)])
    model = LanguageModel.load(longrope, None, FLOAT32)

    def scores(batch_tokens):
        model.batch_tokens = batch_tokens
        encoder = Encoder(Vocabulary(longrope), Encoding())
        return score_in_memory(ScoringContext(GradSim(), pool[:1], encoder, lambda: model, "all", print), pool)

    np.testing.assert_allclose(scores(4096), scores(1), atol=1e-5)


def test_longrope_training_takes_each_rows_own_loss(longrope):
    rows = encoded([SWITCH - 2, SWITCH + 4])
    plain = support.load_plainly(longrope, dtype="float32")
    expected = -sum(plain_log_probability(plain, row).item() for row in rows) / sum(row.target_count for row in rows)
    trainer = LanguageModelTrainer(load_causal_lm(longrope, None, FLOAT32), rows, Settings(), CROSS_ENTROPY)
    trainer.step()
    assert trainer.history[0].loss == pytest.approx(expected, rel=1e-5)


def test_no_row_is_long_enough_to_change_dynamic_rope(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
    base = catalog.save(tmp_path, "llama", max_position_embeddings=SWITCH, rope_parameters=rope)
    (entry,) = support.entries([{"prompt": "the parcel", "completion": " is late" * 20}])
    (row,) = Encoder(Vocabulary(base), Encoding()).encode([entry.row])
    assert len(row.ids) == SWITCH
    with pytest.raises(InputError, match=f"at most {SWITCH}"):
        Encoder(Vocabulary(base), Encoding(max_length=SWITCH + 1))


@torch.no_grad()
def check_continuations(base, plain):
    """Check both ways of generating against a model that reads one whole row, with no cache, for every token."""
    model = LanguageModel.load(base, None, FLOAT32)
    rows = [prompt.tolist() for prompt in PROMPTS]
    for indices in prompt_batches(model, [len(row) for row in rows], [STEPS] * len(rows)):
        reader = _BatchReader(model, [rows[index] for index in indices])
        for step in range(STEPS):
            alone = [plain(input_ids=torch.tensor([rows[index]]), use_cache=False).logits[0, -1] for index in indices]
            torch.testing.assert_close(reader.next_token_logits(), torch.stack(alone), atol=2e-4, rtol=0)
            tokens = torch.stack(alone).argmax(-1)
            for index, token in zip(indices, tokens.tolist(), strict=True):
                rows[index].append(token)
            # The first row ends early, and leaves the batch.
            kept = list(range(step == 1 and len(indices) > 1, len(indices)))
            reader.append(tokens, kept)
            indices = [indices[row] for row in kept]

    tokenizer = support.tokenizer()
    for prompt, row, reply in zip(PROMPTS, rows, generate(model, tokenizer, PROMPTS, STEPS, stops=[]), strict=True):
        if len(row) == len(prompt) + STEPS and 0 not in row:
            assert reply.text == tokenizer.decode(row[len(prompt) :], skip_special_tokens=True)
    return model


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("architecture", catalog.ARCHITECTURES)
def test_prompts_are_continued_as_they_are_alone(saved, architecture):
    model = check_continuations(saved(architecture), catalog.network(architecture))
    assert model.supports_left_padding


def test_a_model_that_reads_its_padding_is_given_none(tmp_path):
    torch.manual_seed(0)
    plain = hf.RwkvForCausalLM(hf.RwkvConfig(vocab_size=900, hidden_size=32, num_hidden_layers=2, rescale_every=0))
    plain.save_pretrained(tmp_path)
    assert not check_continuations(tmp_path, plain.eval()).supports_left_padding


def test_a_model_with_no_attention_is_not_given_the_prompts_mask_again(tmp_path):
    torch.manual_seed(0)
    plain = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=900, hidden_size=32, num_hidden_layers=2, state_size=4))
    plain.save_pretrained(tmp_path)
    check_continuations(tmp_path, plain.eval())


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_rounding_in_bfloat16_is_not_taken_for_reading_the_padding(saved, architecture):
    assert LanguageModel.load(saved(architecture), None, LoadSpec("bfloat16")).supports_left_padding
