"""Rows, a job and a fault for the tests of training."""

import numpy as np
import torch

from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.runtime.jobs.handler import JobHandler, Spec


class Handler(JobHandler):
    spec_type = Spec


def random_rows(lengths):
    """Return rows in which every token but the first is a target."""
    draw = np.random.default_rng(0)
    return [Encoded(draw.integers(5, 900, length, dtype=np.int32), np.arange(length) > 0) for length in lengths]


def plain_gradients(network, rows):
    """Return the gradient of the mean loss over all targets, by transformers and autograd alone."""
    for row in rows:
        ids = torch.as_tensor(row.ids, dtype=torch.long)
        logits = network(input_ids=ids[None, :-1], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
        (loss / sum(len(other.ids) - 1 for other in rows)).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters() if parameter.grad is not None}


def assert_first_step_had(state, gradients, tolerance):
    """After one step with no clipping, Adam's first moment is a tenth of the gradient."""
    ours = torch.cat([10 * state[f"exp_avg/{name}"].flatten() for name in gradients])
    theirs = torch.cat([gradient.flatten() for gradient in gradients.values()])
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def fail_once(trainer):
    """Make the next backward pass run out of memory near its end, when most parameters have their gradients."""

    def fail(_gradient):
        hook.remove()
        raise torch.OutOfMemoryError("CUDA out of memory.")

    first = next(parameter for parameter in trainer.model.network.parameters() if parameter.requires_grad)
    hook = first.register_hook(fail)
