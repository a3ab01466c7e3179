"""`index` and `trace`, against autograd."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from rowsift.errors import InputError
from rowsift_services.modeling import matmul
from rowsift_services.modeling.encoding.encoder import Encoder, Vocabulary
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.gradients.sketches import Sketcher, cosines, quantise
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import Encoding, LoadSpec
from rowsift_services.scoring import sketch_index
from rowsift_services.scoring.rows import UsableRows
from tests import formulas, support
from tests.architectures import catalog

QUESTION = {"prompt": "The parcel is", "completion": " late again"}
MARKUP = {"prompt": "<script>\x1b[2J 包裹 is", "completion": " late again 雨</b>"}
GOOD = [*support.pairs(79, seed=8), MARKUP]
POOL = [{"text": ""}, *GOOD]


def engine(base, rows, precision="float64"):
    loaded = LanguageModel.load(base, None, LoadSpec(precision))
    encoded = Encoder(Vocabulary(base), Encoding()).encode([entry.row for entry in support.entries(rows)])
    return Gradients.for_model(loaded, "all"), encoded


@pytest.fixture(scope="module")
def exact(model):
    pool, asked = (
        formulas.flat(formulas.gradients(support.load_plainly(model), rows, "")) for rows in (GOOD, [QUESTION])
    )
    return formulas.cosines(pool, asked)[:, 0]


@pytest.mark.parametrize("architecture", ["llama-tied", "gpt2", "mixtral"])
def test_sketches_keep_cosines(tmp_path, architecture):
    base, rows = support.save_model(tmp_path, architecture), [QUESTION, *GOOD[-12:], QUESTION | {"completion": " late"}]
    flat = formulas.flat(formulas.gradients(support.load_plainly(base, dtype="float32"), rows, ""))
    sketches = Sketcher(7936, torch.device("cpu")).sketch(*engine(base, rows, "float32"))
    expected = formulas.cosines(flat, flat[:1])[:, 0]
    assert expected[-1] > 0.1
    np.testing.assert_allclose(cosines(*quantise(sketches), sketches[0]), expected, atol=0.05)


def test_large_experts_are_folded_and_an_index_from_before_that_is_still_searched(tmp_path):
    base = catalog.save(tmp_path, "mixtral", hidden_size=272, intermediate_size=272, num_hidden_layers=1)
    rows = [QUESTION, *GOOD[-6:], QUESTION | {"completion": " late"}]
    flat = formulas.flat(formulas.gradients(support.load_plainly(base, dtype="float32"), rows, "experts"))
    expected = formulas.cosines(flat, flat[:1])[:, 0]
    assert expected[-1] > 0.1
    loaded = LanguageModel.load(base, None, LoadSpec("float32"))
    pool, answer = (
        UsableRows(support.entries(some), Encoder(Vocabulary(base), Encoding()), cut=False) for some in (rows, rows[:1])
    )

    for folds_stacks in (True, False):
        loaded.slow_parameters.clear()
        sketcher = sketch_index.make_sketcher(7936, folds_stacks=folds_stacks)
        sketches = sketch_index.sketch_rows(sketcher, Gradients.for_model(loaded, "experts"), pool)
        assert sketcher.has_folded == folds_stacks
        part = sketch_index.make_part(pool, sketches, is_folded=sketcher.has_folded)
        safetensors.numpy.save_file(part, tmp_path / "part")
        # The answer may be sketched where the experts take the slow path.
        loaded.slow_parameters["experts"] = [name for name, _ in loaded.network.named_parameters() if "experts" in name]
        found = sketch_index.search([tmp_path / "part"], len(rows), Gradients.for_model(loaded, "experts"), answer)
        np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize(("architecture", "precision"), [("llama-tied", "float64"), ("neox", "float32")])
def test_each_targets_part_is_its_own_gradients_product(tmp_path, monkeypatch, architecture, precision):
    monkeypatch.setattr(matmul, "library", lambda: "onednn" if torch.backends.mkldnn.is_available() else "torch")
    base, row = (
        support.save_model(tmp_path, architecture),
        {"prompt": "the parcel " * 20, "completion": " is late today"},
    )
    plain, pattern = support.load_plainly(base), "" if precision == "float64" else r"layers\.0\.mlp"
    loaded = LanguageModel.load(base, None, LoadSpec(precision))
    gradients, (asked, encoded) = Gradients.for_model(loaded, pattern or "all"), engine(base, [QUESTION, row])[1]
    direction = {name: sums[0] for name, sums in gradients.weighted_sums([asked], [[1.0]], unit=True).items()}

    wanted, whole = formulas.flat(formulas.gradients(plain, [QUESTION, row], pattern))
    chosen = [plain.get_parameter(name) for name in direction]
    ids, first = support.pair_tokens(row)
    logits = plain(torch.tensor([ids])).logits[0, first - 1 : -1]
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[first:]), reduction="none")
    each = [
        torch.cat([part.flatten() for part in torch.autograd.grad(loss, chosen, retain_graph=True)]) for loss in losses
    ]
    expected = np.array(each) @ wanted / len(each) / np.linalg.norm(wanted) / np.linalg.norm(whole)
    np.testing.assert_allclose(gradients.dots_by_target(encoded, direction), expected, atol=1e-5)


def test_with_or_without_an_index_the_top_rows_are_the_exact_ones(client, model, exact):
    best = np.argsort(-exact)[:3]
    plain = client.trace(POOL, model, **QUESTION, top=3)
    index = client.index(POOL, model)
    indexed = client.trace(POOL, model, **QUESTION, top=3, shortlist=20)
    assert (plain.summary["shortlist"], indexed.summary["shortlist"]) == (None, 20)
    assert index.id in indexed.inputs
    assert client.trace(POOL, model, **QUESTION, top=3, index=False).id == plain.id
    assert (index.summary["rows"], index.summary["skipped"]) == (81, 1)
    assert index.summary["bytes"] <= 8000 * 80
    for traced in (plain, indexed):
        records = traced.records()
        assert [record["row"] - 1 for record in records] == best.tolist()
        pool_records = client.score(POOL, method="random").records()
        assert all(record["row_hash"] == pool_records[record["row"]]["row_hash"] for record in records)
        assert [record["score"] for record in records] == pytest.approx(exact[best], abs=1e-5)
        for record, row in zip(records, (GOOD[number] for number in best), strict=True):
            assert sum(token["score"] or 0 for token in record["tokens"]) == pytest.approx(record["score"], abs=1e-5)
            assert "".join(token["text"] for token in record["tokens"]) == f"{row['prompt']}{row['completion']}<eos>"
            assert "".join(token["text"] for token in record["tokens"] if token["score"] is None) == row["prompt"]


def test_an_index_of_anything_else_is_refused(client, model):
    index = client.index(POOL[:9], model, dimensions=64)
    for name, changes in {
        "pool": {"pool": POOL[:8]},
        "parameters": {"parameters": "mlp"},
        "encoding": {"eos": False},
    }.items():
        with pytest.raises(InputError, match=f"differ in their {name}"):
            client.trace(**{"pool": POOL[:9], "model": model, **QUESTION, "index": index} | changes)
    with pytest.raises(InputError, match="completion is empty"):
        client.trace(POOL, model, "The parcel", " ")


def test_the_command_marks_tokens_and_keeps_text_as_text(cli, model, tmp_path):
    support.write_jsonl(tmp_path / "pool.jsonl", [*GOOD[-5:], QUESTION])
    assert cli("index", "pool.jsonl", "--model", model).stdout.startswith("Indexed 6 of 6 rows")
    command = ["trace", "pool.jsonl", "--model", model, "--prompt", QUESTION["prompt"], "--completion", " late again"]
    done = cli(*command, "--report", "trace.html")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("+1.000  row 5 (pool.jsonl, line 6)\n| The parcel is")
    assert "[+" in done.stdout.splitlines()[1]
    assert "\x1b" not in done.stdout
    assert "<script>" not in (page := (tmp_path / "trace.html").read_text())
    assert page.count("<li><div") == 6
    assert json.loads(cli(*command, "--no-index", "--json").stdout)["shortlist"] is None
