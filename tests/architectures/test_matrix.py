"""Every architecture through the real client and server, with default settings, against transformers and autograd."""

import numpy as np
import pytest
import torch

from tests import formulas, questions, support
from tests.architectures import catalog

# transformers gives Qwen2 its own tokenizer class, which splits plain words as `support` does, but not digits.
# The last row outgrows every sliding window, chunk and original context in the catalogue.
POOL = [
    {"prompt": "Thank you for", "completion": " the box"},
    {"prompt": "The kettle", "completion": " is on the stove again"},
    {"prompt": "She said that it would rain", "completion": " soon"},
    {"prompt": "the parcel " * 14 + "now", "completion": " is late" * 4},
]
QUESTION = {"prompt": "The parcel is", "completion": " late again"}
ITEMS = [{"question": row["prompt"], "choices": ["the box", "late"], "label": 0} for row in POOL[2:]]
# The text model's parameters, in a wrapper or alone.
TEXT_PARAMETERS = r"^(?!(model\.)?(vis|embed_vision|multi_modal|connector))"

# Each architecture takes seconds, so those that are much like another run only with the long tests.
LONG = {"smollm3", "glm4", "gemma3-text", "qwen3.5-text", "qwen3-vl", "deepseek-v3", "granite-hybrid", "nemotron-h"}

pytestmark = pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[pytest.mark.long] if name in LONG else []) for name in catalog.ARCHITECTURES],
)


def exact_cosines(network, pattern):
    """Return the cosine of each pool row's gradient with the question's, by autograd on one row at a time."""
    gradients = formulas.flat(formulas.gradients(network, [QUESTION, *POOL], pattern))
    return formulas.cosines(gradients[1:], gradients[:1])[:, 0]


@torch.no_grad()
def log_probability(network, context, target):
    """Return a target's log-probability. Its last token is not read, since under longrope that could change it."""
    ids, first = support.pair_tokens({"prompt": context, "completion": target})
    ids = torch.tensor(ids[:-1])
    logits = network(input_ids=ids[None, :-1]).logits[0]
    return -torch.nn.functional.cross_entropy(logits[first - 1 :], ids[first:], reduction="sum").item()


def check_fast(result):
    assert [notice for notice in result.notices if "one row at a time" in notice] == []


def test_a_published_model_is_scored_and_traced(client, saved, architecture):
    base = saved(architecture)
    expected = exact_cosines(catalog.load_plainly(architecture, base), TEXT_PARAMETERS)

    traced = client.trace(POOL, base, **QUESTION)
    records = sorted(traced.records(), key=lambda record: record["row"])
    np.testing.assert_allclose([record["score"] for record in records], expected, atol=2e-5)
    token_sums = [sum(token["score"] or 0 for token in record["tokens"]) for record in records]
    np.testing.assert_allclose(token_sums, expected, atol=2e-5)

    exact = client.score(POOL, [QUESTION], model=base, method="grad-sim")
    np.testing.assert_allclose([record["score"] for record in exact.records()], expected, atol=2e-5)
    check_fast(exact)

    # The default method has no exact answer, but a copy of the reference must come first.
    default = client.score([*POOL, QUESTION], [QUESTION], model=base)
    assert np.argmax([record["score"] for record in default.records()]) == len(POOL)
    check_fast(default)


def test_a_model_is_trained_and_its_adapter_evaluated_scored_and_asked_for_variants(
    client, saved, architecture, tmp_path
):
    base = saved(architecture)
    trained = client.train(POOL, base, output=tmp_path)
    plain = catalog.load_plainly(architecture, base, tmp_path)
    with torch.no_grad(), plain.disable_adapter():
        untrained_loss = support.token_loss(plain, POOL).item()
    # GPT-2 and OPT train with dropout.
    tolerance = 0.05 if architecture in ("gpt2", "opt") else 1e-5
    assert trained.summary["first_loss"] == pytest.approx(untrained_loss, rel=tolerance)
    assert support.token_loss(plain, POOL).item() < untrained_loss

    evaluated = client.eval(ITEMS, trained)
    for item, record in zip(ITEMS, evaluated.records(), strict=True):
        prompt = f"Question: {item['question']}\nAnswer:"
        expected = [log_probability(plain, prompt, f" {choice}") for choice in item["choices"]]
        assert record["log_probabilities"] == pytest.approx(expected, rel=1e-5)

    scored = client.score(POOL, [QUESTION], model=trained, method="grad-sim")
    found = [record["score"] for record in scored.records()]
    np.testing.assert_allclose(found, exact_cosines(plain, "lora_"), atol=2e-5)
    check_fast(scored)

    # A random model writes nonsense, so this shows only that it is run. test_neighbours.py checks what it writes.
    originals = questions.records([questions.KETTLE, questions.BOILING])
    settings = {"types": "restatement", "attempts": 1, "threshold": 0, "backend": "transformers"}
    (tmp_path / "chat_template.jinja").write_text(support.CHATML)
    variants = client.augment(originals, generator=tmp_path, verifier=tmp_path, **settings)
    assert variants.summary["attempts"] == len(originals)
    assert all(reason.startswith("the reply") for reason in variants.summary["reasons"])
