"""Works out from a tensor's shape which row each of its vectors belongs to, wherever in the model it is.

A batch is [lines, width] at first, but a model flattens its tokens, splits them into heads, sorts them by expert, and
narrows them to the targets at its head. The answers here are guesses from shapes, which the probe checks.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.gradients.experts import Routing
from rowsift_services.modeling.gradients.token_layout import TokenLayout
from rowsift_services.modeling.library_internals import grouped_experts


class NoRuleError(Exception):
    """The fast path cannot tell what one use of a parameter adds to each row's gradient."""


@dataclass(frozen=True)
class TokenAxis:
    """The axis of some tensors along which their tokens run."""

    number: int
    # Given if the tokens are sorted by expert.
    routing: Routing | None = None

    def to_front(self, values: Tensor) -> Tensor:
        """Return the values with this axis first, and with each row's tokens together."""
        return self.routing.in_token_order(values) if self.routing else values.movedim(self.number, 0)

    def vectors(self, values: Tensor) -> Tensor:
        """Return [vectors, width]: the values' vectors along their last axis, one row after another."""
        return self.to_front(values).flatten(0, -2)


class BatchLayout:
    """The layouts of one batch's tensors. Each is made once, and shared by all the layers."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._layouts: dict[tuple[int, bool], TokenLayout] = {}
        self._is_in_head = False
        # The routing of the experts that are running, if any are.
        self.routing: Routing | None = None

    @contextmanager
    def following(self, head: nn.Module, experts: Sequence[nn.Module]) -> Iterator[None]:
        """Follow the passes in the block, to know when they are in the head or among experts."""
        with ExitStack() as hooks:
            hooks.enter_context(head.register_forward_pre_hook(self._enter_head))
            for module in experts:
                hooks.enter_context(module.register_forward_pre_hook(self._enter_experts, with_kwargs=True))
            for module in (head, *experts):
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            if experts:
                hooks.enter_context(grouped_experts(experts[0]))
            yield

    def token_axis(self, values: Tensor) -> TokenAxis:
        """Return the axis along which the tokens of a tensor from the running layer lie."""
        lines = len(self._batch.ids)
        tokens = self._batch.ids.numel()
        if self._is_in_head:
            return TokenAxis(values.ndim - 2)
        if self.routing:
            if len(values) == len(self.routing.experts):
                return TokenAxis(0, self.routing)
        elif self._batch.packing and values.ndim >= 2 and len(values) == 1:
            # Heads may stand before the tokens, and be as many. Such a tensor is a view in which the tokens come first.
            axes = [axis for axis in range(values.ndim) if values.shape[axis] == tokens]
            if axes:
                return TokenAxis(0 if tokens == 1 else max(axes, key=values.stride))
        elif values.ndim and (len(values) == lines or len(values) % tokens == 0):
            return TokenAxis(0)
        raise NoRuleError(f"a tensor of shape {list(values.shape)} has no axis of tokens")

    def layout(self, vector_count: int) -> TokenLayout:
        """Return the layout of so many vectors from the running layer, which has as many for each line or token."""
        key = (vector_count, self._is_in_head)
        if key not in self._layouts:
            self._layouts[key] = self._make_layout(vector_count)
        return self._layouts[key]

    def _make_layout(self, vector_count: int) -> TokenLayout:
        batch = self._batch
        line_lengths = None
        if self._is_in_head:
            shares = batch.outputs_per_row
        elif batch.packing:
            shares = batch.packing.tokens_per_row
        else:
            shares = [len(row) for row in batch.inputs]
            if vector_count == batch.ids.numel():
                line_lengths = [len(sequence.ids) for row in batch.inputs for sequence in row]
        vectors_per_share, rest = divmod(vector_count, sum(shares))
        if rest or not vectors_per_share:
            raise NoRuleError(f"{vector_count} vectors do not divide among the batch's rows")
        return TokenLayout([vectors_per_share * share for share in shares], batch.ids.device, line_lengths)

    def _enter_head(self, _head: nn.Module, _args: object) -> None:
        self._is_in_head = True

    def _enter_experts(self, experts: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Read the routing from the experts' one argument of whole numbers, [tokens, experts per token]."""
        stacks = (parameter for parameter in experts.parameters() if parameter.ndim == 3)
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        for choices in tensors:
            if not choices.is_floating_point() and choices.shape[:-1].numel() == self._batch.ids.numel():
                self.routing = Routing.from_choices(choices, len(next(stacks)), self.layout(choices.numel()))
                return

    def _leave(self, _module: nn.Module, _args: object, _output: object) -> None:
        self._is_in_head = False
        self.routing = None
