"""Remembers the shapes of operators' results. torch works many out in Python, and a model's layers all ask the same."""

from collections.abc import Hashable

import torch
from torch import Tensor


class ShapeCache:
    """Runs an operator on the meta device once for each set of argument shapes."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def run(self, operator: torch._ops.OpOverload, args: tuple, kwargs: dict) -> object:
        """Return an operator's results. Only one that gives a single meta tensor is remembered."""
        if operator.is_view or torch.Tag.inplace_view in operator.tags or "out" in kwargs:
            return operator(*args, **kwargs)
        key = (operator, _describe(args), _describe(list(kwargs.items())))
        if key in self._results:
            if operator._schema.is_mutable:
                return args[0]
            shape, strides, dtype = self._results[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = operator(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and _is_plain_result(operator, args, result):
            self._results[key] = (result.shape, result.stride(), result.dtype)
        return result


def _is_plain_result(operator: torch._ops.OpOverload, args: tuple, result: Tensor) -> bool:
    """Return whether a result is the changed first argument, or else has memory that is all its own."""
    if operator._schema.is_mutable:
        return result is args[0]
    # Some operators, such as `_unsafe_view`, share their argument's memory without saying so.
    storages = (argument.untyped_storage() for argument in args if isinstance(argument, Tensor))
    return all(storage is not result.untyped_storage() for storage in storages)


def _describe(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return (argument.shape, argument.stride(), argument.dtype, argument.is_meta)
    if isinstance(argument, list | tuple):
        return tuple(map(_describe, argument))
    # 1 and 1.0 are equal, and yet give results of different types.
    return (type(argument), argument)
