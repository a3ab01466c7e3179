"""What vLLM is asked to serve, and whether real vLLM then agrees with Rowsift. `make test-vllm` runs the latter."""

import os

import numpy as np
import pytest
import torch

from rowsift.errors import InputError
from rowsift_services.modeling import devices
from rowsift_services.variantgen import backends, remote, vllm
from rowsift_services.variantgen.supervisor import VllmProcess
from tests import support
from tests.architectures import catalog
from tests.architectures.test_wrappers import IDS, save_own_adapter

# Read before the fixtures clear the environment.
VLLM_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("ROWSIFT_VLLM")}
# vLLM's kernels need wider heads than the catalogue's.
WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 64, "initializer_range": 0.05}
WIDE_DELTA_NET = WIDE | {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": catalog.ARCHITECTURES["qwen3.5"].text["rope_parameters"] | {"mrope_section": [4, 2, 2]},
}


def test_an_adapter_on_a_gpu_is_not_served_in_float32(adapter, monkeypatch):
    notices = []
    assert backends._vllm_dtype("float32", adapter, notices.append, may_lower=True) == "float32"
    monkeypatch.setattr(devices, "default_device", lambda: torch.device("cuda"))
    assert backends._vllm_dtype("float32", None, notices.append, may_lower=True) == "float32"
    assert notices == []
    assert backends._vllm_dtype("float32", adapter, notices.append, may_lower=True) == "auto"
    assert "16 bits" in notices[0]
    with pytest.raises(InputError, match="cannot run an adapter in float32"):
        backends._vllm_dtype("float32", adapter, notices.append, may_lower=False)


def served_log_probs(base, adapter, dtype, log):
    """Return the log-probability that vLLM gives each token of IDS after the first."""
    process = VllmProcess(backends._vllm_command(base, adapter, dtype, window=128), log)
    try:
        required = vllm.RequiredModel((str(base),), "adapter", adapter)
        vllm.VllmBackend(process, required, support.tokenizer(), print).make_ready(lambda: None)
        body = {"model": "adapter" if adapter else str(base), "prompt": IDS[0].tolist(), "max_tokens": 1}
        answer = remote.call(process.address, "completions", body | {"echo": True, "logprobs": 0}).json()
        return np.array(answer["choices"][0]["logprobs"]["token_logprobs"][1 : IDS.shape[1]])
    finally:
        process.stop()


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("architecture", "tuning", "changes", "dtype"),
    [
        ("gemma3", "lora", WIDE, "float32"),
        ("gemma3", "full", WIDE, "float32"),
        ("mistral3", "lora", WIDE, "float32"),
        ("qwen3.5", "lora", WIDE_DELTA_NET, "bfloat16"),
        ("qwen3.5", "full", WIDE_DELTA_NET, "bfloat16"),
    ],
)
def test_vllm_gives_what_was_trained(architecture, tuning, changes, dtype, tmp_path, monkeypatch):
    for name, value in VLLM_SETTINGS.items():
        monkeypatch.setenv(name, value)
    # For a hybrid model, caching prefixes needs chunked prefill, which a build for CPUs may have turned off.
    monkeypatch.setenv("ROWSIFT_VLLM_ARGS", VLLM_SETTINGS.get("ROWSIFT_VLLM_ARGS", "") + " --no-enable-prefix-caching")
    base, trained = catalog.save(tmp_path / "base", architecture, **changes), tmp_path / "trained"
    logits = save_own_adapter(trained, base, tuning=tuning)
    support.tokenizer().save_pretrained(trained)
    with torch.no_grad():
        base_logits = catalog.load_plainly(architecture, base)(input_ids=IDS).logits
    expected, untrained = (
        values[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0].numpy() for values in (logits, base_logits)
    )
    folders = (base, trained) if tuning == "lora" else (trained, None)
    found = served_log_probs(*folders, dtype, tmp_path / "vllm.log")
    tolerance = 0.001 if dtype == "float32" else 0.05
    assert np.abs(found - expected).mean() < tolerance * np.abs(untrained - expected).mean()
