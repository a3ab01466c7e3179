"""Values for tensors on the meta device, for the places where code reads them.

Small tensors that follow from the host's values alone, such as token ids, positions and masks, have their true values,
which are computed on the CPU alongside. Whatever depends on a weight is made up, so that checks on it pass.
"""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# A tensor with more entries has no true values, and its made-up ones are all equal, so that they take no memory.
_MAX_ENTRIES = 1 << 20
_MAX_RANDOM_ENTRIES = 1 << 24
# An operator that only allocates gives no values.
_ALLOCATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


def tensors_in(tree: object) -> list[Tensor]:
    """Return the tensors among some nested values. torch's `tree_leaves` is too slow for every operator."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [tensor for branch in tree for tensor in tensors_in(branch)] if isinstance(tree, list | tuple) else []


def meta_tensors(tree: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.is_meta]


class Values:
    """Keeps a CPU storage beside each meta storage whose values are known. Views thus need no work of their own."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = weakref.WeakKeyDictionary()
        self._random = torch.Generator().manual_seed(0)

    def follow(self, operator: torch._ops.OpOverload, args: tuple, kwargs: dict, results: object) -> None:
        """Work out the values of the results of an operator that has just run on the meta device, if they are known."""
        if operator.is_view or operator.overloadpacket in _ALLOCATORS or not (outputs := meta_tensors(results)):
            return
        is_small = all(_entries(output) <= _MAX_ENTRIES for output in outputs)
        if is_small and self.are_known(args, kwargs):
            self.remember(outputs, tree_leaves(self.run_on_cpu(operator, args, kwargs)))
        elif operator.overloadpacket is aten.all:
            # Code asks whether all of a result is finite, and whether any of it is wrong.
            self.remember(outputs, [torch.tensor(True)])
        elif is_small and all(output.dtype == torch.bool for output in outputs):
            # A comparison is made as if on zeros, which are finite and within any tolerance.
            self.remember(outputs, tree_leaves(self.run_on_cpu(operator, args, kwargs, random=False)))
        else:
            for output in outputs:
                self._known.pop(output.untyped_storage(), None)

    def are_known(self, *arguments: object) -> bool:
        """Return whether every meta tensor among some arguments has its true values."""
        return all(tensor.untyped_storage() in self._known for tensor in meta_tensors(arguments))

    def run_on_cpu(self, operator: Callable, args: tuple, kwargs: dict, *, random: bool = True) -> object:
        """Run an operator with the values of its meta tensors in their place."""
        args, kwargs = tree_map_only(Tensor, partial(self.of, random=random), (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        return operator(*args, **kwargs)

    def remember(self, tensors: list[Tensor], values: list[Tensor]) -> None:
        """Give some meta tensors values."""
        for tensor, value in zip(tensors, values, strict=True):
            storage = tensor.untyped_storage()
            if storage not in self._known:
                self._known[storage] = torch.UntypedStorage(storage.nbytes())
            own = self.of(tensor)
            # An operator that works in place has written there already.
            if own.data_ptr() != value.data_ptr():
                own.copy_(value)

    def of(self, tensor: Tensor, *, random: bool = True) -> Tensor:
        """Return a tensor's values on the CPU: the true ones if they are known, and otherwise made-up ones."""
        if not tensor.is_meta:
            return tensor
        storage = self._known.get(tensor.untyped_storage())
        if storage is not None:
            view = torch.empty(0, dtype=tensor.dtype)
            return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        # A single number is a loss or an error, which may be 0. Features must vary, or they could not be whitened.
        if random and tensor.is_floating_point() and tensor.ndim and tensor.numel() <= _MAX_RANDOM_ENTRIES:
            return torch.rand(tensor.shape, generator=self._random, dtype=tensor.dtype)
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _entries(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
