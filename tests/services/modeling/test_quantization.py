"""Models that are quantised as they are loaded, or that were saved so, against plain copies with the same weights."""

import json
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers as hf

from benchmarks.counting.counter import MemoryCounter
from rowsift.errors import InputError
from rowsift_services.modeling.loading import quantization
from rowsift_services.modeling.loading.quantized_weight import QuantizedWeight
from rowsift_services.modeling.loading.weights import load_causal_lm
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec
from tests import quantized, support
from tests.architectures import catalog

IDS = torch.tensor([[5, 17, 80, 9, 300, 41, 7]])
_COMMON = ("gpt2", "qwen3-moe", "gpt-oss")
_ALL = [name if name in _COMMON else pytest.param(name, marks=pytest.mark.long) for name in catalog.ARCHITECTURES]


def load(base, quantization=None, precision="float32", device=None, adapter=None):
    return load_causal_lm(base, adapter, LoadSpec(precision, device=device, quantization=quantization))


def packed_names(network):
    return {name for name, parameter in network.named_parameters() if isinstance(parameter, QuantizedWeight)}


def sizes(network):
    return {name: (value.shape, quantization.stored_bytes(value)) for name, value in network.named_parameters()}


def assert_same_logits(network, plain):
    with torch.no_grad():
        torch.testing.assert_close(network(input_ids=IDS).logits, plain(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", _ALL)
def test_nf4_gives_the_model_whose_weights_bitsandbytes_has_rounded(architecture, tmp_path):
    base = catalog.save(tmp_path, architecture)
    network = load(base, "nf4")
    assert_same_logits(network, quantized.round_weights(catalog.load_plainly(architecture, base)))
    assert sizes(load(base, "nf4", device="meta")) == sizes(network)
    experts = {name for name, value in network.named_parameters() if value.ndim == 3 and "conv" not in name}
    assert packed_names(network) >= experts


def test_nf4_is_what_transformers_makes_of_the_model(tmp_path):
    model = support.save_model(tmp_path, hidden_size=64, intermediate_size=128)
    settings = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, quantization_config=settings)
    assert_same_logits(load(model, "nf4"), theirs)


def test_the_codes_do_not_depend_on_the_precision(tmp_path):
    base = catalog.save(tmp_path, "gpt-oss")
    exact, rough = load(base, "nf4"), load(base, "nf4", "bfloat16")
    for name in packed_names(exact):
        assert torch.equal(exact.get_parameter(name).codes, rough.get_parameter(name).codes)
        assert torch.equal(exact.get_parameter(name).scales, rough.get_parameter(name).scales)
    plain = load(base, precision="bfloat16")
    assert [value.dtype for value in rough.parameters()] == [value.dtype for value in plain.parameters()]


def test_the_whole_unquantised_model_never_exists(tmp_path):
    base = catalog.save(tmp_path, "qwen3-moe", num_hidden_layers=24, hidden_size=64, moe_intermediate_size=64)
    peaks = {}
    for flag in (None, "nf4"):
        with MemoryCounter("cpu") as counter:
            network = load(base, flag)
            # Without the flag, other threads read the weights, and the counter sees them only here.
            network.state_dict()
        peaks[flag] = counter.peak_bytes
    assert peaks["nf4"] < 0.4 * peaks[None]


def test_the_stop_tokens_are_kept(model, tmp_path):
    base = shutil.copytree(model, tmp_path / "model")
    (base / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    assert load(base, "nf4").generation_config.eos_token_id == [0, 7]


@pytest.mark.parametrize(
    ("name", "settings", "rounding"),
    [
        ("llama-tied", {"bnb_4bit_quant_type": "nf4"}, quantized.round_trip),
        ("gpt2", {"bnb_4bit_quant_type": "fp4"}, partial(quantized.round_trip, kind="fp4")),
        (
            "mixtral",
            {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
            partial(quantized.round_trip, nested=True),
        ),
    ],
)
def test_a_4_bit_checkpoint_stays_packed(name, settings, rounding, tmp_path):
    base = support.save_model(tmp_path / "plain", name)
    saved = quantized.save_with_bitsandbytes(tmp_path / "saved", base, load_in_4bit=True, **settings)
    network = load(saved)
    assert_same_logits(network, quantized.round_weights(support.network(name), rounding, experts=False))
    assert len(packed_names(network)) >= 8
    assert sizes(load(saved, device="meta")) == sizes(network)
    assert {value.dtype for value in load(saved, precision="bfloat16").parameters()} == {torch.bfloat16}


def test_an_8_bit_checkpoint_stays_packed(model, tmp_path):
    saved = quantized.save_with_bitsandbytes(tmp_path / "saved", model, load_in_8bit=True)
    network = load(saved)
    assert_same_logits(network, hf.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32).dequantize())
    assert len(packed_names(network)) == 14
    assert sizes(load(saved, device="meta")) == sizes(network)
    assert {value.format for value in load(saved, "nf4").parameters() if isinstance(value, QuantizedWeight)} == {"nf4"}


def test_separate_4_bit_experts_are_joined_and_layers_that_were_left_out_stay_so(tmp_path):
    """Unsloth's checkpoints are of this kind: transformers 4 had a linear layer for each expert, and for the router."""
    from bitsandbytes.functional import quantize_4bit

    def is_packed(name):
        return name.endswith(("_proj.weight", "mlp.gate.weight")) and "layers.1.self_attn" not in name

    def pack(name, tensor):
        if not is_packed(name):
            return {name: tensor}
        codes, state = quantize_4bit(tensor, blocksize=64, quant_type="nf4", compress_statistics=True)
        return {name: codes} | {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}

    def round_only(name, tensor):
        return {name: quantized.round_trip(tensor, nested=True) if is_packed(name) else tensor}

    base = catalog.save(tmp_path / "plain", "qwen3-moe")
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    settings["llm_int8_skip_modules"] = ["lm_head", "model.layers.1.self_attn"]
    saved = quantized.save_repacked(
        tmp_path / "saved", base, pack, quantization_config=settings, transformers_version="4.52.0"
    )
    plain = support.load_plainly(quantized.save_repacked(tmp_path / "rounded", base, round_only), dtype="float32")
    for flag in (None, "nf4"):
        network = load(saved, flag)
        assert_same_logits(network, plain)
        assert "model.layers.1.mlp.experts.gate_up_proj" in packed_names(network)
        all_but_routers = {name for name in packed_names(network) if not name.endswith("gate.weight")}
        assert packed_names(load(saved, flag, device="meta")) == all_but_routers


def test_mxfp4_is_dequantised_exactly(tmp_path):
    base = catalog.save(tmp_path / "plain", "gpt-oss", intermediate_size=64)
    decoded = {}

    def value_of(code):
        """Decode one sign bit, two bits of exponent and one of mantissa."""
        exponent, mantissa = (code >> 1) & 3, code & 1
        size = mantissa / 2 if exponent == 0 else 2 ** (exponent - 1) * (1 + mantissa / 2)
        return -size if code & 8 else size

    def pack(name, tensor):
        if tensor.ndim < 3:
            return {name: tensor}
        experts, inputs, outputs = tensor.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-7, -3, codes.shape[:-1])
        values = torch.tensor([value_of(code) for code in range(16)])[codes] * 2.0 ** exponents[..., None]
        decoded[name] = values.flatten(2).transpose(1, 2)
        blocks = codes[..., ::2] + 16 * codes[..., 1::2]
        return {f"{name}_blocks": blocks.to(torch.uint8), f"{name}_scales": (exponents + 127).to(torch.uint8)}

    saved = quantized.save_repacked(tmp_path / "saved", base, pack, quantization_config={"quant_method": "mxfp4"})
    plain = support.load_plainly(base, dtype="float32")
    assert not plain.load_state_dict(decoded, strict=False).unexpected_keys
    network = load(saved)
    assert len(decoded) == 4
    assert all(torch.equal(network.get_parameter(name), values) for name, values in decoded.items())
    assert_same_logits(network, plain)
    assert sizes(load(saved, device="meta")) == sizes(network) == sizes(plain)
    network.save_pretrained(tmp_path / "again")
    assert_same_logits(support.load_plainly(tmp_path / "again", dtype="float32"), plain)
    assert_same_logits(load(saved, "nf4"), quantized.round_weights(plain))


def test_fp8_is_dequantised_as_transformers_does_it(tmp_path):
    def pack(name, tensor):
        if not name.endswith("_proj.weight"):
            return {name: tensor}
        scales = 0.001 + 0.01 * torch.rand(len(tensor) // 4, tensor.shape[1] // 8)
        codes = (tensor / torch.kron(scales, torch.ones(4, 8))).clamp(-448, 448)
        return {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    base = catalog.save(tmp_path / "plain", "qwen3-moe")
    settings = {"quant_method": "fp8", "weight_block_size": [4, 8]}
    saved = quantized.save_repacked(tmp_path / "saved", base, pack, quantization_config=settings)
    theirs = hf.AutoModelForCausalLM.from_pretrained(
        saved, dtype=torch.float32, quantization_config=hf.FineGrainedFP8Config(dequantize=True)
    )
    assert_same_logits(load(saved), theirs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "fp8"}, "is quantised, and has no scales"),
        ({"quant_method": "awq", "bits": 4}, "quantised with awq.* add --quantization nf4"),
    ],
)
def test_codes_are_never_taken_for_weights(settings, message, model, tmp_path):
    def drop_scales(name, tensor):
        return {name: tensor.to(torch.float8_e4m3fn) if "q_proj" in name else tensor}

    with pytest.raises(InputError, match=message):
        load(quantized.save_repacked(tmp_path / "saved", model, drop_scales, quantization_config=settings))


