"""Methods that are installed as packages of their own."""

import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import rowsift
from rowsift.errors import InputError, RowsiftError
from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.plugins import Method, Pass
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.passes import run_pass, score_in_memory
from tests import support

POOL = [{"text": "".join(row.values())} for row in support.sample("pool")]
REFERENCES = [{"text": "My parcel was charged twice"}]


@pytest.fixture
def site(tmp_path, monkeypatch):
    source = shutil.copytree(support.ROOT / "examples/plugin", tmp_path / "plugin")
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep if os.getenv("PYTHONPATH") else None)
    monkeypatch.setenv("ROWSIFT_STORE", str(tmp_path / "store"))
    return tmp_path / "site"


def test_the_example_scores_in_two_passes_and_an_edit_recomputes_it(site):
    with rowsift.connect() as client:
        assert next(method for method in client.methods() if method["name"] == "rare-words")["options"] == {
            "min_length": 3
        }
        scores = client.score(POOL, REFERENCES, method="rare-words", options={"min_length": 4}).records()
    words = [set(row["text"].lower().split()) for row in POOL]
    rarity = {word: math.log(601 / (1 + sum(word in row for row in words))) for word in ("parcel", "charged", "twice")}
    expected = [sum(value for word, value in rarity.items() if word in row) for row in words]
    assert max(expected) > 0
    assert [record["score"] for record in scores] == pytest.approx(expected)

    file = site / "rowsift_rare_words.py"
    edited = file.read_text().replace("return self.matches(shard) @", "return 2 * self.matches(shard) @")
    file.write_text(edited.replace(">= self.min_length", ">= (self.min_length or int('no words'))"))
    with rowsift.connect() as client:
        scores = client.score(POOL, REFERENCES, method="rare-words", options={"min_length": 4}).records()
        with pytest.raises(RowsiftError, match=r"rowsift_rare_words\.py:\d+ with ValueError: .*no words"):
            client.score(POOL, REFERENCES, method="rare-words", options={"min_length": 0})
    assert [record["score"] / 2 for record in scores] == pytest.approx(expected)


def test_a_broken_plug_in_is_named_and_harms_no_other(site):
    (site / "rowsift_rare_words.py").write_text("import missing_library")
    with rowsift.connect() as client:
        assert [method["name"] for method in client.methods() if method["error"]] == ["rare-words"]
        assert client.score(POOL, REFERENCES, method="bm25").summary["rows"] == len(POOL)
        with pytest.raises(InputError, match=r"rowsift_rare_words\.py:1: .*missing_library"):
            client.score(POOL, REFERENCES, method="rare-words")


@dataclass(frozen=True, kw_only=True)
class Given(Method):
    steps: tuple

    def passes(self):
        return self.steps


def test_a_method_can_read_losses_tokens_and_the_model(model):
    pool, plain = support.pairs(5), support.load_plainly(model)
    loaded = LanguageModel.load(model, None, LoadSpec("float64"))

    def score(shard):
        assert shard.model.config.hidden_size == 32
        assert [ids.tolist() for ids, _ in shard.tokens] == [support.pair_tokens(row)[0] for row in pool]
        shard.skip(4, "unwanted")
        return shard.losses() * [1, 1, 1, np.inf, 1]

    context = ScoringContext(
        Given(steps=[Pass("x", score)]), [], Encoder(Vocabulary(model), Encoding()), lambda: loaded
    )
    output = run_pass(context, 0, context.read(support.entries(pool)))
    expected = [support.pair_loss(plain, row).item() for row in pool[:3]]
    np.testing.assert_allclose(output.arrays["scores"][:, 0], [*expected, np.nan, np.nan], rtol=1e-6)
    assert output.skipped == [None, None, None, "its score is not a finite number", "unwanted"]


def test_the_model_is_never_fetched_during_a_backward_pass(model):
    """On a GPU that pass has a thread of its own, which would wait for ever for the job's turn on the device."""
    loaded = LanguageModel.load(model, None, LoadSpec("float64"))
    events = []

    def get_model():
        events.append("fetch")
        return loaded

    def score(shard):
        def visit(gradients):
            events.append("visit")
            assert shard.parameters[gradients.name].shape == shard.only(1).parameters[gradients.name].shape

        shard.only(0).visit_gradients(visit)
        return [0, 1]

    context = ScoringContext(Given(steps=[Pass("x", score)]), [], Encoder(Vocabulary(model), Encoding()), get_model)
    run_pass(context, 0, context.read(support.entries(support.pairs(2))))
    assert "fetch" not in events[events.index("visit") :]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "the last must be over the pool"),
        ([Pass("x", lambda _: 1.0)], "one score for each of 2 rows"),
        ([Pass("x", lambda _: [1, 2], sample=1)], "the last pass has none"),
        ([Pass("x", lambda _: [1, 2]), Pass("y", lambda _: [1, 2])], "must return named arrays"),
        ([Pass("x", lambda shard: shard.losses())], "needs_model or reads_tokens is False"),
    ],
)
def test_a_method_that_breaks_the_contract_is_told_how(steps, message):
    with pytest.raises(InputError, match=message):
        score_in_memory(ScoringContext(Given(steps=steps), []), support.entries(POOL[:2]))
