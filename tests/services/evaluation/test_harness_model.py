"""lm-eval's requests, answered within a memory plan, against lm-eval's own answers."""

import numpy as np
import pytest
import torch

from rowsift.errors import InputError
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec
from tests import support

ROWS = support.pairs(12, seed=5, longest=30)


def requests(kind, arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, values, index) for index, values in enumerate(arguments)]


def both_models(model, precision="float32"):
    """Return Rowsift's model in a precision with small batches, and lm-eval's own in float64."""
    from lm_eval.models.huggingface import HFLM

    from rowsift_services.evaluation.harness_model import HarnessModel

    loaded = LanguageModel.load(model, None, LoadSpec(precision))
    loaded.batch_tokens = 64
    theirs = HFLM(pretrained=support.load_plainly(model), tokenizer=support.tokenizer(), backend="causal")
    return HarnessModel(loaded, support.tokenizer()), theirs


def test_likelihoods_are_lm_evals_and_no_tokens_logits_are_held(model):
    ours, theirs = both_models(model)
    # The last context is longer than the model's window.
    pairs = [(row["prompt"], row["completion"]) for row in ROWS] + [("", "box"), ("The box is late. " * 99, "late")]
    expected = theirs.loglikelihood(requests("loglikelihood", pairs))

    logit_counts = []
    with ours.model.get_output_embeddings().register_forward_hook(lambda *io: logit_counts.append(io[2].numel())):
        found = ours.loglikelihood(requests("loglikelihood", pairs))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert set(logit_counts) == {0}


def test_a_long_answers_likelihood_is_not_rounded_to_bfloat16(model):
    ours, _ = both_models(model, "bfloat16")
    found = ours.loglikelihood(requests("loglikelihood", [("The", " " + row["prompt"]) for row in ROWS[:4]]))
    totals = torch.tensor([total for total, _ in found], dtype=torch.float64)
    assert (totals != totals.bfloat16().double()).all()


def test_generation_is_lm_evals_within_the_budget(model):
    ours, theirs = both_models(model, "float64")
    ours._language_model.batch_tokens = 8
    prompts = [(row["prompt"], {"until": ["\n"], "max_gen_toks": 3 + index % 2}) for index, row in enumerate(ROWS)]
    expected = theirs.generate_until(requests("generate_until", prompts))

    batch_sizes = []
    with ours.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: batch_sizes.append(ids[0].shape)):
        assert ours.generate_until(requests("generate_until", prompts)) == expected
    assert max(lines for lines, _ in batch_sizes) > 1
    assert max(lines * width for lines, width in batch_sizes) <= 16 * 8


def test_an_answer_longer_than_the_window_is_named(model):
    ours, _ = both_models(model)
    with pytest.raises(InputError, match="the model can score from 1 to 256"):
        ours.loglikelihood(requests("loglikelihood", [("The", " box is late." * 99)]))
