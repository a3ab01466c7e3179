"""Divides the dot product of a row's gradient with a direction among the row's target tokens, all in one pass.

A token's part is the rate at which its loss changes as the parameters move along the direction. Such a rate of change
is called a *tangent*, and can be carried forwards through the model beside the states.

torch's forward mode would do that, but has no rule for many layers, such as grouped experts. So it is done with
backward passes. A backward pass turns a gradient u at an output into J^T u at the inputs, which is linear in u. The
derivative of dot(J^T u, the inputs' tangents) by u is therefore the output's tangent.

That is done for one block at a time, after which the graph is cut. So only one block's activations and gradients exist
at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from rowsift_services.modeling.gradients.hooks import suppress_rule_errors
from rowsift_services.modeling.gradients.loss_gradient import LossGradient
from rowsift_services.modeling.gradients.unfreezing import unfrozen
from rowsift_services.modeling.library_internals import transformer_blocks
from rowsift_services.modeling.model import LanguageModel

# By how much a tangent may fail its check, as a share of the terms in that check. The first allows for TF32.
_TOLERANCE = 0.01
_BFLOAT16_TOLERANCE = 0.15


def by_tangents(
    model: LanguageModel,
    parameters: Mapping[str, nn.Parameter],
    direction: Mapping[str, Tensor],
    forward: Callable[[], LossGradient],
) -> Tensor | None:
    """Return each target's part, [targets] in float64, for the one row that `forward` runs.

    The result is None if some layer's backward pass cannot itself be differentiated, as with hand-written kernels.
    """
    tolerance = _BFLOAT16_TOLERANCE if model.network.dtype == torch.bfloat16 else _TOLERANCE
    with suppress_rule_errors(), ExitStack() as stack, torch.enable_grad():
        stack.enter_context(_without_checkpointing(model))
        tensors = stack.enter_context(unfrozen(parameters.values()))
        tangents = _Tangents(tensors, [direction[name] for name in parameters], tolerance)
        for block in transformer_blocks(model.unwrapped):
            stack.enter_context(block.register_forward_hook(tangents.cut_after_block))
        with _TwiceDifferentiableAttention():
            start = forward()
        parts = _sum_lines(tangents.of(start.output) * start.gradient) * start.row_scales
        # The meta device, on which memory is counted, has no values to check.
        if parts.is_meta or all(tangents.checks):
            return parts
    return None


@contextmanager
def _without_checkpointing(model: LanguageModel) -> Iterator[None]:
    """Turn activation checkpointing off. Here it would save nothing, and only run each block again."""
    was_on, model.checkpointing = model.checkpointing, False
    try:
        yield
    finally:
        model.checkpointing = was_on


class _TwiceDifferentiableAttention(TorchFunctionMode):
    """Gives fused attention, which has no second derivative, the derivatives of the unfused kernel.

    The values stay those of the fused kernel. The two round differently, and in bfloat16 that is enough to send a token
    to another expert than the one with which the row was scored.
    """

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        _types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Tensor:
        call = partial(function, *args, **kwargs or {})
        if function is not nn.functional.scaled_dot_product_attention:
            return call()
        fused = call().detach()
        with sdpa_kernel(SDPBackend.MATH):
            unfused = call()
        return fused + (unfused - unfused.detach())


class _Tangents:
    """The tangents of the leaves of one forward pass: the parameters, and the places where its graph was cut."""

    def __init__(self, leaves: Sequence[Tensor], tangents: Sequence[Tensor], tolerance: float) -> None:
        self._leaves = list(leaves)
        self._tangents = list(tangents)
        self._tolerance = tolerance
        # Whether each tangent was found to be right.
        self.checks: list[Tensor] = []

    def cut_after_block(self, _block: nn.Module, _inputs: object, output: object) -> object:
        """Cut the graph at a block's hidden states. Anything else that blocks pass on keeps its graph."""
        if isinstance(output, Tensor):
            return self._cut(output)
        if type(output) is tuple and isinstance(output[0], Tensor):
            return self._cut(output[0]), *output[1:]
        return output

    def of(self, output: Tensor) -> Tensor:
        """Return the tangent of a tensor that was computed from the leaves."""
        if not output.requires_grad:
            return torch.zeros_like(output)
        # Any values give the same tangent. Random ones make the check below sharp.
        output_gradient = torch.randn_like(output, requires_grad=True)
        gradients = torch.autograd.grad(output, self._leaves, output_gradient, create_graph=True, allow_unused=True)
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        leaf_gradients = [gradients[index] for index in used]
        leaf_tangents = [self._tangents[index].to(gradients[index].dtype) for index in used]
        (tangent,) = torch.autograd.grad(leaf_gradients, output_gradient, leaf_tangents)
        self._check([-output_gradient, *leaf_gradients], [tangent, *leaf_tangents])
        return tangent

    def _cut(self, states: Tensor) -> Tensor:
        """Return the same states as a new leaf, so that the graph which led to them is freed."""
        if not states.requires_grad:
            return states
        self._tangents.append(self.of(states))
        # This leaf takes no memory, and the sum can be changed in place, which a leaf cannot.
        zeros = states.new_zeros(()).expand_as(states).requires_grad_()
        self._leaves.append(zeros)
        return states.detach() + zeros

    @torch.no_grad()
    def _check(self, gradients: Sequence[Tensor], tangents: Sequence[Tensor]) -> None:
        """Check that the dot products of some gradients and tangents add up to zero.

        dot(u, the output's tangent) must equal dot(J^T u, the leaves' tangents). A layer whose backward pass cannot be
        differentiated often raises no error, and is then missing from the first.
        """
        sums = []
        norms = []
        for gradient, tangent in zip(gradients, tangents, strict=True):
            terms = gradient * tangent
            sums.append(_sum_lines(terms).sum())
            norms.append(torch.linalg.vector_norm(terms).double())
        size_of_terms = torch.linalg.vector_norm(torch.stack(norms))
        self.checks.append(torch.stack(sums).sum().abs() <= self._tolerance * size_of_terms)


def _sum_lines(values: Tensor) -> Tensor:
    """Return the sums along the last axis in float64, without a wider copy of the values on a GPU."""
    return values.sum(-1, dtype=torch.promote_types(values.dtype, torch.float32)).double()
