"""What a training step holds, and that saving memory leaves its gradient alone."""

import pytest
import torch

from benchmarks.counting.counter import counting
from benchmarks.shapes import SHAPES
from rowsift_services.modeling.memory.plans import MemorySettings
from rowsift_services.modeling.objectives import CROSS_ENTROPY
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.runtime.jobs.memory_retries import MemoryRetries
from rowsift_services.training import dropout, log_probs, loop, networks, regressor
from rowsift_services.training.settings import Settings
from tests import support
from tests.services.training.runs import assert_first_step_had, fail_once, plain_gradients, random_rows

ROWS = random_rows([70, 9, 40, 33])


def trainer(base, adapter=None, rows=ROWS, load_spec=None, **settings):
    chosen, load_spec = Settings(clip=0, **settings), load_spec or LoadSpec("float32")
    network = networks.prepare(base, adapter, chosen, load_spec)
    return loop.LanguageModelTrainer(network, rows, chosen, CROSS_ENTROPY, bfloat16=load_spec.precision == "bfloat16")


def saved_bytes(work):
    """Return the bytes that autograd keeps during some work, apart from weights."""
    storages = set()

    def pack(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            storages.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        work()
    return sum(storage.nbytes() for storage in storages)


@pytest.mark.parametrize("packs_rows", [False, True])
@pytest.mark.parametrize(("batch_tokens", "checkpointing"), [(1024, False), (64, True)])
def test_a_step_has_autograds_gradient_however_it_is_divided(
    model, adapter, batch_tokens, checkpointing, packs_rows, monkeypatch
):
    monkeypatch.setattr(log_probs, "_CPU_WHOLE_LOGITS", 0)
    run = trainer(model, adapter)
    run.model.batch_tokens, run.model.checkpointing, run.packs_rows = batch_tokens, checkpointing, packs_rows
    run.step()
    plain = support.load_plainly(model, adapter)
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_("lora_" in name)
    assert_first_step_had(run.state(), plain_gradients(plain, ROWS), 1e-5)


def test_a_step_that_runs_out_starts_again_with_checkpointing_and_the_same_dropout(tmp_path):
    base = support.save_model(tmp_path, "gpt2")
    whole, retried = (trainer(base, lora_dropout=0.3) for _ in range(2))
    notices = []
    memory = MemoryRetries(notices.append)
    memory.plan_once(lambda: MemorySettings(batch_tokens=1024, has_gradients=True, has_dropout=True))
    memory.apply_to(retried.model)
    retried.run_that_fits = memory.run
    for run in (whole, retried):
        run.step()
    fail_once(retried)
    for run in (whole, retried):
        run.step()
    assert notices == ["The device ran out of memory, so the job went on with activation checkpointing."]
    torch.testing.assert_close(retried.state(), whole.state(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "is_used"),
    [
        ("llama-tied", {}, False),
        ("neox", {}, False),
        ("mixtral", {}, False),
        ("gpt2", {}, True),
        ("llama-tied", {"lora_dropout": 0.1}, True),
        ("llama-tied", {"lora_dropout": 0.1, "tuning": "full"}, False),
    ],
)
def test_dropout_is_known_to_be_used_exactly_when_a_step_draws_random_numbers(tmp_path, kind, settings, is_used):
    support.network(kind).save_pretrained(tmp_path)
    network = trainer(tmp_path, **settings).model.network
    before = torch.get_rng_state()
    network(input_ids=torch.tensor([[5, 6, 7]]))
    assert (not torch.equal(torch.get_rng_state(), before)) == is_used
    assert dropout.is_used(tmp_path, None, Settings(**settings)) == is_used


def test_adapters_in_float32_do_not_double_what_bfloat16_keeps(model, monkeypatch):
    def step():
        run = trainer(model, load_spec=LoadSpec("bfloat16"), lora_rank=1)
        return saved_bytes(run.step), run.state()

    ours, state = step()
    monkeypatch.setattr(loop, "disable_input_dtype_casting", lambda _: torch.enable_grad())
    theirs, their_state = step()
    # In each of two blocks, queries, keys and values share one input of width 32, and so do the gate and up layers.
    assert theirs - ours >= sum(len(row.ids) - 1 for row in ROWS) * 2 * 3 * 32 * 2
    torch.testing.assert_close(state, their_state, atol=0, rtol=0)


def test_a_step_at_llamas_size_holds_no_whole_logits_and_waits_for_the_gpu_once(tmp_path):
    config = SHAPES["Llama-3.1-8B"]()
    config.num_hidden_layers = 1
    config.save_pretrained(tmp_path)
    with counting() as counter:
        run = trainer(tmp_path, rows=random_rows([2048] * 8), load_spec=LoadSpec("bfloat16", device="meta"))
        run.model.batch_tokens = 8192
        counter.reset()
        weight_bytes = counter.live_bytes
        run.step()
    assert counter.peak_bytes - weight_bytes < 8192 * config.vocab_size * 4
    assert list(counter.waits.values()) == [1], counter.waits


def test_the_regressor_keeps_little_of_a_very_long_row_and_learns_the_same(tmp_path, monkeypatch):
    base = support.save_encoder(tmp_path)
    rows = [regressor.RegressionExample([[1, *range(10 + start, 40 + start), 3] for start in range(12)], 1.0)] * 2

    def step():
        settings = Settings(tuning="full", batch_size=1)
        run = regressor.RegressorTrainer(regressor.load_with_new_head(base, 0), rows, rows, settings)
        run.model.batch_tokens = 64
        return saved_bytes(run.step), run.state()

    ours, state = step()
    monkeypatch.setattr(regressor, "_MOST_BATCHES_KEPT", 100)
    theirs, their_state = step()
    assert ours < theirs / 4
    torch.testing.assert_close(state, their_state)