def test_a_weight_of_the_wrong_shape_is_refused(model, tmp_path):
    def shorten(name, tensor):
        return {name: tensor[:8] if "q_proj" in name else tensor}

    with pytest.raises(InputError, match=r"q_proj.weight has the shape \[8, 32\]"):
        load(quantized.save_repacked(tmp_path / "saved", model, shorten), "nf4")


def test_an_adapter_is_applied_and_never_merged(model, adapter):
    from peft import PeftModel

    network = LanguageModel.load_merged(model, adapter, LoadSpec("float32", quantization="nf4")).network
    rounded = quantized.round_weights(support.load_plainly(model, dtype="float32"))
    assert_same_logits(network, PeftModel.from_pretrained(rounded, adapter))
    assert len(packed_names(network)) == 14


def test_an_adapter_that_would_rewrite_the_base_is_refused(model, adapter, tmp_path):
    path = shutil.copytree(adapter, tmp_path / "pissa") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(InputError, match="Quantised weights cannot be changed"):
        load(model, "nf4", adapter=path.parent)


_IMPORT_ON_AVX512 = """
import ctypes, sys, types
real = ctypes.CDLL.__getattr__
ctypes.CDLL.__getattr__ = lambda self, name: (lambda: True) if name == "has_avx512bf16_cpu" else real(self, name)
sys.modules["kernels"] = types.SimpleNamespace(get_kernel=lambda *_, **__: print("asked the hub"))
{}
import bitsandbytes
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("first_import", "output"), [("", "asked the hub\n"), ("import rowsift_services.modeling", "")]
)
def test_bitsandbytes_fetches_no_kernel_on_a_processor_with_avx512_bf16(first_import, output):
    program = _IMPORT_ON_AVX512.format(first_import)
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == output


_LOAD_AN_ADAPTER = """
import sys
from pathlib import Path
from rowsift_services.modeling.loading.weights import load_causal_lm
from rowsift_services.modeling.settings import LoadSpec
load_causal_lm(*map(Path, sys.argv[1:]), LoadSpec("float32"))
print("bitsandbytes" in sys.modules)
"""


@pytest.mark.long
def test_a_model_that_is_not_quantised_does_not_import_bitsandbytes(model, adapter):
    command = [sys.executable, "-c", _LOAD_AN_ADAPTER, model, adapter]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "False\n"
