"""Adds up the memory of the tensors on the meta device, and notes where the host would wait for a GPU."""

import collections
import gc
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.counting import stand_ins
from benchmarks.counting.shape_cache import ShapeCache
from benchmarks.counting.values import Values, aten, meta_tensors, tensors_in

# These give the host a value, or give a result whose shape depends on the values.
_READERS = (
    aten._local_scalar_dense,
    aten.equal,
    aten.allclose,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
)
# Frames in these folders are never the cause of a wait.
_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class MemoryCounter(TorchDispatchMode):
    """Sees every operator. Only tensors that are made within it are counted, so the model must be built there too."""

    def __init__(self, device_type: str = "meta") -> None:
        """Another `device_type` serves to check the counts against a real device."""
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        # The line of code that last raised the peak.
        self.peak_place = ""
        # How often the host would have waited for the GPU, by line of code.
        self.waits: collections.Counter[str] = collections.Counter()
        self._device_type = device_type
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._values = Values()
        self._shapes = ShapeCache()

    def reset(self) -> None:
        """Start a new peak from what is alive now, and forget the waits."""
        gc.collect()
        self.peak_bytes = self.live_bytes
        self.waits.clear()

    def __torch_dispatch__(
        self, operator: torch._ops.OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if any(hasattr(tensor_type, "__tensor_flatten__") for tensor_type in types):
            # A wrapper, such as a quantised weight, turns this into operators on plain tensors, which come back here.
            return NotImplemented
        kwargs = kwargs or {}
        if _reads_values(operator, args, kwargs) and meta_tensors((args, kwargs)):
            self.waits[_calling_place()] += 1
            results = self._run_on_values(operator, args, kwargs)
        else:
            results = self._shapes.run(operator, args, kwargs)
            self._values.follow(operator, args, kwargs, results)
            if _waits_for_upload(operator, args, kwargs) and meta_tensors(results):
                self.waits[_calling_place()] += 1
        for result in tensors_in(results):
            if result.device.type == self._device_type:
                self._count(result.untyped_storage())
        return results

    def _run_on_values(self, operator: torch._ops.OpOverload, args: tuple, kwargs: dict) -> object:
        """Run an operator that the meta device cannot, and put its results where a GPU would have them."""
        if operator is aten._to_copy.default:
            values = self._values.of(args[0])
            is_placeholder = values.numel() > 1 and not any(values.stride())
            return values if is_placeholder else values.to(kwargs.get("dtype") or values.dtype, copy=True)
        are_known = self._values.are_known(args, kwargs)
        if operator.overloadpacket in (aten.equal, aten.allclose) and not are_known:
            return True
        values = self._values.run_on_cpu(operator, args, kwargs)
        if operator is aten.copy_.default:
            return values
        results = tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), values)
        if are_known and meta_tensors(results):
            self._values.remember(meta_tensors(results), tree_leaves(values))
        return results

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage in self._counted:
            return
        self._counted.add(storage)
        self.live_bytes += storage.nbytes()
        weakref.finalize(storage, self._release, storage.nbytes())
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            self.peak_place = _calling_place()

    def _release(self, size: int) -> None:
        self.live_bytes -= size


@contextmanager
def counting() -> Iterator[MemoryCounter]:
    """Make the meta device act as a GPU within the block, and count what is done on it."""
    with stand_ins.installed(), MemoryCounter() as counter:
        yield counter


def _reads_values(operator: torch._ops.OpOverload, args: tuple, kwargs: dict) -> bool:
    """Return whether an operator needs its arguments' values on the host."""
    if operator is aten._to_copy.default:
        return kwargs.get("device") == torch.device("cpu")
    if operator is aten.copy_.default:
        return args[0].is_cpu
    if operator is aten.index.Tensor:
        return _has_mask(args[1])
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return operator.overloadpacket in _READERS


def _waits_for_upload(operator: torch._ops.OpOverload, args: tuple, kwargs: dict) -> bool:
    """Return whether an operator that the meta device can run would still make the host wait for a GPU."""
    if operator is aten._to_copy.default:
        return args[0].is_cpu and not kwargs.get("non_blocking")
    if operator is aten.copy_.default:
        return args[1].is_cpu and args[1].ndim > 0 and not any(args[2:])
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return _has_mask(args[1]) or any(index is not None and index.is_cpu for index in args[1])
    return operator is aten.segment_reduce.default and not kwargs.get("unsafe")


def _has_mask(indices: list[Tensor | None]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _calling_place() -> str:
    """Return the file and line that called the running operator."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
