"""Collects the factors of each row's gradient while autograd runs one backward pass over a whole batch.

The weights stay frozen, so autograd computes no gradient for them, and only carries the loss's gradient back through
the layers' outputs. Wherever a parameter is used, a *tap* is put on the output: a step that changes nothing, but that
keeps the input and receives the gradient at the output. Those two are all that a rule in `operations.py` needs. A
parameter's factors are handed on as soon as they are complete, so that they can be freed while the pass goes on.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge

from rowsift.errors import RowsiftError
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.gradients import factors, layers
from rowsift_services.modeling.gradients.batch_layout import BatchLayout, NoRuleError
from rowsift_services.modeling.gradients.factors import Factor
from rowsift_services.modeling.gradients.layers import Layers
from rowsift_services.modeling.gradients.loss_gradient import LossGradient
from rowsift_services.modeling.gradients.operations import FactorRecipe, Use
from rowsift_services.modeling.gradients.tracking import ParameterOrigin, Tracker
from rowsift_services.modeling.model import LanguageModel

# Is called with a parameter's name, the factors of each of its uses in the network, and the rows' scales.
FactorsCallback = Callable[[str, list[Factor], Tensor], None]
# Is called with the gradient at a tap's output, and then with the inputs that the tap has kept.
TapCallback = Callable[..., None]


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
        ctx.on_gradient(gradient, *inputs)  # type: ignore[attr-defined]
        return gradient, None, None, *[None] * len(inputs)


class FactorHooks:
    """The hooks of one forward and backward pass.

    With `probing`, a parameter with a use that no rule suits is handed on with no factors, which is how the probe
    learns not to trust it. Otherwise such a use is an error.
    """

    def __init__(
        self, model: LanguageModel, watched: Layers, batch: Batch, on_factors: FactorsCallback, *, probing: bool = False
    ) -> None:
        self._head = model.head
        self._watched = watched
        self._batch_layout = BatchLayout(batch)
        self._on_factors = on_factors
        self._probing = probing
        # With every weight frozen, a layer's output gets a gradient only if it depends on something that needs one.
        # Every tap depends on this zero, so a backward pass to it goes through them all.
        self._anchor = torch.zeros((), device=model.device, requires_grad=True)
        # By parameter: how many of its uses still wait for their gradient, and the factors of those that have it.
        self._uses_waiting: Counter[str] = Counter()
        self._uses_done: dict[str, list[Factor]] = {name: [] for name in watched.parameters}
        self._failed: set[str] = set()
        self._row_scales = torch.empty(0)
        self._is_going_back = False

    def run(self, forward: Callable[[], LossGradient], parameters: Sequence[Tensor] = ()) -> None:
        """Run both passes with the hooks in place. Autograd also differentiates any unfrozen `parameters`."""
        watched = self._watched
        with ExitStack() as hooks, torch.enable_grad():
            for layer in watched.plain:
                hooks.enter_context(layer.register_forward_hook(self._on_output))
            hooks.enter_context(self._batch_layout.following(self._head, watched.experts))
            hooks.enter_context(Tracker(self._batch_layout, self._tap).tracking(watched.tracked, watched.constants))
            self._backward(forward(), parameters)
        # These parameters have no use, or one that the loss does not depend on and whose gradient therefore never came.
        for name, uses in self._uses_done.items():
            uses_or_zero = uses or [factors.zero(watched.parameters[name], len(self._row_scales))]
            self._on_factors(name, uses_or_zero, self._row_scales)

    def _backward(self, start: LossGradient, parameters: Sequence[Tensor]) -> None:
        self._row_scales = start.row_scales
        self._is_going_back = True
        # Were autograd given a tracked parameter itself, the whole backward pass would count as an operation on it.
        start.backward([get_gradient_edge(tensor) for tensor in (self._anchor, *parameters)])

    def _on_output(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        for name, parameter in self._watched.plain[layer].items():
            use = Use(parameter, output, self._batch_layout)
            output = self._tap(output, [ParameterOrigin(name)], partial(layers.recipe_for, layer, use, *inputs))
        return output

    def _tap(
        self, output: Tensor, origins: Sequence[ParameterOrigin], make_recipe: Callable[[], FactorRecipe]
    ) -> Tensor:
        """Return an output, such that the backward pass makes its origins' factors before it enters the operation."""
        if not torch.is_grad_enabled():
            return output
        try:
            recipe = make_recipe()
        except (NoRuleError, TypeError) as error:
            # It matters only if a gradient comes. None does when DoRA runs a layer just to measure its weight.
            return _Tap.apply(output, self._anchor, partial(self._refuse, origins, str(error)))
        # A checkpointed block runs again in the backward pass. It must save the same tensors, but is no further use.
        if not self._is_going_back:
            self._uses_waiting.update(origin.name for origin in origins)
        on_gradient = partial(self._on_gradient, origins, recipe.make_factor)
        return _Tap.apply(output, self._anchor, on_gradient, *(tensor.detach() for tensor in recipe.held))

    def _on_gradient(
        self, origins: Sequence[ParameterOrigin], make_factor: Callable[..., Factor], *tensors: Tensor
    ) -> None:
        pulled: list[Factor] = []
        with suppress_rule_errors() if self._probing else nullcontext():
            factor = make_factor(*tensors)
            pulled = [origin.pull_back(factor) for origin in origins]
        if not pulled:
            self._refuse(origins, "its rule failed")
            return
        for origin, own_factor in zip(origins, pulled, strict=True):
            name = origin.name
            if name in self._failed:
                continue
            self._uses_done[name].append(own_factor)
            self._uses_waiting[name] -= 1
            if not self._uses_waiting[name]:
                self._on_factors(name, self._uses_done.pop(name), self._row_scales)

    def _refuse(self, origins: Sequence[ParameterOrigin], reason: str, *_tensors: Tensor) -> None:
        """Report that a gradient has come to a use with no rule."""
        if not self._probing:
            raise NoRuleError(f"{origins[0].name} is used in a way that the probe did not meet: {reason}")
        for origin in origins:
            self._failed.add(origin.name)
            self._uses_done.pop(origin.name, None)
            self._on_factors(origin.name, [], self._row_scales)


@contextmanager
def suppress_rule_errors() -> Iterator[None]:
    """Suppress the error of a rule that does not suit its layer. A stopped job or a device's failure is not one."""
    try:
        yield
    except (RowsiftError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # torch reports a lack of memory on a CPU, and a failure of cuBLAS, as a plain RuntimeError.
        if "allocate memory" in str(error) or "CUDA error" in str(error):
            raise
