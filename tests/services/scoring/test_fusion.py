"""`fusion` against `tests.formulas`."""

import numpy as np
import pytest

import rowsift
from rowsift.errors import InputError
from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.store import models
from rowsift_services.runtime.store.store import Store
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.methods import _whitening, fusion
from rowsift_services.scoring.methods._common import SAMPLE_PASS
from rowsift_services.scoring.passes import score_in_memory
from rowsift_services.scoring.rows import sample_indices
from tests import formulas, support
from tests.architectures import catalog

POOL = [*support.pairs(29), {"prompt": "the parcel " * 40, "completion": " is late" * 20}]
# Three have something in common, so that the signals differ in merit.
REFERENCES = [{"prompt": row["prompt"], "completion": " is late"} for row in support.pairs(3, seed=1)]
REFERENCES += support.pairs(1, seed=2)


def expected(network, pattern, references=REFERENCES, sample_rows=1024, side=None):
    rows, sample = [*POOL, *references], sample_indices(len(POOL), sample_rows)
    shapes = {name: parameter.shape for name, parameter in network.named_parameters() if parameter.ndim >= 2}
    gradients = {name: block for name, block in formulas.gradients(network, rows, pattern).items() if name in shapes}
    for name in gradients if side else ():
        bases = [
            _whitening.random_projection(0, f"{name} {axis}", size, side) for axis, size in enumerate(shapes[name][-2:])
        ]
        projection = np.kron(*(basis.astype(float) for basis in bases))
        if len(shapes[name]) == 3:
            signs = fusion.Fusion().draw_expert_signs(name, (shapes[name][0], side, side))
            projection = np.vstack([projection * expert_signs.flatten() for expert_signs in signs])
        gradients[name] = gradients[name] @ projection
    signals = [formulas.whitened_cosines(blocks, sample) for blocks in (gradients, formulas.mean_states(network, rows))]
    signals.append(formulas.bm25([support.pair_tokens(row)[0] for row in rows], sample))
    return formulas.fusion(signals, sample, range(len(POOL), len(rows)))[: len(POOL)]


def make_context(base, parameters="all-linear", references=REFERENCES, precision="float64", **options):
    model, encoder = LanguageModel.load(base, None, LoadSpec(precision)), Encoder(Vocabulary(base, None), Encoding())
    return ScoringContext(fusion.Fusion(**options), support.entries(references), encoder, lambda: model, parameters)


def score(context, pool=POOL):
    return score_in_memory(context, support.entries(pool))


@pytest.mark.parametrize("sample_rows", [1024, 12])
def test_scores_equal_the_formula_in_the_sample_and_outside_it(client, model, adapter, sample_rows):
    # No side of the adapter is longer than 64, so nothing is projected.
    settings = {"options": {"side": 64, "sample_rows": sample_rows}, "aggregate": "matrix", "precision": "float64"}
    found = client.score(POOL, REFERENCES, method="fusion", model=adapter, block=1, **settings)
    wanted = expected(support.load_plainly(model, adapter), "lora_", sample_rows=sample_rows)
    np.testing.assert_allclose([record["scores"] for record in found.records()], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "pattern"),
    [("llama-tied", ""), ("gpt2", ""), ("neox", r"layers\.0"), ("mixtral", "")],
)
def test_every_kind_of_matrix_is_projected(tmp_path, architecture, pattern):
    base = support.save_model(tmp_path, architecture)
    # Mixtral's experts have no float64 kernel.
    precision, options = "float32" if architecture == "mixtral" else "float64", {"side": 4, "sample_rows": 20}
    found = score(make_context(base, pattern or "all", precision=precision, **options))[:, 0]
    wanted = expected(support.load_plainly(base, dtype=precision), pattern, **options).mean(1)
    np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_rows_that_differ_only_in_what_the_experts_see_are_told_apart(tmp_path):
    network = support.network("mixtral", num_local_experts=16)
    # With these at zero, no weight of attention has a gradient for any row.
    for layer in network.model.layers:
        layer.self_attn.v_proj.weight.data.zero_()
        layer.self_attn.o_proj.weight.data.zero_()
    network.save_pretrained(tmp_path)
    support.tokenizer().save_pretrained(tmp_path)
    context = make_context(tmp_path, precision="float32", side=32)
    score(context, POOL[:16])
    features = context.results[SAMPLE_PASS]
    assert not any(values.any() for name, values in features.items() if "self_attn" in name)

    exact = formulas.gradients(network, POOL[:16], "experts")
    assert len(exact) == 4
    for name, gradients in exact.items():
        projected = features[f"gradients/{name}"]
        assert projected.shape == (16, 32 * 32)
        cosines = formulas.cosines(gradients, gradients)
        assert cosines.min() < 0.1
        # A projection to 1,024 numbers misses a cosine by about 0.03.
        np.testing.assert_allclose(formulas.cosines(projected, projected), cosines, atol=0.2)


