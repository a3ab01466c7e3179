"""The processes that train one model together under torchrun. A process on its own is a group of one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rowsift_services.modeling.devices import default_device
from rowsift_services.runtime.failures import Interrupted

# The others wait while the main process fetches a checkpoint, which for a large model takes a while.
_TIMEOUT = timedelta(hours=1)


class ProcessGroup:
    """This process's place among those that train together. Every process must make the same calls, in one order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that reports progress, and stores the result."""
        return self.rank == 0

    def all_reduce_max(self, value: float) -> float:
        """Return the largest value across all processes. The hosts exchange it, and wait for no device."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()

    def sum_in_place(self, tensor: Tensor) -> None:
        """Replace a tensor by its sum across all processes."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Replace the gradients of parameters that every process holds whole by their sums, in one exchange.

        An adapter's gradients are small, so DDP's overlap of the exchange with the backward pass would gain little.
        Without it, the processes may make different numbers of passes, and each may repeat its own in smaller batches.
        """
        if self.size == 1:
            return
        # A parameter that no process used, such as an expert's that saw no token, must get no step from Adam.
        is_used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.uint8)
        dist.all_reduce(is_used, dist.ReduceOp.MAX)
        used = [parameter for parameter, flag in zip(parameters, is_used.tolist(), strict=True) if flag]
        gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in used]
        sums = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(sums)
        parts = sums.split([gradient.numel() for gradient in gradients])
        for parameter, gradient, part in zip(used, gradients, parts, strict=True):
            parameter.grad = gradient.copy_(part.view(gradient.shape))

    def barrier(self) -> None:
        """Wait for every process, and for the work that each has queued on its device."""
        if self.size == 1:
            return
        # Reading a reduction's result waits in the same way under gloo and NCCL, and on this process's own device.
        token = torch.zeros((), device=default_device())
        dist.all_reduce(token)
        token.item()


@contextmanager
def join_process_group(rendezvous_file: str) -> Iterator[ProcessGroup]:
    """Join the other processes that torchrun started, if any. They meet through a file that no earlier group used."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield ProcessGroup()
        return
    group = ProcessGroup(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    try:
        dist.init_process_group(
            backend, f"file://{rendezvous_file}", rank=group.rank, world_size=group.size, timeout=_TIMEOUT
        )
        yield group
    except RuntimeError as error:
        # The loss of another process is not this job's failure. If that one had an error, it has reported it.
        lost_contact = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if lost_contact and "out of memory" not in str(error):
            raise Interrupted(f"The training processes have lost each other: {error}") from error
        raise
