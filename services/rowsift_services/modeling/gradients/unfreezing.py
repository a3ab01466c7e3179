"""Lets plain autograd differentiate a frozen model's parameters, without ever holding all their gradients."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn


@contextmanager
def unfrozen(parameters: Iterable[nn.Parameter]) -> Iterator[list[Tensor]]:
    """Let autograd differentiate some frozen parameters within the block."""
    tensors: list[Tensor] = [parameter.requires_grad_(True) for parameter in parameters]
    try:
        yield tensors
    finally:
        for tensor in tensors:
            tensor.requires_grad_(False)


@contextmanager
def streaming_gradients(
    parameters: Mapping[str, nn.Parameter], on_gradient: Callable[[str, Tensor], None]
) -> Iterator[list[Tensor]]:
    """Unfreeze some parameters, and make a backward pass to them hand each gradient on as soon as it is complete.

    The gradient is then dropped, so the pass holds about one parameter's at a time. `on_gradient` is not called for a
    parameter that the loss does not depend on.
    """

    def hand_on(name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            on_gradient(name, gradient)

    with unfrozen(parameters.values()) as tensors, ExitStack() as hooks:
        for name, parameter in parameters.items():
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(hand_on, name)))
        yield tensors
