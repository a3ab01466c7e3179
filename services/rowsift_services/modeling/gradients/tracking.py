"""Notices every operation on some parameters while a model runs, whichever layer makes it.

For the length of a pass, each of the parameters is given a subclass with `__torch_function__`, so that torch shows it
every operation in which it takes part. The operation runs as it always does, and is then one of two kinds:

- A *step* involves only parameters and constants, as `1 + weight` does. Its result is tracked in turn, and remembers
  the way back to the parameters, which `pullbacks.py` gives.
- A *use* involves the tokens. Its output is tapped, with the rule from `operations.py`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from rowsift_services.modeling.gradients import operations, pullbacks
from rowsift_services.modeling.gradients.batch_layout import BatchLayout, NoRuleError
from rowsift_services.modeling.gradients.factors import Factor
from rowsift_services.modeling.gradients.operations import FactorRecipe, Use
from rowsift_services.modeling.library_internals import without_tensor_subclasses


@dataclass(frozen=True)
class ParameterOrigin:
    """A parameter that an operand is computed from."""

    name: str
    # From the operand back to the parameter.
    steps: tuple[pullbacks.PullBack, ...] = ()

    def pull_back(self, factor: Factor) -> Factor:
        """Return the parameter's factor, from the operand's."""
        pulled: pullbacks.Pulled = factor
        for step in self.steps:
            pulled = step(pulled)
        return pullbacks.at_parameter(pulled)


# Is called with an operation's output, an operand's origins, and the function that gives the recipe for the operand's
# factor. It returns the output that the model should go on with.
Tap = Callable[[Tensor, Sequence[ParameterOrigin], Callable[[], FactorRecipe]], Tensor]


class Tracker:
    """Tracks parameters through one batch's passes."""

    def __init__(self, batch: BatchLayout, tap: Tap) -> None:
        self._batch = batch
        self._tap = tap

    @contextmanager
    def tracking(self, parameters: Mapping[str, Tensor], constants: Sequence[Tensor]) -> Iterator[None]:
        """Track some parameters within the block, and some `constants` that they are combined with."""
        tensors = [*parameters.values(), *constants]
        classes = [type(tensor) for tensor in tensors]
        try:
            for name, parameter in parameters.items():
                self._track(parameter, [ParameterOrigin(name)])
            for constant in constants:
                self._track(constant, [])
            yield
        finally:
            for tensor, own_class in zip(tensors, classes, strict=True):
                tensor.__class__ = own_class
                for attribute in ("tracker", "origins"):
                    vars(tensor).pop(attribute, None)

    def observe(
        self, function: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, object], output: Tensor
    ) -> Tensor:
        """Take note of an operation on a tracked tensor, and return its output."""
        name = _name(function)
        arguments = _flattened([*args, *kwargs.values()])
        if isinstance(output, _Tracked):
            # This is the operand itself, as from a cast to its own precision. peft scales an adapter in place.
            if name == "mul_" and isinstance(args[1], int | float):
                output.origins = _origins_of_step("mul", torch.mul, args, kwargs)
            return output
        if _ignores_values(name, arguments[0]):
            return output
        if name != "expand" and all(map(_is_constant, arguments)):
            self._track(output, _origins_of_step(name, function, args, kwargs))
            return output
        rule = operations.RULES.get(name, partial(_no_rule, name))
        for operand in arguments:
            if isinstance(operand, _Tracked) and operand.origins:
                use = Use(operand, output, self._batch)
                output = self._tap(output, operand.origins, partial(rule, use, *args, **kwargs))
        return output

    def _track(self, tensor: Tensor, origins: list[ParameterOrigin]) -> None:
        tensor.__class__ = _tracked_class(type(tensor))
        vars(tensor).update(tracker=self, origins=origins)


class _Tracked(Tensor):
    """A parameter, or a value that is computed from parameters alone, which reports the operations on it."""

    tracker: Tracker
    origins: list[ParameterOrigin]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Tensor],
        _types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with without_tensor_subclasses():
            output: object = function(*args, **kwargs)
            if not (isinstance(output, Tensor) and output.is_floating_point() and torch.is_grad_enabled()):
                return output
            tracked = next(part for part in _flattened([*args, *kwargs.values()]) if isinstance(part, _Tracked))
            return tracked.tracker.observe(function, args, kwargs, output)


@cache
def _tracked_class(own_class: type[Tensor]) -> type[Tensor]:
    """Return the tracked form of a class of tensors, so that a parameter or a quantised weight stays one."""
    if own_class is Tensor:
        return _Tracked
    members = {"__torch_function__": vars(_Tracked)["__torch_function__"]}
    return type(f"Tracked{own_class.__name__}", (own_class, _Tracked), members)


def _origins_of_step(
    name: str, function: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[ParameterOrigin]:
    """Return the origins of a step's result."""
    origins = []
    for position, operand in enumerate(args[:1] if name in pullbacks.COPIES else args):
        if isinstance(operand, _Tracked) and operand.origins:
            step = pullbacks.for_step(name, function, args, kwargs, position)
            origins += [ParameterOrigin(origin.name, (step, *origin.steps)) for origin in operand.origins]
    return origins


def _name(function: Callable[..., object]) -> str:
    """Return the name of a function, a method or a property."""
    name: str = function.__name__
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def _flattened(arguments: Sequence[object]) -> list[object]:
    return [part for value in arguments for part in (value if isinstance(value, list | tuple) else [value])]


def _ignores_values(name: str, first_argument: object) -> bool:
    """Return whether an operation passes no gradient to its tracked operand, as `zeros_like` and `detach` do not."""
    if name in pullbacks.COPIES:
        return not isinstance(first_argument, _Tracked)
    return name in ("detach", "data", "grad") or name.endswith("_like") or name.startswith("new_")


def _is_constant(argument: object) -> bool:
    """Return whether an argument is the same for every token. Ids and activations are not."""
    if isinstance(argument, _Tracked) or not isinstance(argument, Tensor):
        return True
    return argument.is_floating_point() and argument.ndim <= 1


def _no_rule(name: str, *_args: object, **_kwargs: object) -> FactorRecipe:
    raise NoRuleError(f"{name} has no rule")
