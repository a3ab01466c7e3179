"""Presents a checkpoint's files to transformers as plain weights, each of which is read only when its turn comes.

A quantised checkpoint keeps each weight as several tensors: its codes, and the scales that go with them. Here they are
put together again, under the name and in the shape that the weight has in an unquantised checkpoint.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from rowsift_services.modeling.loading.quantized_weight import QuantizedWeight

# What follows a 4-bit weight's name in the names of the tensors that bitsandbytes saves with it.
_STATE_KEYS = (
    "absmax",
    "quant_map",
    "nested_absmax",
    "nested_quant_map",
    "quant_state.bitsandbytes__nf4",
    "quant_state.bitsandbytes__fp4",
)
# safetensors' names for the dtypes of codes, which mean nothing without their scales.
_FLOAT8_DTYPES = ("F8_E4M3", "F8_E5M2")
_CODE_DTYPES = ("U8", "I8", "F4", *_FLOAT8_DTYPES)

_Reader = Callable[[], Tensor]


@dataclass(frozen=True)
class UnreadWeight:
    """Stands for a weight in the state dict that transformers is given. It reads a weight by indexing it."""

    read: _Reader

    def __getitem__(self, _everything: object) -> Tensor:
        return self.read()


@contextmanager
def open_weights(base: Path, settings: Mapping[str, object]) -> Iterator[dict[str, UnreadWeight]]:
    """Open a model's files, and give its weights by name. `settings` is its config's `quantization_config`."""
    with ExitStack() as stack:
        readers: dict[str, _Reader] = {}
        matrix_dtypes: dict[str, str] = {}
        for path in _weight_files(base):
            # Every page that is read from a mapped file would stay in this process's memory until the end.
            file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            for name in file.offset_keys():
                readers[name] = partial(file.get_tensor, name)
                if len(file.get_slice(name).get_shape()) in (2, 3):
                    matrix_dtypes[name] = file.get_slice(name).get_dtype()
        # The shortest names come first, so that a weight takes its scales before they could pass for a weight.
        for name in sorted(readers, key=len):
            if name in readers:
                _join_parts(readers, name, matrix_dtypes.get(name), settings)
        yield {name: UnreadWeight(read) for name, read in readers.items()}


def _weight_files(base: Path) -> list[Path]:
    single_file = base / "model.safetensors"
    if single_file.exists():
        return [single_file]
    index = json.loads((base / "model.safetensors.index.json").read_bytes())
    return [base / name for name in sorted(set(index["weight_map"].values()))]


def _join_parts(readers: dict[str, _Reader], name: str, dtype: str | None, settings: Mapping[str, object]) -> None:
    """If a tensor holds a weight's codes, replace its reader and those of its scales by one for the weight."""
    layer = name.rpartition(".")[0]
    float8_scales = [key for key in (f"{name}_scale_inv", f"{name}_scale") if key in readers]
    if f"{name}.absmax" in readers:
        state = {key: readers.pop(f"{name}.{key}") for key in _STATE_KEYS if f"{name}.{key}" in readers}
        readers[name] = partial(_read_four_bit, readers[name], state)
    elif dtype == "I8" and f"{layer}.SCB" in readers:
        layout = readers.pop(f"{layer}.weight_format", None)
        if layout and layout():
            raise ValueError(f"{name} was saved in a layout for one kind of GPU.")
        readers[name] = partial(_read_int8, readers[name], readers.pop(f"{layer}.SCB"))
    elif name.endswith("_blocks") and (weight := name.removesuffix("_blocks")) + "_scales" in readers:
        readers[weight] = partial(_read_mxfp4, readers.pop(name), readers.pop(f"{weight}_scales"))
    elif dtype in _FLOAT8_DTYPES and len(float8_scales) == 1:
        for key in ("activation_scale", "input_scale"):
            # Activations are not quantised here.
            readers.pop(f"{layer}.{key}", None)
        block_shape = settings.get("weight_block_size")
        readers[name] = partial(_read_float8, readers[name], readers.pop(float8_scales[0]), block_shape)
    elif dtype in _CODE_DTYPES and settings:
        raise ValueError(f"{name} is quantised, and has no scales of a kind that Rowsift knows.")


def _read_four_bit(read_codes: _Reader, state_readers: Mapping[str, _Reader]) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_blockwise

    state = QuantState.from_dict({key: read() for key, read in state_readers.items()}, torch.device("cpu"))
    # Nested scales are decoded once. That takes 0.4 bits a weight, and saves two kernels on every use.
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    # For FSDP's sake, the bytes may have been saved as floats.
    codes = read_codes().flatten().view(torch.uint8)
    missing_bytes = len(scales) * state.blocksize // 2 - len(codes)
    if len(scales) != math.ceil(state.shape.numel() / state.blocksize) or 2 * len(codes) < state.shape.numel():
        raise ValueError(f"a 4-bit weight has too few or too many codes or scales for its shape, {list(state.shape)}.")
    blocks = torch.nn.functional.pad(codes, (0, missing_bytes)).view(len(scales), -1)
    return QuantizedWeight.from_codes(blocks, scales.float(), state.quant_type, state.shape, torch.float32)


def _read_int8(read_codes: _Reader, read_scales: _Reader) -> Tensor:
    codes = read_codes()
    return QuantizedWeight.from_codes(codes, read_scales().float(), "int8", codes.shape, torch.float32)


def _read_mxfp4(read_blocks: _Reader, read_scales: _Reader) -> Tensor:
    """Return gpt-oss's experts in bfloat16, which holds every value of MXFP4 exactly."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(read_blocks(), read_scales(), dtype=torch.bfloat16, rows_per_chunk=1 << 16)


def _read_float8(read_codes: _Reader, read_scales: _Reader, block_shape: object) -> Tensor:
    """Return a weight that has one scale for each block of its matrix, or else one for all of it or for each row."""
    values = read_codes().float()
    scales = read_scales()
    # A scale that is saved as a byte is a power of two, given by its exponent.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if scales.numel() == 1 or scales.shape == (*values.shape[:-1], 1):
        return values.mul_(scales)
    if not isinstance(block_shape, list) or scales.ndim != values.ndim:
        raise ValueError(f"an FP8 weight of shape {list(values.shape)} has scales of shape {list(scales.shape)}.")
    for axis, block_size in zip((-2, -1), block_shape, strict=True):
        if scales.shape[axis] != math.ceil(values.shape[axis] / block_size):
            raise ValueError(f"an FP8 weight's scales do not fit the config's weight_block_size, {block_shape}.")
        scales = scales.repeat_interleave(block_size, axis).narrow(axis, 0, values.shape[axis])
    return values.mul_(scales)
