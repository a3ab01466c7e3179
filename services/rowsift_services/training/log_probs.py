"""The log-probabilities of a batch's targets, for autograd, without ever holding all the logits.

Whole logits are [targets, vocabulary], and autograd keeps them in float32 several times over. For 8,192 targets of
Llama 3 each copy takes 4 GB. So unless the batch is small, the model runs only up to its head, and then:

- A plain, frozen head goes through `head.py`, which gives the gradient along with the values, and repeats no work.
- Any other head runs on a chunk of positions at a time, and runs again when the backward pass reaches that chunk.

Each way can be differentiated twice.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

from rowsift_services.modeling import head
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import label_log_probs

# Up to so many logits are simply computed whole. On a CPU more would leave its cache, and `head.py` is then quicker.
_CPU_WHOLE_LOGITS = 1 << 23
_GPU_WHOLE_LOGITS = 1 << 27
# The most logits in a chunk of positions. Every chunk reads the head's whole weight, so small chunks are slow.
_CPU_CHUNK_LOGITS = 1 << 26
_GPU_CHUNK_LOGITS = 1 << 27
_MIN_CHUNK_POSITIONS = 64
# What a model may do to its head's output without changing any logit.
_VALUE_PRESERVING = (Tensor.float, Tensor.contiguous)


def target_log_probs(model: LanguageModel, batch: Batch) -> Tensor:
    """Return the log-probability of each of a batch's labels, [targets] in float64."""
    on_cpu = model.device.type == "cpu"
    vocabulary = model.unwrapped.config.get_text_config().vocab_size
    if len(batch.labels) * vocabulary <= (_CPU_WHOLE_LOGITS if on_cpu else _GPU_WHOLE_LOGITS):
        return label_log_probs(model.logits(batch), batch.labels)

    states, after_head = _run_up_to_head(model, batch)
    # A budget of fewer tokens than one row has still makes the chunks smaller.
    most_positions = min(model.batch_tokens, (_CPU_CHUNK_LOGITS if on_cpu else _GPU_CHUNK_LOGITS) // vocabulary)
    chunked_head = _ChunkedHead(model.head, after_head, max(most_positions, _MIN_CHUNK_POSITIONS))
    if chunked_head.is_plain_and_frozen:
        return _FrozenHeadLogProbs.apply(states, batch, chunked_head)
    return chunked_head.log_probs(states, batch.labels)


class _Call(NamedTuple):
    """One call of a torch function. The result of one that works in place is None, or its first argument."""

    function: Callable[..., Tensor | None]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    result: Tensor | None


class _AfterHead(TorchFunctionMode):
    """Records what a model does between its head and its logits, such as scaling or capping, to do it again.

    Each architecture writes those steps into its own `forward`, under its own names, so they cannot be called alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.head_output: Tensor | None = None
        self.logits: Tensor | None = None
        self._calls: list[_Call] = []

    def __torch_function__(
        self,
        function: Callable[..., Tensor | None],
        _types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) or function is Tensor.__setitem__:
            self._calls.append(_Call(function, args, kwargs or {}, result))
        return result

    @property
    def changes_nothing(self) -> bool:
        """Whether the logits are the head's output."""
        return all(call.function in _VALUE_PRESERVING for call in self._calls)

    def replay(self, head_output: Tensor) -> Tensor:
        """Return the logits for another output of the head. Both are [1, positions, vocabulary]."""
        # The new value for each tensor of the recording, by that tensor's id.
        values: dict[int, Tensor] = {id(self.head_output): head_output}
        for call in self._calls:
            args = [values.get(id(value), value) for value in call.args]
            kwargs = {name: values.get(id(value), value) for name, value in call.kwargs.items()}
            result = call.function(*args, **kwargs)
            if result is not None:
                values[id(call.result)] = result
        return values[id(self.logits)]


def _run_up_to_head(model: LanguageModel, batch: Batch) -> tuple[Tensor, _AfterHead]:
    """Return the head's input at a batch's positions, [targets, width], and what the model does after its head."""
    after_head = _AfterHead()
    with ExitStack() as hooks, ExitStack() as recording:

        def start_recording(_head: nn.Module, _inputs: object, output: Tensor) -> None:
            after_head.head_output = output
            recording.enter_context(after_head)

        def stop_recording(_network: nn.Module, _inputs: object, output: CausalLMOutput) -> None:
            recording.close()
            after_head.logits = output.logits

        hooks.enter_context(model.head.register_forward_hook(start_recording))
        hooks.enter_context(model.network.register_forward_hook(stop_recording))
        # This runs the head, and all that follows it, on no positions.
        return model.states(batch), after_head


class _ChunkedHead(NamedTuple):
    """A model's own head, run on `positions` states at a time."""

    layer: nn.Module
    after_head: _AfterHead
    positions: int

    @property
    def is_plain_and_frozen(self) -> bool:
        """Whether the logits are the output of one linear layer, which is not trained."""
        is_trained = any(parameter.requires_grad for parameter in self.layer.parameters())
        return type(self.layer) is nn.Linear and self.after_head.changes_nothing and not is_trained

    def log_probs(self, states: Tensor, labels: Tensor) -> Tensor:
        """Return each label's log-probability after its state."""
        *earlier, last = zip(states.split(self.positions), labels.split(self.positions), strict=True)
        parts = [checkpoint(self._chunk_log_probs, *chunk, use_reentrant=False) for chunk in earlier]
        # The backward pass starts with the last chunk, so running that one again would save nothing.
        return torch.cat([*parts, self._chunk_log_probs(*last)])

    def _chunk_log_probs(self, states: Tensor, labels: Tensor) -> Tensor:
        logits = self.after_head.replay(self.layer(states[None]))
        return label_log_probs(logits.squeeze(0), labels)


class _FrozenHeadLogProbs(torch.autograd.Function):
    """Log-probabilities from a plain, frozen head. Each depends on one state, so its gradient is known at once."""

    @staticmethod
    def forward(ctx: FunctionCtx, states: Tensor, batch: Batch, chunked_head: _ChunkedHead) -> Tensor:
        layer = chunked_head.layer
        assert isinstance(layer, nn.Linear)
        head_inputs = states.to(layer.weight.dtype)
        log_probs, loss_gradients = head.log_probs_and_state_gradients(layer, head_inputs, batch.host_labels)
        ctx.save_for_backward(states, batch.labels, loss_gradients)
        ctx.chunked_head = chunked_head  # type: ignore[attr-defined]
        return log_probs

    @staticmethod
    def backward(ctx: FunctionCtx, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        states, labels, loss_gradients = ctx.saved_tensors  # type: ignore[attr-defined]
        (weights,) = output_gradients
        if torch.is_grad_enabled():
            # A second derivative is wanted, and the saved gradient has no graph.
            log_probs = ctx.chunked_head.log_probs(states, labels)  # type: ignore[attr-defined]
            (gradient,) = torch.autograd.grad(log_probs, states, weights, create_graph=True)
            return gradient, None, None
        return (loss_gradients * -weights.to(loss_gradients.dtype)[:, None]).to(states.dtype), None, None
