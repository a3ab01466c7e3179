"""Exact dot products and norms of per-row gradients, from one batched backward pass over frozen weights."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rowsift.errors import InputError
from rowsift_services.modeling import batching, factors, layers
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.encoding import Encoded
from rowsift_services.modeling.factors import Dense, Factor, Rows
from rowsift_services.modeling.model import Advance, LanguageModel, widened

# Takes a parameter's name and the factors of each of its uses.
Visit = Callable[[str, list[Factor]], None]

NORM_EPSILON = 1e-8


def select_parameters(network: nn.Module, selector: str) -> dict[str, nn.Parameter]:
    """A tied parameter counts once, under its first name, and is selected if any of its names is."""
    pattern = {"all": "", "lora": r"\blora_"}.get(selector, selector)
    hits = {id(value) for name, value in network.named_parameters(remove_duplicate=False) if re.search(pattern, name)}
    named = dict(network.named_parameters())
    if not hits:
        sample = ", ".join(list(named)[:: max(1, len(named) // 4)][:4])
        raise InputError(f"--parameters {selector!r} matches nothing. Give all, or a pattern for names like {sample}.")
    return {name: value for name, value in named.items() if id(value) in hits}


def gradients_of(model: LanguageModel, selector: str) -> "Gradients":
    """The probe costs a backward pass, so its findings stay with the model."""
    if selector not in model.slow_parameters:
        model.slow_parameters[selector] = Gradients(model, selector).slow
    return Gradients(model, selector, model.slow_parameters[selector])


class Gradients:
    """A row's gradient is that of its mean loss over its targets, with dropout off.

    Parameters named in `slow` are differentiated one row at a time by autograd, which is exact for any layer.
    """

    def __init__(self, model: LanguageModel, selector: str, slow: list[str] | None = None) -> None:
        self._model = model
        self._parameters = select_parameters(model.network, selector)
        names = {id(value): name for name, value in self._parameters.items()}
        self._layers: dict[nn.Module, dict[str, str]] = {}
        for module in model.network.modules():
            own = module.named_parameters(recurse=False)
            roles = {role: names[id(value)] for role, value in own if id(value) in names and role in ("weight", "bias")}
            if roles and layers.rule_for(module):
                self._layers[module] = roles
        self._in_head = set(model.head.modules())
        self.slow = self._probe() if slow is None else slow
        fast = {
            module: {r: n for r, n in roles.items() if n not in self.slow} for module, roles in self._layers.items()
        }
        self._layers = {module: roles for module, roles in fast.items() if roles}

    def total(
        self, rows: Sequence[Encoded], *, unit: bool, advance: Advance = lambda _: None
    ) -> tuple[dict[str, Tensor], NDArray[np.float64]]:
        """The sum of the rows' gradients, with `unit` each scaled to length 1 first; and their norms."""
        total = {name: torch.zeros_like(widened(value)) for name, value in self._parameters.items()}
        norms = np.zeros(len(rows))
        for batch in batching.for_targets(rows, self._model.batch_tokens, self._model.device):
            kept: dict[str, list[Factor]] = {}
            self._backward(batch, kept.__setitem__)
            squares = sum((factors.squared_norms(uses) for uses in kept.values()), self._zeros(batch))
            weights = self._zeros(batch)
            for slot, (index, count) in enumerate(zip(batch.indices, batch.counts, strict=True)):
                slow = self._by_autograd(rows[index])
                square = squares[slot] + sum(gradient.squared_norms()[0] for gradient in slow.values())
                norms[index] = float(square.clamp(min=0).sqrt()) / count
                weights[slot] = 1 / count / (norms[index] + NORM_EPSILON if unit else 1)
                for name, gradient in slow.items():
                    gradient.add_to(total[name], weights[slot, None])
            for name, uses in kept.items():
                for use in uses:
                    use.add_to(total[name], weights)
            advance(len(batch.indices))
        return total, norms

    def project(
        self, rows: Sequence[Encoded], direction: Mapping[str, Any], *, unit: bool, advance: Advance = lambda _: None
    ) -> NDArray[np.float64]:
        """Each row's gradient, with `unit` scaled to length 1, dotted with a direction."""
        results = np.zeros(len(rows))
        direction = {name: torch.as_tensor(direction[name], device=self._model.device) for name in self._parameters}
        for batch in batching.for_targets(rows, self._model.batch_tokens, self._model.device):
            dots, squares = self._zeros(batch), self._zeros(batch)
            add = partial(_add_products, direction, unit)
            self._backward(batch, partial(add, dots, squares))
            for slot, index in enumerate(batch.indices):
                for name, gradient in self._by_autograd(rows[index]).items():
                    add(dots[slot : slot + 1], squares[slot : slot + 1], name, [gradient])
            counts = np.array(batch.counts)
            lengths = squares.clamp(min=0).sqrt().cpu().numpy() / counts + NORM_EPSILON if unit else 1
            results[batch.indices] = dots.cpu().numpy() / counts / lengths
            advance(len(batch.indices))
        return results

    def _zeros(self, batch: Batch) -> Tensor:
        return torch.zeros(len(batch.indices), dtype=torch.float64, device=self._model.device)

    def _differentiate(self, batch: Batch, inputs: list[Tensor]) -> Sequence[Tensor | None]:
        """The gradient of the summed loss. At the logits it is softmax - one-hot, which needs no autograd."""
        logits = self._model.logits(batch)
        if not logits.requires_grad:
            return [None] * len(inputs)
        with torch.no_grad():
            error = widened(logits).softmax(-1)
            error[torch.arange(len(error), device=error.device), batch.labels] -= 1
        return torch.autograd.grad(logits, inputs, error.to(logits.dtype), allow_unused=True)

    def _backward(self, batch: Batch, visit: Visit, also: Sequence[Tensor] = ()) -> Sequence[Tensor | None]:
        """Visits each fast parameter as soon as all its uses have their gradients, so that they can be freed."""
        if not self._layers and not also:
            return []
        waiting: Counter[str] = Counter()
        arrived: dict[str, list[Factor]] = {}
        # With every weight frozen, a layer has a gradient only if its output depends on something that needs one.
        anchor = torch.zeros((), device=self._model.device, requires_grad=True)

        def on_gradient(module: Any, held: list[Tensor], rows: Rows, gradient: Tensor) -> None:
            x, d = held.pop(), gradient.flatten(0, -2)
            for role, name in self._layers[module].items():
                rule = layers.rule_for(module)
                assert rule
                factor = rule(module, x.reshape(len(d), -1), d, rows) if role == "weight" else Dense(rows.sum(d))
                arrived.setdefault(name, []).append(factor)
                waiting[name] -= 1
                if not waiting[name]:
                    visit(name, arrived.pop(name))

        def on_output(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            rows = self._rows_of(module, batch, inputs, output)
            if rows is None:
                # The probe finds such a layer's gradient wanting, and it is never hooked again.
                assert also, f"{type(module).__name__} changed the shape of its input"
                return output
            output = output if output.requires_grad else output + anchor
            waiting.update(self._layers[module].values())
            output.register_hook(partial(on_gradient, module, [inputs[0].detach()], rows))
            return output

        with ExitStack() as hooks, torch.enable_grad():
            for module in self._layers:
                hooks.enter_context(module.register_forward_hook(on_output))
            gradients = self._differentiate(batch, [anchor, *also])
        for name, uses in arrived.items():
            visit(name, uses)
        return gradients[1:]

    def _rows_of(self, module: nn.Module, batch: Batch, inputs: tuple[Any, ...], output: Any) -> Rows | None:
        """How a layer's tokens divide into rows, if its first axis shows it."""
        if not (inputs and isinstance(inputs[0], Tensor) and isinstance(output, Tensor) and output.ndim >= 3):
            return None
        if inputs[0].shape[: output.ndim - 1] != output.shape[:-1]:
            return None
        tokens, size = output.shape[:-1].numel(), len(batch.indices)
        if module in self._in_head:
            return Rows(batch.counts, output.device) if tokens == sum(batch.counts) else None
        return Rows([tokens // size] * size, output.device) if len(output) == size else None

    def _by_autograd(self, row: Encoded) -> dict[str, Dense]:
        if not self.slow:
            return {}
        with self._unfrozen(self.slow) as values, torch.enable_grad():
            found = self._differentiate(next(batching.for_targets([row], 0, self._model.device)), values)
        return {name: Dense(one[None]) for name, one in zip(self.slow, found, strict=True) if one is not None}

    @contextmanager
    def _unfrozen(self, names: Sequence[str]) -> Iterator[list[Tensor]]:
        values: list[Tensor] = [self._parameters[name].requires_grad_(True) for name in names]
        try:
            yield values
        finally:
            for value in values:
                value.requires_grad_(False)

    def _probe(self) -> list[str]:
        """The parameters whose factors do not add up to autograd's gradient from the same pass.

        That catches every way in which a rule can be wrong: an unknown layer, a subclass that computes something else,
        a weight that is also used outside its layer, or experts that see only some of the tokens.
        """
        rows = [Encoded(np.arange(3 + n, 11, dtype=np.int32), np.arange(8 - n) >= 4) for n in range(3)]
        batch = next(batching.for_targets(rows, 1024, self._model.device))
        kept: dict[str, list[Factor]] = {}
        with self._unfrozen(list(self._parameters)) as values:
            expected = self._backward(batch, kept.__setitem__, values)
        slow = []
        for name, gradient in zip(self._parameters, expected, strict=True):
            if gradient is None or name not in kept:
                slow.append(name)
                continue
            # One gradient may be the same tensor as another, or as a factor.
            residue, size = widened(gradient).clone(), float(torch.linalg.vector_norm(gradient))
            for use in kept.pop(name):
                use.add_to(residue, self._zeros(batch) - 1)
            tolerance = 0.05 if self._model.network.dtype == torch.bfloat16 else 1e-4
            if not float(torch.linalg.vector_norm(residue)) <= tolerance * (size + 1e-3):
                slow.append(name)
        return slow


def _add_products(
    direction: Mapping[str, Tensor], unit: bool, dots: Tensor, squares: Tensor, name: str, uses: list[Factor]
) -> None:
    if unit:
        dot, square = factors.dots_and_squares(uses, direction[name])
        dots += dot
        squares += square
    else:
        dots += factors.dots(uses, direction[name])