@pytest.mark.long
def test_a_model_with_experts_is_not_given_stored_scores_that_left_them_out(model, tmp_path):
    """Its jobs have a version of their own, so dense models keep their ids."""
    base = support.save_model(tmp_path / "base", "mixtral")
    found = []
    with rowsift.connect(store=tmp_path / "store", progress=False) as client:
        for scored in (model, base, support.save_adapter(tmp_path / "adapter", base)):
            client.score(POOL[:3], REFERENCES[:1], method="fusion", model=scored, precision="float32")
            newest = next(job for job in client.jobs() if job["kind"] == "score")
            found.append("experts" in Job(Store(tmp_path / "store"), newest["id"]).request()["versions"])
    assert found == [False, True, True]


def test_experts_are_known_from_every_architecture_s_config():
    found = [name for name in catalog.ARCHITECTURES if models._counts_experts(catalog.config(name).to_dict())]
    assert found == catalog.WITH_EXPERTS


def test_many_rows_are_read_a_few_at_a_time(model, monkeypatch):
    together = score(make_context(model, side=4, sample_rows=12))
    monkeypatch.setattr(fusion, "_MAX_ROWS_AT_ONCE", 3)
    np.testing.assert_allclose(score(make_context(model, side=4, sample_rows=12)), together, atol=1e-5)


def test_one_reference_weighs_the_signals_alike(model):
    found = score(make_context(model, references=REFERENCES[:1], side=4))
    wanted = expected(support.load_plainly(model), "_proj", REFERENCES[:1], side=4)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_each_row_goes_through_the_model_once(model):
    context, tokens = make_context(model, side=4, sample_rows=12), []
    score(context)
    context.get_model().network.get_input_embeddings().register_forward_hook(
        lambda _, x, y: tokens.append(x[0].numel())
    )
    score(context)
    assert sum(tokens) == sum(len(support.pair_tokens(row)[0]) - 1 for row in (*POOL, *REFERENCES))


@pytest.mark.parametrize("pool", [POOL[:1], POOL[:1] * 5])
def test_a_pool_with_no_spread_has_scores_that_rank_nothing(model, pool):
    assert score(make_context(model), pool).tolist() == [[0]] * len(pool)


def test_a_reference_from_the_pool_counts_as_much_as_any_other(model):
    """Its copy has a cosine of 1, and must not make the other rows' scores look alike."""
    context = make_context(model, references=POOL[:1])
    found = score(context)[:, 0]
    assert (found.argmax(), found[1:].mean()) == (0, pytest.approx(0, abs=1e-6))
    assert 0.4 < found[1:].std() < 1


def test_references_that_share_no_token_with_the_sample_swamp_nothing(model):
    foreign = [{"prompt": "下雨", "completion": ending} for ending in ("了", "天")]
    pool, outside = list(POOL), min(set(range(len(POOL))) - set(sample_indices(len(POOL), 12)))
    pool[outside] = {"prompt": "下", "completion": "了"}
    context, notices = make_context(model, references=foreign, sample_rows=12), []
    context.add_notice = notices.append
    found = score(context, pool)[:, 0]
    assert (found.argmax(), found.max() < 50) == (outside, True)
    assert notices[0].startswith("fusion has only 12 usable rows")


def test_unusable_rows_keep_their_places(client, model):
    pool, settings = [{"prompt": "a", "completion": ""}, *POOL], {"method": "fusion", "model": model}
    found = client.score(pool, REFERENCES, **settings)
    alone = client.score(POOL, REFERENCES, **settings).table()["score"].to_pylist()
    assert found.table()["score"].to_pylist() == [None, *(pytest.approx(value, abs=1e-3) for value in alone)]
    assert found.spec["parameters"] == "all-linear"
    assert any(notice.startswith("fusion weighs gradients by 0.") for notice in found.notices)


def test_a_new_adapter_whose_first_matrices_have_no_gradient_is_scored(client, model, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"])
    get_peft_model(support.load_plainly(model, dtype="float32"), config).save_pretrained(tmp_path)
    found = client.score(POOL, REFERENCES, method="fusion", model=tmp_path, precision="float64")
    wanted = expected(support.load_plainly(model, tmp_path), "lora_B", side=16).mean(1)
    np.testing.assert_allclose(found.table()["score"].to_numpy(), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"), [({"parameters": "norm"}, "chooses none"), ({"options": {"side": 0}}, "side from 1 to 64")]
)
def test_bad_settings_are_refused(client, model, settings, message):
    with pytest.raises(InputError, match=message):
        client.score(POOL, REFERENCES, method="fusion", model=model, **settings)
