"""Sends float32 matrix products to whichever of torch's two CPU libraries is faster on this processor.

torch's default library can be much slower than oneDNN on some processors, and a little faster on others. So both are
timed once. `ROWSIFT_MATMUL` overrides the choice. On a GPU, the like choice is whether to allow TF32.
"""

import hashlib
import json
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from transformers.pytorch_utils import Conv1D

from rowsift._shared.places import cache_folder
from rowsift.errors import InputError
from rowsift_services.modeling.library_internals import onednn_linear, onednn_supports_bfloat16

# For a matrix with fewer rows than this, oneDNN's set-up for each call costs more than it saves.
_MIN_ROWS = 32
# How many times as fast oneDNN, or bfloat16, must be before it is chosen.
_MIN_ONEDNN_SPEEDUP = 1.1
_MIN_BFLOAT16_SPEEDUP = 1.5
_TIMING_ROUNDS = 7


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return inputs @ weight.T + bias, by the faster library. The result cannot be differentiated."""
    if _should_use_onednn(inputs, weight):
        return onednn_linear(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


def accelerate(network: nn.Module) -> None:
    """Make a model's frozen linear layers use the faster library, forwards and backwards."""
    for module in network.modules():
        if type(module) in (nn.Linear, Conv1D):
            module.forward = partial(_forward, module)


@contextmanager
def tf32(*, allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 within the block: float32 products on a GPU's tensor cores, with inputs cut to 11 bits."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@cache
def library() -> str:
    """Return the library that this process uses for float32: "torch" or "onednn"."""
    chosen = os.environ.get("ROWSIFT_MATMUL")
    if chosen not in (None, "", "torch", "onednn"):
        raise InputError(f"ROWSIFT_MATMUL cannot be {chosen!r}. Set it to torch or onednn, or unset it.")
    if chosen:
        return chosen
    return "onednn" if rates()["onednn"] > _MIN_ONEDNN_SPEEDUP * rates()["torch"] else "torch"


def bfloat16_is_faster(device: torch.device) -> bool:
    """Return whether a device computes enough faster in bfloat16 to be worth its rounding."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return rates()["bfloat16"] > _MIN_BFLOAT16_SPEEDUP * rates()[library()]


def has_tf32(device: torch.device) -> bool:
    """Return whether a device has TF32. NVIDIA's GPUs gained it together with bfloat16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@cache
def rates() -> dict[str, float]:
    """Return the GFLOP/s of "torch", "onednn" and "bfloat16" on this processor, with 0 for one that it lacks.

    They are measured once and kept on disk. The libraries round differently, so a resumed job must choose as before.
    """
    path = cache_folder() / f"matmul-{_processor_digest()}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_text())
    measured = _measure_rates()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measured))
    return measured


def _processor_digest() -> str:
    """Return a short name for this kind of processor together with this version of torch."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    features = sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})
    description = repr((platform.machine(), features, torch.__version__))
    return hashlib.sha256(description.encode()).hexdigest()[:16]


def _measure_rates() -> dict[str, float]:
    """Time two products of the sizes in a small model's feed-forward layer, and keep each library's best round."""
    tokens, width, hidden_width = 768, 512, 2048
    gigaflops = 4e-9 * tokens * width * hidden_width
    candidates: dict[str, tuple[Callable[[Tensor, Tensor, None], Tensor], torch.dtype]] = {
        "torch": (nn.functional.linear, torch.float32)
    }
    if torch.backends.mkldnn.is_available():
        candidates["onednn"] = (onednn_linear, torch.float32)
        if onednn_supports_bfloat16():
            candidates["bfloat16"] = (nn.functional.linear, torch.bfloat16)
    best = {"torch": 0.0, "onednn": 0.0, "bfloat16": 0.0}
    # The libraries take turns, so that a busy moment does not count against one of them.
    for _ in range(_TIMING_ROUNDS):
        for name, (multiply, dtype) in candidates.items():
            inputs = torch.ones(tokens, width, dtype=dtype)
            weight = torch.ones(hidden_width, width, dtype=dtype)
            started = time.perf_counter()
            multiply(multiply(inputs, weight, None), weight.T, None)
            best[name] = max(best[name], gigaflops / (time.perf_counter() - started))
    return best


def _should_use_onednn(inputs: Tensor, weight: Tensor) -> bool:
    if not inputs.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    is_float32 = inputs.dtype == weight.dtype == torch.float32
    return is_float32 and inputs.numel() >= _MIN_ROWS * inputs.shape[-1] and library() == "onednn"


class _FrozenLinear(torch.autograd.Function):
    """A linear layer on oneDNN that passes gradients to its input, and has none for its weights."""

    @staticmethod
    def forward(ctx: FunctionCtx, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        # Autograd forbids changing a function's output in place if it is a view, and models do.
        return onednn_linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: FunctionCtx, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors  # type: ignore[attr-defined]
        # Through this class again, so that the backward pass can itself be differentiated.
        return _FrozenLinear.apply(output_gradients[0], weight.T, None), None, None


def _forward(module: "nn.Linear | Conv1D", inputs: Tensor) -> Tensor:
    is_trained = module.weight.requires_grad or (module.bias is not None and module.bias.requires_grad)
    # A tracked parameter must see the operation, which `_FrozenLinear` would hide.
    is_tracked = torch.overrides.has_torch_function((module.weight, module.bias))
    if is_tracked or is_trained or not _should_use_onednn(inputs, module.weight):
        return type(module).forward(module, inputs)
    # GPT-2's Conv1D is a linear layer that stores its weight transposed.
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    return _FrozenLinear.apply(inputs, weight, module.bias)
