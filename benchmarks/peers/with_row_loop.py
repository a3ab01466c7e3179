"""DATE-LM's way: one backward pass for each row, its gradient flattened, and a cosine with the pooled references."""

import torch

from benchmarks.peers import tensors
from benchmarks.peers.jobs import Job, clock

BATCHES = {"rows": [1]}


def run(job: Job, batch: int) -> list[float]:
    model = tensors.load(job.model)

    def gradient(row: dict[str, list[int]]) -> torch.Tensor:
        model.zero_grad()
        model(**{name: torch.tensor([ids], device=tensors.DEVICE) for name, ids in row.items()}).loss.backward()
        return torch.cat([value.grad.flatten() for value in model.parameters()])

    with clock.running():
        target = sum(map(gradient, tensors.encode(job, job.references)))
        target /= target.dot(target).sqrt()
        return [float(one.dot(target) / one.dot(one).sqrt()) for one in map(gradient, tensors.encode(job, job.pool))]
