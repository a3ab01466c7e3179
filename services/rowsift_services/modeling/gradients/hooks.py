"""Collects the factors of each row's gradient while autograd runs one backward pass over a whole batch.

The weights stay frozen, so autograd computes no gradient for them, and only carries the loss's gradient back through
the layers' outputs. A forward hook puts a *tap* on each layer's output: a step that changes nothing, but that keeps the
layer's input and receives the gradient at its output. Those two are all that the layer's rule in `layers.py` needs. A
parameter's factors are handed on as soon as they are complete, so that they can be freed while the pass goes on.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from rowsift.errors import RowsiftError
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.gradients import layers
from rowsift_services.modeling.gradients.factors import Dense, Factor, TokenLayout
from rowsift_services.modeling.gradients.layers import LayerParameters
from rowsift_services.modeling.gradients.loss_gradient import LossGradient
from rowsift_services.modeling.model import LanguageModel

# Is called with a parameter's name, the factors of each of its uses in the network, and the rows' scales.
FactorsCallback = Callable[[str, list[Factor], Tensor], None]
# Is called with the inputs that a tap has kept, and the gradient at its output.
TapCallback = Callable[[Sequence[Tensor], Tensor], None]


class _Tap(torch.autograd.Function):
    """Passes a layer's output on as it is, and in the backward pass reports the gradient there.

    The layer's inputs are kept as autograd's saved tensors. Activation checkpointing can drop and recompute those,
    whereas a tensor in a closure would stay in memory for the whole pass.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, output: Tensor, _anchor: Tensor, on_gradient: TapCallback, *inputs: Tensor) -> Tensor:
        ctx.on_gradient = on_gradient  # type: ignore[attr-defined]
        ctx.save_for_backward(*inputs)
        # Autograd forbids changing a function's output in place if it is a view, and models do.
        return output.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = output_gradients
        inputs = ctx.saved_tensors  # type: ignore[attr-defined]
        ctx.on_gradient(inputs, gradient)  # type: ignore[attr-defined]
        return gradient, None, None, *[None] * len(inputs)


class FactorHooks:
    """The hooks of one forward and backward pass.

    With `probing`, a layer whose rule fails or whose shapes are unexpected is passed over. Its parameter's factors then
    do not add up to its gradient, which is how the probe learns not to trust them.
    """

    def __init__(
        self,
        model: LanguageModel,
        layer_parameters: Mapping[nn.Module, LayerParameters],
        batch: Batch,
        on_factors: FactorsCallback,
        *,
        probing: bool = False,
    ) -> None:
        self._layer_parameters = layer_parameters
        self._batch = batch
        self._on_factors = on_factors
        self._probing = probing
        self._head_modules = set(model.head.modules())
        # With every weight frozen, a layer's output gets a gradient only if it depends on something that needs one.
        # Every tap depends on this zero, so a backward pass to it goes through them all.
        self._anchor = torch.zeros((), device=model.device, requires_grad=True)
        # By parameter: how many of its uses still wait for their gradient, and the factors of those that have it.
        self._uses_waiting: Counter[str] = Counter()
        self._uses_done: dict[str, list[Factor]] = {}
        self._row_scales = torch.empty(0)
        self._is_going_back = False

    def run(self, forward: Callable[[], LossGradient], parameters: Sequence[Tensor] = ()) -> None:
        """Run both passes with the hooks in place. Autograd also differentiates any unfrozen `parameters`."""
        with ExitStack() as hooks, torch.enable_grad():
            for module in self._layer_parameters:
                hooks.enter_context(module.register_forward_hook(self._on_output))
            self._backward(forward(), parameters)
        # These parameters have a use that the loss does not depend on, and whose gradient therefore never came.
        for name, uses in self._uses_done.items():
            self._on_factors(name, uses, self._row_scales)

    def _backward(self, start: LossGradient, parameters: Sequence[Tensor]) -> None:
        self._row_scales = start.row_scales
        self._is_going_back = True
        start.backward([self._anchor, *parameters])

    def _tap(self, output: Tensor, inputs: Sequence[Tensor], on_gradient: TapCallback) -> Tensor:
        """Return a layer's output, such that the backward pass calls `on_gradient` before it enters the layer."""
        return _Tap.apply(output, self._anchor, on_gradient, *(tensor.detach() for tensor in inputs))

    def _on_output(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        layout = self._token_layout(module, inputs, output)
        if layout is None and self._probing:
            return output
        if layout is None:
            # The probe found that such a call adds nothing, as when DoRA runs a layer only to measure its weight.
            return self._tap(output, [], partial(_refuse_gradient, module))
        # A checkpointed block runs again in the backward pass. It must save the same tensors, but is no further use.
        if not self._is_going_back:
            self._uses_waiting.update(self._layer_parameters[module].values())
        return self._tap(output, inputs[:1], partial(self._on_gradient, module, layout))

    def _on_gradient(self, module: nn.Module, layout: TokenLayout, kept: Sequence[Tensor], gradient: Tensor) -> None:
        (layer_input,) = kept
        output_gradients = gradient.flatten(0, -2)
        weight_rule = layers.rule_for(module)
        assert weight_rule
        for role, name in self._layer_parameters[module].items():
            uses = self._uses_done.setdefault(name, [])
            with suppress_rule_errors() if self._probing else nullcontext():
                if role == "weight":
                    inputs = layer_input.reshape(len(output_gradients), -1)
                    uses.append(weight_rule(module, inputs, output_gradients, layout))
                else:
                    # A bias is added to every token's output, so its gradient is the sum of theirs.
                    uses.append(Dense(layout.sum_by_row(output_gradients)))
            self._uses_waiting[name] -= 1
            if not self._uses_waiting[name]:
                self._on_factors(name, self._uses_done.pop(name), self._row_scales)

    def _token_layout(self, module: nn.Module, inputs: tuple[object, ...], output: object) -> TokenLayout | None:
        """Return how the tokens of one call of a layer divide into rows, or None if its shapes do not show that."""
        if not (inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor) and output.ndim >= 3):
            return None
        token_shape = output.shape[:-1]
        if inputs[0].shape[: len(token_shape)] != token_shape:
            return None
        batch = self._batch
        tokens = token_shape.numel()

        if module in self._head_modules:
            counts = batch.outputs_per_row
            return TokenLayout(counts, output.device) if tokens == sum(counts) else None
        if batch.packing:
            if output.shape[:2] != batch.ids.shape:
                return None
            # A layer that acts on each attention head, such as a query's norm, has several vectors for each token.
            vectors_per_token = tokens // batch.ids.numel()
            return TokenLayout([vectors_per_token * count for count in batch.packing.tokens_per_row], output.device)
        if len(output) != len(batch.ids):
            return None
        tokens_per_line = tokens // len(batch.ids)
        counts = [tokens_per_line * len(row) for row in batch.inputs]
        line_lengths = [len(sequence.ids) for row in batch.inputs for sequence in row]
        return TokenLayout(counts, output.device, line_lengths if token_shape == batch.ids.shape else None)


@contextmanager
def suppress_rule_errors() -> Iterator[None]:
    """Suppress the error of a rule that does not suit its layer. A stopped job or a lack of memory is not one."""
    try:
        yield
    except (RowsiftError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # On a CPU, torch reports a lack of memory as a plain RuntimeError.
        if "allocate memory" in str(error):
            raise


def _refuse_gradient(module: nn.Module, _inputs: Sequence[Tensor], _gradient: Tensor) -> None:
    raise AssertionError(f"{type(module).__name__} changed the shape of its input")
