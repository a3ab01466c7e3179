"""DATE-LM's way: one backward pass for each row, its gradient flattened, and a cosine with the pooled references."""

import torch

from benchmarks.peers import tensors
from benchmarks.peers.jobs import PeerWorkload, clock

BATCHES = {"rows": [1]}


def run(job: PeerWorkload, batch: int) -> list[float]:
    model = tensors.load(job.model)

    def gradient(row: dict[str, list[int]]) -> torch.Tensor:
        model.zero_grad()
        model(**{name: torch.tensor([ids], device=tensors.DEVICE) for name, ids in row.items()}).loss.backward()
        return torch.cat([value.grad.flatten() for value in model.parameters()])

    with clock.running():
        target = sum(map(gradient, tensors.encode(job, job.references)))
        target /= target.dot(target).sqrt()
        cosines = []
        for row in tensors.encode(job, job.pool):
            row_gradient = gradient(row)
            cosines.append(float(row_gradient.dot(target) / row_gradient.dot(row_gradient).sqrt()))
        return cosines
