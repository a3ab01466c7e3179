"""Quantised checkpoints, and the plain models that they stand for. Nothing here uses Rowsift's own loading."""

import json
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

# Importing it keeps bitsandbytes from asking the hub for a kernel.
import rowsift_services.modeling  # noqa: F401


def round_trip(values, kind="nf4", nested=False):
    """Return what bitsandbytes gives back for some values, once it has put them in 4 bits."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(values.float().flatten(), blocksize=64, quant_type=kind, compress_statistics=nested)
    return dequantize_4bit(codes, state).view(values.shape).to(values.dtype)


def round_weights(network, rounding=round_trip, experts=True):
    """Round a plain network's linear layers and experts in place, but not its head. Return the network."""
    with torch.no_grad():
        for module in network.modules():
            if type(module) is torch.nn.Linear and module is not network.get_output_embeddings():
                module.weight.copy_(rounding(module.weight))
            elif isinstance(module, Conv1D):
                module.weight.copy_(rounding(module.weight.T).T)
            elif experts and type(module).__name__.endswith("Experts"):
                for value in module.parameters(recurse=False):
                    value.copy_(rounding(value) if value.ndim == 3 else value)
    return network


def save_rounded(folder, base):
    """Save a plain model in float32 whose weights are those that `base` has in nf4."""
    shutil.copytree(base, folder)
    round_weights(hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)).save_pretrained(folder)
    return folder


def save_with_bitsandbytes(folder, base, **settings):
    """Save a model as transformers does, once bitsandbytes has quantised it. The default is nf4."""
    settings = settings or {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    shutil.copytree(base, folder)
    config = hf.BitsAndBytesConfig(**settings)
    network = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, quantization_config=config)
    network.save_pretrained(folder)
    return folder


def save_repacked(folder, base, repack, **config_changes):
    """Save a model with each tensor replaced by the named tensors that `repack(name, tensor)` returns."""
    shutil.copytree(base, folder)
    tensors = {}
    for name, tensor in load_file(base / "model.safetensors").items():
        tensors |= repack(name, tensor)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder
