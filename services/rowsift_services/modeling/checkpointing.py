"""Activation checkpointing: a block keeps only its input, and is run again when the backward pass reaches it.

That costs one more forward pass, and leaves one block's activations in memory in place of all of them. transformers
checkpoints only a model in training mode, whereas scoring needs it for a frozen model with its dropout off.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rowsift_services.modeling.library_internals import transformer_blocks

# Returns the context that a block's forward pass needs, such as its kind of attention.
BlockContext = Callable[[], AbstractContextManager[object]]


@contextmanager
def enabled(network: PreTrainedModel, block_context: BlockContext) -> Iterator[None]:
    """Checkpoint each of a network's blocks in the forward passes that start within the `with` statement.

    A block's second run comes after that statement has ended, so each run enters `block_context` for itself.
    """
    with ExitStack() as stack:
        for block in transformer_blocks(network):
            stack.enter_context(_checkpointed(block, block_context))
        yield


@contextmanager
def _checkpointed(block: nn.Module, block_context: BlockContext) -> Iterator[None]:
    """Replace a block's `forward`. Hooks on the block itself, such as FSDP's, thus stay outside and run once."""
    forward = block.forward
    was_replaced_before = "forward" in vars(block)

    def run(*args: object, **kwargs: object) -> object:
        with block_context():
            return forward(*args, **kwargs)

    def run_checkpointed(*args: object, **kwargs: object) -> object:
        return checkpoint(partial(run, **kwargs), *args, use_reentrant=False)

    block.forward = run_checkpointed
    try:
        yield
    finally:
        if was_replaced_before:
            block.forward = forward
        else:
            del block.forward
