"""Carries a factor back from a value that a model computes from its parameters alone, to those parameters.

A layer may use `1 + weight`, `-exp(A_log)`, a transpose, or an adapter's `W + B @ A`. The rule for the operation then
gives the gradient of that value. A *pull-back* is one step of the chain rule on it, for all the rows at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, TypeAlias

import torch
from torch import Tensor

from rowsift_services.modeling.gradients import products
from rowsift_services.modeling.gradients.batch_layout import NoRuleError
from rowsift_services.modeling.gradients.experts import Routed
from rowsift_services.modeling.gradients.factors import Dense, Factor, Outer
from rowsift_services.modeling.precision import upcast

# These return their first argument's values as they are.
COPIES = frozenset({"bfloat16", "clone", "contiguous", "double", "float", "half", "to", "type", "type_as"})
# Any step is differentiated by autograd if its operands have at most this many entries. They are kept until then.
_SMALL_OPERAND = 1 << 20
_EXPERTS, _LEFT, _RIGHT = range(3)


@dataclass(frozen=True)
class _Permuted:
    """A stack's factor while the experts are not its first axis, as on the way back to an adapter's second matrix."""

    routed: Routed
    # For each axis, which of the routed factor's it is.
    axes: tuple[int, ...]


Pulled: TypeAlias = Factor | _Permuted
PullBack: TypeAlias = Callable[[Pulled], Pulled]


def for_step(
    name: str, function: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, object], position: int
) -> PullBack:
    """Return the pull-back from the result of `function(*args, **kwargs)` to its argument at a position."""
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    is_plain_sum = name == "add" and not kwargs and len({tensor.shape for tensor in tensors}) == 1
    if name in COPIES or is_plain_sum:
        return unchanged
    for_matrix = _for_matrix(name, args, kwargs, position)
    if any(tensor.numel() > _SMALL_OPERAND for tensor in tensors):
        return for_matrix
    constants = [argument.detach() if isinstance(argument, Tensor) else argument for argument in args]
    by_autograd = partial(_by_autograd, partial(function, **kwargs), constants, position)
    return lambda factor: by_autograd(factor) if isinstance(factor, Dense) else for_matrix(factor)


def unchanged(factor: Pulled) -> Pulled:
    """Return the factor as it is."""
    return factor


def at_parameter(factor: Pulled) -> Factor:
    """Return a factor that has come all the way back."""
    return _refuse(factor) if isinstance(factor, _Permuted) else factor


def _by_autograd(function: Callable[..., Tensor], args: list[object], position: int, factor: Dense) -> Dense:
    """Run a step again, in at least float32, and send every row's gradient back through it together."""
    args = [upcast(part) if isinstance(part, Tensor) and part.is_floating_point() else part for part in args]
    operand = args[position]
    assert isinstance(operand, Tensor)
    args[position] = operand = operand.detach().requires_grad_()
    with torch.enable_grad():
        result = function(*args)
    (values,) = torch.autograd.grad(result, operand, factor.values.to(result.dtype), is_grads_batched=True)
    return Dense(values)


def _for_matrix(name: str, args: Sequence[object], kwargs: Mapping[str, object], position: int) -> PullBack:
    """Return the pull-back for gradients that are kept as factors, which is known for only a few steps."""
    match name, args:
        case "T" | "t" | "mT", [Tensor() as matrix]:
            return partial(_permute, [*range(matrix.ndim - 2), -1, -2])
        case "transpose", [Tensor() as matrix, int(first), int(second)]:
            order = list(range(matrix.ndim))
            order[first], order[second] = second, first
            return partial(_permute, order)
        case "permute", [Tensor(), int(first), int(second), int(third)]:
            return partial(_permute, [first, second, third])
        case "reshape" | "view", [Tensor() as matrix, *_] if matrix.ndim == 2:
            return partial(_merge_experts, matrix.shape)
        case "mul", [Tensor(), int(scale) | float(scale)]:
            return partial(_scale, scale)
        case "matmul", [Tensor() as first, Tensor() as second]:
            return partial(_through_product, position == 0, (second if position == 0 else first).detach(), 1)
        case "baddbmm", [Tensor(), Tensor() as first, Tensor() as second] if set(kwargs) <= {"alpha"}:
            alpha = kwargs.get("alpha", 1)
            assert isinstance(alpha, int | float)
            other = second if position == 1 else first
            return partial(_through_product, position == 1, other.detach(), alpha) if position else unchanged
    return _refuse


def _permute(order: list[int], factor: Pulled) -> Pulled:
    """Undo a step whose result has, as its axes, those of its operand in some order."""
    order = [axis % len(order) for axis in order]
    if order == sorted(order):
        return factor
    if isinstance(factor, Outer):
        return Outer(factor.right, factor.left, factor.layout, not factor.transposed)
    stack = _as_permuted(factor)
    routed = stack.routed
    axes = tuple(stack.axes[order.index(axis)] for axis in range(3))
    if axes == (_EXPERTS, _RIGHT, _LEFT):
        return Routed(routed.right, routed.left, routed.routing)
    return routed if axes == (_EXPERTS, _LEFT, _RIGHT) else _Permuted(routed, axes)


def _merge_experts(shape: torch.Size, factor: Pulled) -> Outer:
    """Undo the reshaping of a matrix into a stack, which is how peft stores the experts' adapters.

    One side of the matrix runs over both the experts and the adapter's rank. A visit's vector for that side is zero but
    for its own expert's entries.
    """
    stack = _as_permuted(factor)
    routing = stack.routed.routing
    experts = routing.in_token_order(routing.experts)
    one_hot = experts[:, None] == torch.arange(routing.expert_count, device=experts.device)
    by_axis = (one_hot, routing.in_token_order(stack.routed.left), routing.in_token_order(stack.routed.right))
    first, middle, last = (by_axis[axis] for axis in stack.axes)
    if last.shape[1] == shape[1] and last is not one_hot:
        return Outer((first[:, :, None] * middle[:, None]).flatten(1), last, routing.layout)
    if first.shape[1] == shape[0] and first is not one_hot:
        return Outer(first, (middle[:, :, None] * last[:, None]).flatten(1), routing.layout)
    return _refuse(factor)


def _scale(scale: float, factor: Pulled) -> Pulled:
    return replace(factor, right=factor.right * scale) if isinstance(factor, Outer | Routed) else _refuse(factor)


def _through_product(to_first: bool, other: Tensor, scale: float, factor: Pulled) -> Pulled:
    """Undo `scale * first @ second`, given the `other` matrix: G becomes G second^T, or first^T G."""
    if not isinstance(factor, Outer | Routed):
        return _refuse(factor)
    vectors = factor.right if to_first else factor.left
    matrix = (other.mT if to_first else other).to(vectors.dtype)
    if isinstance(factor, Routed):
        vectors = scale * products.multiply_groups(vectors, matrix, factor.routing.expert_ends)
    else:
        vectors = scale * (vectors @ matrix)
    return replace(factor, right=vectors) if to_first else replace(factor, left=vectors)


def _as_permuted(factor: Pulled) -> _Permuted:
    if isinstance(factor, Routed):
        return _Permuted(factor, (_EXPERTS, _LEFT, _RIGHT))
    return factor if isinstance(factor, _Permuted) else _refuse(factor)


def _refuse(factor: Pulled) -> NoReturn:
    raise NoRuleError(f"a factor of kind {type(factor).__name__} cannot be carried back to its parameter")
