"""A weight that is held in 4 or 8 bits, and that behaves in every other way as the dequantised weight would.

It is a tensor with the dequantised weight's shape and dtype. A view of it, such as its transpose or one expert's
slice, stays packed. Any other operation is given a dequantised copy, which is freed at once. All this happens below
autograd, which therefore saves only the packed weight for its backward pass, and whose derivatives, of any order, are
those with respect to the dequantised weight. So the model's layers, peft and the gradient methods need no code for it.

bitsandbytes supplies the formats and the kernels. Its own layers are not used: they hide the weight's shape, give it no
gradient, leave experts unquantised, and on some processors repack it for inference.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, Self

import torch
from torch import Tensor

from rowsift.errors import InputError
from rowsift_services.modeling.library_internals import wrapper_tensor, writes_to_first_argument

# How many weights share a scale. With float32 scales, nf4 then takes 4.5 bits a weight.
_BLOCK_SIZE = 64
# How many weights are quantised at a time. That takes several float32 copies of them on a CPU.
_CHUNK_SIZE = 1 << 20

aten = torch.ops.aten
_VIEWS = (
    aten.alias.default,
    aten.detach.default,
    aten.expand.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
    aten.view.default,
)


class QuantizedWeight(Tensor):
    """A strided view of a flat run of weights, which are stored in blocks that each have one scale."""

    # [blocks, bytes in a block]: two weights to a byte for "nf4" and "fp4", and one for "int8".
    codes: Tensor
    # [blocks], in float32: each block's largest absolute value.
    scales: Tensor
    format: str

    def __new__(cls, codes: Tensor, scales: Tensor, format: str, geometry: Tensor) -> Self:
        """Return a weight with the shape, strides, offset and dtype of `geometry`."""
        weight = wrapper_tensor(cls, geometry, codes.device)
        weight.codes = codes
        weight.scales = scales
        weight.format = format
        return weight

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, format: str, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """Return a weight whose entries stand in its blocks in row-major order."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(codes, scales, format, _geometry(shape, strides, 0, dtype))

    @classmethod
    def empty(cls, shape: Sequence[int], format: str, dtype: torch.dtype, device: torch.device) -> Self:
        """Return a weight with room for its codes and scales, which are not set."""
        count = math.prod(shape)
        if format == "int8":
            codes = torch.empty(count // shape[-1], shape[-1], dtype=torch.int8, device=device)
        else:
            codes = torch.empty(math.ceil(count / _BLOCK_SIZE), _BLOCK_SIZE // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(len(codes), dtype=torch.float32, device=device)
        return cls.from_codes(codes, scales, format, shape, dtype)

    @classmethod
    def quantize(cls, values: Tensor, dtype: torch.dtype, device: torch.device) -> Self:
        """Return `values` in nf4 on a device, as a weight that computes in `dtype`."""
        from bitsandbytes.functional import quantize_4bit

        weight = cls.empty(values.shape, "nf4", dtype, device)
        blocks_in_chunk = _CHUNK_SIZE // _BLOCK_SIZE
        chunks = values.clone() if isinstance(values, cls) else values
        destinations = zip(weight.codes.split(blocks_in_chunk), weight.scales.split(blocks_in_chunk), strict=True)
        for chunk, (codes, scales) in zip(chunks.flatten().split(_CHUNK_SIZE), destinations, strict=True):
            whole_blocks = torch.nn.functional.pad(chunk.to(device, torch.float32), (0, -len(chunk) % _BLOCK_SIZE))
            new_codes, state = quantize_4bit(whole_blocks, blocksize=_BLOCK_SIZE, quant_type="nf4")
            codes.copy_(new_codes.view_as(codes))
            scales.copy_(state.absmax)
        return weight

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _values: Tensor) -> None:
        # torch would accept the new values, and they would have no effect.
        _refuse_change()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, Tensor]]:
        """Name the tensors inside. torch needs this to move a module to another device."""
        return ["codes", "scales"], (self.format, self._geometry())

    @classmethod
    def __tensor_unflatten__(cls, inner: Mapping[str, Tensor], rest: tuple[str, Tensor], *_: object) -> Self:
        return cls(inner["codes"], inner["scales"], *rest)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operation: Callable[..., Tensor],
        _types: object,
        args: Sequence[object],
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, QuantizedWeight):
            if operation in _VIEWS:
                return first._viewed_as(operation(first._geometry(), *args[1:], **kwargs))
            if operation is aten._to_copy.default and (moved := first._moved(kwargs)) is not None:
                return moved
        # An optimiser gives its operators a list of weights.
        changed = first if isinstance(first, list) else [first]
        if writes_to_first_argument(operation) and any(isinstance(tensor, QuantizedWeight) for tensor in changed):
            _refuse_change()
        # transformers joins a checkpoint's separate experts into one parameter as it loads them.
        if operation in (aten.cat.default, aten.stack.default):
            assert isinstance(first, list)
            axis = args[1] if len(args) > 1 else 0
            assert isinstance(axis, int)
            parts = [part.unsqueeze(axis) for part in first] if operation is aten.stack.default else first
            if (joined := _concatenate(parts, axis)) is not None:
                return joined
        return operation(*map(_dequantized, args), **{name: _dequantized(value) for name, value in kwargs.items()})

    @property
    def _block_size(self) -> int:
        return self.codes.shape[1] * (1 if self.format == "int8" else 2)

    def _geometry(self, dtype: torch.dtype | None = None) -> Tensor:
        return _geometry(self.shape, self.stride(), int(self.storage_offset()), dtype or self.dtype)

    def _viewed_as(self, geometry: Tensor) -> "QuantizedWeight":
        # torch gives a view its base's version counter, which a tensor made in inference mode cannot take.
        with torch.inference_mode(self.is_inference()):
            return QuantizedWeight(self.codes, self.scales, self.format, geometry)

    def _moved(self, options: Mapping[str, object]) -> "QuantizedWeight | None":
        """Return the weight on another device or in another floating-point dtype. None is any other conversion."""
        dtype = options.get("dtype") or self.dtype
        device = options.get("device") or self.device
        assert isinstance(dtype, torch.dtype) and isinstance(device, torch.device)
        if not dtype.is_floating_point or options.get("memory_format") not in (None, torch.preserve_format):
            return None
        return QuantizedWeight(self.codes.to(device), self.scales.to(device), self.format, self._geometry(dtype))

    def _dequantize(self) -> Tensor:
        """Return the weight as a plain tensor. Only the blocks that this view reaches are decoded."""
        start = int(self.storage_offset())
        last = start + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        if not self.numel():
            return self.scales.new_empty(self.shape, dtype=self.dtype)
        blocks = slice(start // self._block_size, last // self._block_size + 1)
        values = _decode(self.codes[blocks], self.scales[blocks], self.format, self.dtype)
        return values.as_strided(self.shape, self.stride(), start % self._block_size)


def _geometry(shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype) -> Tensor:
    """Return a tensor that has no values and no memory, on which torch can work out where a view's entries lie."""
    return torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _decode(codes: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    """Return [blocks, block size]: the weights that some blocks hold."""
    if format == "int8":
        return (codes * (scales[:, None] / 127)).to(dtype)
    from bitsandbytes.functional import QuantState, dequantize_4bit

    block_size = 2 * codes.shape[1]
    # Each block is given as a row of its own, so that no kernel meets a block that runs over the end of a row.
    state = QuantState(
        absmax=scales,
        shape=torch.Size([len(codes), block_size]),
        blocksize=block_size,
        quant_type=format,
        dtype=torch.float32 if dtype == torch.float64 else dtype,
    )
    return dequantize_4bit(codes.view(-1, 1), state).to(dtype)


def _dequantized(argument: object) -> object:
    if isinstance(argument, list | tuple):
        return [_dequantized(member) for member in argument]
    return argument._dequantize() if isinstance(argument, QuantizedWeight) else argument


def _concatenate(tensors: Sequence[Tensor], axis: int) -> QuantizedWeight | None:
    """Join some weights along an axis without decoding them, or return None if that would cut through their blocks."""
    parts = [tensor for tensor in tensors if isinstance(tensor, QuantizedWeight)]
    if len(parts) < len(tensors) or len({(part.format, part._block_size, part.dtype) for part in parts}) > 1:
        return None
    for part in parts:
        is_whole = part.is_contiguous() and part.numel() == len(part.codes) * part._block_size
        if not is_whole or part.shape[axis:].numel() % part._block_size:
            return None
    first = parts[0]
    runs = first.shape[:axis].numel()
    codes = torch.cat([part.codes.view(runs, -1) for part in parts], 1).view(-1, first.codes.shape[1])
    scales = torch.cat([part.scales.view(runs, -1) for part in parts], 1).flatten()
    shape = torch.cat([part._geometry() for part in parts], axis).shape
    return QuantizedWeight.from_codes(codes, scales, first.format, shape, first.dtype)


def _refuse_change() -> NoReturn:
    raise InputError(
        "Quantised weights cannot be changed, as merging an adapter or applying one made with PiSSA or OLoRA would do. "
        "Give the unquantised model, without --quantization."
    )
