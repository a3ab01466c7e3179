"""The operations in which a parameter meets the tokens, and for each a rule that gives the factor of its gradient.

A model's layers differ without end, but they use their parameters in only a few ways. Every norm, scale, bias and state
parameter is broadcast over the tokens; a router is a linear map; experts are a grouped product. To put another way on
the fast path, add a rule to `RULES`. The probe checks it on every model.

A rule is called in the forward pass, with a `Use` and then the operation's own arguments. It returns a recipe, which is
carried out in the backward pass. The recipe's function must keep no activation, or checkpointing could not free it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rowsift_services.modeling.gradients.batch_layout import BatchLayout, NoRuleError
from rowsift_services.modeling.gradients.experts import Routed, Routing
from rowsift_services.modeling.gradients.factors import Dense, Factor, Lookup, Outer
from rowsift_services.modeling.precision import upcast

# An indexed table with up to this many entries along its first axis is given its whole gradient for each row.
_SMALL_TABLE = 4096


class FactorRecipe(NamedTuple):
    """How to make the factor of one use, once the gradient at its output is known."""

    # Is called with that gradient, and then with `held`.
    make_factor: Callable[..., Factor]
    # What to keep from the forward pass.
    held: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Use:
    """One operand of an operation that has just run. It is a parameter, or is computed from parameters alone."""

    operand: Tensor
    output: Tensor
    batch: BatchLayout

    def must_be(self, argument: object) -> None:
        """Refuse a use in which the operand has another part than the rule knows."""
        if self.operand is not argument:
            raise NoRuleError("the parameter is given as another argument than expected")


def linear(use: Use, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> FactorRecipe:
    """Give the rule for `input @ weight.T + bias`."""
    if use.operand is bias:
        return _broadcast(use)
    use.must_be(weight)
    return _outer(use, input, transposed=False)


def transposed_linear(use: Use, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> FactorRecipe:
    """Give the rule for `input @ weight + bias`."""
    if use.operand is bias:
        return _broadcast(use)
    use.must_be(weight)
    return _outer(use, input, transposed=True)


def embedding(
    use: Use, input: Tensor, weight: Tensor, padding_idx: int | None = None, *, scale: Tensor | float = 1, **_: object
) -> FactorRecipe:
    """Give the rule for looking up ids in a table, and multiplying the result by a constant `scale`."""
    use.must_be(weight)
    axis = use.batch.token_axis(use.output)
    layout = use.batch.layout(input.numel())
    padding_id = None if padding_idx is None else padding_idx % len(weight)

    def make_factor(gradient: Tensor, ids: Tensor) -> Factor:
        ids = axis.to_front(ids).flatten()
        gradient = axis.vectors(gradient)
        if padding_id is not None:
            # torch gives the padding token's row no gradient.
            gradient = gradient * (ids != padding_id)[:, None]
        return Lookup(ids, gradient * scale, layout)

    return FactorRecipe(make_factor, (input,))


def _outer(use: Use, inputs: Tensor, *, transposed: bool) -> FactorRecipe:
    if use.operand.ndim != 2 or inputs.shape[:-1] != use.output.shape[:-1]:
        raise NoRuleError("the product is not that of a matrix with each token")
    axis = use.batch.token_axis(use.output)
    layout = use.batch.layout(inputs.shape[:-1].numel())

    def make_factor(gradient: Tensor, inputs: Tensor) -> Factor:
        gradient = axis.vectors(gradient)
        inputs = axis.vectors(inputs)
        return Outer(inputs, gradient, layout, transposed=True) if transposed else Outer(gradient, inputs, layout)

    return FactorRecipe(make_factor, (inputs,))


def _broadcast(use: Use, slope: Callable[..., Tensor] | None = None, *held: Tensor) -> FactorRecipe:
    """Give the rule for an operand that is repeated over the tokens, and acts on the output entry by entry.

    `slope` gives the output's derivative by the operand, from `held`. With none, that is 1.
    """
    shape = use.operand.shape
    aligned_shape = (1,) * (use.output.ndim - len(shape)) + shape
    axis = use.batch.token_axis(use.output)
    if aligned_shape[axis.number] != 1:
        raise NoRuleError("the parameter differs from token to token")
    layout = use.batch.layout(use.output.shape[axis.number])
    sizes = enumerate(zip(aligned_shape, use.output.shape, strict=True))
    repeated_axes = [number for number, (own, whole) in sizes if own < whole and number != axis.number]

    def make_factor(gradient: Tensor, *held: Tensor) -> Factor:
        terms = gradient * slope(*held) if slope else gradient
        if repeated_axes:
            terms = terms.sum(repeated_axes, keepdim=True, dtype=torch.promote_types(terms.dtype, torch.float32))
        return Dense(layout.sum_by_row(axis.to_front(terms)).reshape(-1, *shape))

    return FactorRecipe(make_factor, held)


def _matrix_product(use: Use, first: Tensor, second: Tensor) -> FactorRecipe:
    """Give the rule for `inputs @ weight`, or for `weight @ inputs` with inputs that are [lines, width, tokens]."""
    if use.operand is second or second.ndim != 3:
        return transposed_linear(use, first, second)
    make_factor, held = _outer(replace(use, output=use.output.mT), second.mT, transposed=False)
    return FactorRecipe(lambda gradient, inputs: make_factor(gradient.mT, inputs), held)


def _add(use: Use, _first: Tensor, _second: Tensor) -> FactorRecipe:
    return _broadcast(use)


def _expand(use: Use, values: Tensor, *_sizes: object) -> FactorRecipe:
    use.must_be(values)
    return _broadcast(use)


def _multiply(use: Use, first: Tensor, second: Tensor) -> FactorRecipe:
    return _broadcast(use, lambda other: other, second if use.operand is first else first)


def _layer_norm(
    use: Use,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> FactorRecipe:
    if use.operand is bias:
        return _broadcast(use)
    use.must_be(weight)
    return _broadcast(use, lambda inputs: nn.functional.layer_norm(inputs, normalized_shape, eps=eps), input)


def _rms_norm(
    use: Use, input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> FactorRecipe:
    use.must_be(weight)
    return _broadcast(use, lambda inputs: nn.functional.rms_norm(inputs, normalized_shape, eps=eps), input)


def _index(use: Use, table: Tensor, ids: Tensor) -> FactorRecipe:
    """Give the rule for `table[ids]`, which is how experts get their biases and scales."""
    use.must_be(table)
    if not isinstance(ids, Tensor) or ids.dtype == torch.bool or table.ndim > 2:
        raise NoRuleError("the parameter is not indexed as a table")
    if len(table) > _SMALL_TABLE:
        return embedding(use, ids, table)
    shape = table.shape
    axis = use.batch.token_axis(ids)
    layout = use.batch.layout(ids.numel())

    def make_factor(gradient: Tensor, ids: Tensor) -> Factor:
        ids = axis.to_front(ids).reshape(-1, 1)
        one_hot = (ids == torch.arange(shape[0], device=ids.device)).to(gradient.dtype)
        outer = Outer(one_hot, axis.to_front(gradient).reshape(len(ids), -1), layout)
        return Dense(outer.form(slice(None), shape).reshape(-1, *shape))

    return FactorRecipe(make_factor, (ids,))


def _convolve(
    use: Use,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | tuple[int] = 1,
    padding: int | tuple[int] = 0,
    dilation: int | tuple[int] = 1,
    groups: int = 1,
) -> FactorRecipe:
    """Give the rule for a convolution over [lines, channels, tokens] in which each channel has a filter of its own."""
    stride, padding, dilation = (size if isinstance(size, int) else size[0] for size in (stride, padding, dilation))
    is_depthwise = stride == 1 and groups == input.shape[1] == len(weight)
    if not is_depthwise or use.batch.token_axis(use.output).number != 0:
        raise NoRuleError("the convolution mixes channels or rows")
    layout = use.batch.layout(len(input))
    if use.operand is bias:
        return FactorRecipe(lambda gradient: Dense(layout.sum_by_row(upcast(gradient).sum(-1))))
    use.must_be(weight)
    shifts = range(0, dilation * weight.shape[-1], dilation)

    def make_factor(gradient: Tensor, inputs: Tensor) -> Factor:
        gradient = upcast(gradient)
        padded = nn.functional.pad(upcast(inputs), (padding, padding))
        by_tap = [torch.linalg.vecdot(gradient, padded.narrow(-1, shift, gradient.shape[-1])) for shift in shifts]
        return Dense(layout.sum_by_row(torch.stack(by_tap, -1)[:, :, None]))

    return FactorRecipe(make_factor, (input,))


def _grouped_product(use: Use, inputs: Tensor, weights: Tensor, *_offsets: object, **_options: object) -> FactorRecipe:
    """Give the rule for visits that are sorted by expert, [visits, m], times their experts, [experts, m, n]."""
    use.must_be(weights)
    routing = use.batch.token_axis(use.output).routing
    if routing is None:
        raise NoRuleError("the grouped product is outside a layer of experts")
    return FactorRecipe(lambda gradient, inputs: Routed(inputs, gradient, routing), (inputs,))


def _batched_product(use: Use, inputs: Tensor, weights: Tensor) -> FactorRecipe:
    """Give the rule for experts that are each given every token, [experts, tokens, m], as Llama 4's are."""
    use.must_be(weights)
    expert_count, token_count, _ = inputs.shape
    choices = torch.arange(expert_count, device=inputs.device).expand(token_count, -1)
    routing = Routing.from_choices(choices, expert_count, use.batch.layout(choices.numel()), stable=True)
    return FactorRecipe(
        lambda gradient, inputs: Routed(inputs.flatten(0, 1), gradient.flatten(0, 1), routing), (inputs,)
    )


# By the name of torch's function or method.
RULES: dict[str, Callable[..., FactorRecipe]] = {
    "linear": linear,
    "matmul": _matrix_product,
    "embedding": embedding,
    "add": _add,
    "add_": _add,
    "expand": _expand,
    "mul": _multiply,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "__getitem__": _index,
    "conv1d": _convolve,
    "_grouped_mm": _grouped_product,
    "grouped_mm_fallback": _grouped_product,
    "bmm": _batched_product,
}
