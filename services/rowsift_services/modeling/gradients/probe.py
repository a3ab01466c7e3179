"""Checks the fast path against autograd on a tiny batch, and finds the parameters for which it is wrong.

That catches every way in which a layer's rule can be wrong: an unknown layer, a subclass that takes other inputs or
computes something else, a weight that is also used outside its layer, or experts that see only some of the tokens.

Each parameter is compared as soon as autograd has its gradient, so the probe never holds the model's whole gradient.
"""

import re
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rowsift_services.modeling import batching, matmul
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.gradients import layers, loss_gradient
from rowsift_services.modeling.gradients.factors import Factor
from rowsift_services.modeling.gradients.hooks import FactorHooks, suppress_rule_errors
from rowsift_services.modeling.gradients.loss_gradient import LossGradient
from rowsift_services.modeling.gradients.unfreezing import streaming_gradients
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.objectives import CROSS_ENTROPY

# The share of a gradient's norm by which its factors may miss it. Both come from the same inputs and output gradients,
# so in bfloat16 they differ by a few roundings of 0.2% each, however deep the model is.
_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 0.03
# They may miss it by this much more, so that a gradient of about zero is not failed for its rounding.
_ABSOLUTE_TOLERANCE = 1e-7

# Long enough to reach several experts, and such that the batch has no axis that could be taken for another.
_ROW_LENGTHS = (14, 7, 13)
_PROMPT_TOKENS = 4
# The middle row's loss is left out, and so are its factors. A rule that gives a token to the wrong row then fails.
_ROW_WEIGHTS = (1.0, 0.0, 1.0)
# In the name of a parameter that belongs to one expert alone.
_NUMBERED_EXPERT = re.compile(r"experts?[._]\d")


def find_slow_parameters(model: LanguageModel, parameters: Mapping[str, nn.Parameter]) -> list[str]:
    """Return the parameters whose factors do not add up to autograd's gradient from the same pass.

    The rules hold or fail whatever gradient comes back through the layers, so the answer serves every objective.
    """
    rows = _sample_rows(model.unwrapped.get_input_embeddings().weight.shape[0])
    batch = batching.single_batch([batching.target_inputs([row]) for row in rows], model.device)
    needs_head = loss_gradient.includes_head(model, parameters.values())
    tolerance = _BFLOAT16_TOLERANCE if model.network.dtype == torch.bfloat16 else _TOLERANCE
    uses_by_name: dict[str, list[Factor]] = {}
    is_fast: dict[str, bool] = {}

    def forward() -> LossGradient:
        start = loss_gradient.forward(model, batch, CROSS_ENTROPY, rows, needs_head)
        for row_gradient, weight in zip(start.gradient.split(batch.outputs_per_row), _ROW_WEIGHTS, strict=True):
            row_gradient.mul_(weight)
        return start

    def keep_factors(name: str, uses: list[Factor], _row_scales: Tensor) -> None:
        uses_by_name[name] = uses

    def compare(name: str, gradient: Tensor) -> None:
        # A layer's factors are complete before the backward pass enters it, and so before autograd has its gradient.
        uses = uses_by_name.pop(name, [])
        is_fast[name] = bool(uses) and _add_up_to(uses, gradient, tolerance)

    hooks = FactorHooks(model, layers.find_layers(model.network, parameters), batch, keep_factors, probing=True)
    # TF32 rounds a product's inputs by more than the tolerance.
    with matmul.tf32(allowed=False), streaming_gradients(parameters, compare) as tensors:
        hooks.run(forward, tensors)
    # A parameter with no gradient is one that text never reaches, such as a vision tower's, unless it belongs to an
    # expert that these few tokens happened to miss.
    return [name for name in parameters if not is_fast.get(name, not _NUMBERED_EXPERT.search(name))]


def _sample_rows(vocabulary_size: int) -> list[Encoded]:
    """Return rows of arbitrary tokens, which have some in common."""
    # The last tokens of a vocabulary may stand for images and the like.
    ids = np.random.default_rng(0).integers(vocabulary_size // 2, size=max(_ROW_LENGTHS), dtype=np.int32)
    return [Encoded(ids[-length:], np.arange(length) >= _PROMPT_TOKENS) for length in _ROW_LENGTHS]


def _add_up_to(uses: list[Factor], gradient: Tensor, tolerance: float) -> bool:
    """Return whether the weighted rows' factors, over all of a parameter's uses, add up to its gradient."""
    # It is copied because it may share its memory with a factor.
    residual = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
    allowed = tolerance * torch.linalg.vector_norm(residual) + _ABSOLUTE_TOLERANCE
    row_weights = to_device(_ROW_WEIGHTS, gradient.device, torch.float64)
    with suppress_rule_errors():
        for use in uses:
            use.add_to(residual, -row_weights)
        # The meta device, on which memory is counted, has no values to compare.
        return residual.is_meta or bool(torch.linalg.vector_norm(residual) <= allowed)
    return False
