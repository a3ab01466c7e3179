"""Measures a model's activations by running one block of each kind on the meta device, which computes nothing."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from rowsift_services.modeling.library_internals import (
    TorchDispatchMode,
    is_grouped_product,
    is_scalar_read,
    transformer_blocks,
    tree_leaves,
)

# A forward pass alone; one that fills a cache of keys and values; a forward and a backward pass; and the same with
# dropout, which on a CPU also keeps attention from being fused.
PassKind = Literal["forward", "caching", "backward", "training", "training on a CPU"]
_WITHOUT_GRADIENTS = ("forward", "caching")
# The keys and values of a usual block, as a share of the inputs and outputs of its matrices.
_GUESSED_CACHE_SHARE = 0.05


class BlockMemory(NamedTuple):
    """The bytes that one block needs for each token."""

    # What outlasts its forward pass: the cache, or what the backward pass reads.
    kept: float
    # The most that it holds while it runs, with what it keeps.
    peak: float


def measure_blocks(network: PreTrainedModel, length: int, kind: PassKind) -> list[BlockMemory]:
    """Return the memory of each block of a network on the meta device, for a row of some length."""
    # Some models cannot run without values, as when they loop over the experts that their tokens have chosen.
    with suppress(Exception):
        if memories := _run_blocks(network, length, kind):
            return memories
    return _guess_blocks(network, kind)


def _guess_blocks(network: PreTrainedModel, kind: PassKind) -> list[BlockMemory]:
    """Return the memory of a usual model with the same weights, which keeps each matrix's input and output."""
    memories = []
    for block in transformer_blocks(network) or [network]:
        matrices = [parameter for parameter in block.parameters() if parameter.ndim > 1]
        sides = sum(sum(matrix.shape[-2:]) * matrix.element_size() for matrix in matrices)
        kept = {"forward": 0, "caching": _GUESSED_CACHE_SHARE * sides}.get(kind, 1.5 * sides)
        memories.append(BlockMemory(kept, kept + sides / 2))
    return memories


def _run_blocks(network: PreTrainedModel, length: int, kind: PassKind) -> list[BlockMemory]:
    blocks = transformer_blocks(network)
    counter = _LiveBytes()
    # The memory and the output of the first block of each kind. The others are not run.
    measured: dict[Hashable, tuple[BlockMemory, object]] = {}
    memories = []

    def run(signature: Hashable, forward: Callable[..., object], states: Tensor, *args: object, **kw: object) -> object:
        if signature not in measured:
            measured[signature] = _measure(lambda given: forward(given, *args, **kw), states, counter, kind)
        memory, output = measured[signature]
        memories.append(memory)
        return output

    network.train(kind.startswith("training"))
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(_with_forward(block, partial(run, _signature(block), block.forward)))
        with torch.no_grad(), _AsOnDevice(fuses_dropout=kind != "training on a CPU"), counter:
            network(input_ids=torch.zeros(1, length, dtype=torch.long, device="meta"), use_cache=kind == "caching")
    return memories


def _measure(
    forward: Callable[[Tensor], object], states: Tensor, counter: "_LiveBytes", kind: PassKind
) -> tuple[BlockMemory, object]:
    """Run a block on some states, and return its memory with its output."""
    has_gradients = kind not in _WITHOUT_GRADIENTS
    states = states.detach().requires_grad_(has_gradients)
    start = counter.peak = counter.live
    with torch.set_grad_enabled(has_gradients):
        output = forward(states)
    kept = counter.live - start
    new_states = tree_leaves(output)[0]
    if has_gradients:
        torch.autograd.grad(new_states, states, torch.empty_like(new_states))
    else:
        # The next block's output takes its place.
        kept -= new_states.nbytes
    tokens = states.shape[-2]
    return BlockMemory(max(0, kept) / tokens, (counter.peak - start) / tokens), output


def _signature(block: nn.Module) -> Hashable:
    """Return what tells one kind of block from another: its parameters' shapes, and its layers' switches."""
    shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
    switches = [item for layer in block.modules() for item in vars(layer).items() if isinstance(item[1], bool | str)]
    return (*shapes, *switches)


@contextmanager
def _with_forward(block: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    block.forward = forward
    try:
        yield
    finally:
        del block.forward


class _LiveBytes(TorchDispatchMode):
    """Adds up the tensors that are made within it, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(
        self,
        operator: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, Tensor] | None = None,
    ) -> object:
        if is_scalar_read(operator) and args[0].is_meta:
            # There are no values. Models read one only to look for padding, or for a row beyond some length.
            return torch.zeros((), dtype=args[0].dtype).item()
        # A view of a weight is nothing new.
        self._seen.update(leaf.untyped_storage() for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
        if is_grouped_product(operator):
            # The meta device takes it only in bfloat16. This is its shape for tokens by experts' weights.
            results: object = args[0].new_empty(len(args[0]), args[1].shape[-1])
        else:
            results = operator(*args, **kwargs or {})
        for result in tree_leaves(results):
            if isinstance(result, Tensor) and (storage := result.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return results

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


class _AsOnDevice(TorchFunctionMode):
    """Makes attention take the memory that it does on a real device, where it is fused and may need no mask."""

    def __init__(self, *, fuses_dropout: bool) -> None:
        super().__init__()
        self._fuses_dropout = fuses_dropout

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, Tensor] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "all" and len(args) == 1 and not kwargs:
            # transformers asks whether all the tokens are of one row, and builds a mask if they are not.
            return torch.tensor(True)
        if name == "scaled_dot_product_attention" and (self._fuses_dropout or not kwargs.get("dropout_p")):
            query, key, value = args[:3]
            mask = kwargs.get("attn_mask")
            # A kernel takes a mask as numbers to add.
            return _AttentionShapes.apply(query, key, value, None if mask is None else mask.to(query.dtype))
        return function(*args, **kwargs)


class _AttentionShapes(torch.autograd.Function):
    """Keeps and returns tensors of the sizes that fused attention does."""

    @staticmethod
    def forward(ctx: FunctionCtx, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        lines, heads, tokens, _ = query.shape
        result = query.new_empty(lines, tokens, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask, result)  # type: ignore[arg-type]
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.empty_like, ctx.saved_tensors[:3]), None  # type: ignore[attr-defined]
