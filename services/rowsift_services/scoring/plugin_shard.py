"""What a method sees of some rows. This implements `plugins.Shard`, which documents each member."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rowsift.errors import InputError
from rowsift_services.data import turns
from rowsift_services.data.rows import Conversation, Question, Row, Text
from rowsift_services.plugins import Arrays, Pass, RowGradients
from rowsift_services.scoring.context import ScoringContext
from rowsift_services.scoring.rows import UsableRows

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from rowsift_services.modeling.classifier import SequenceClassifier
    from rowsift_services.modeling.encoding.encoder import Encoded
    from rowsift_services.modeling.gradients.capture import Gradients
    from rowsift_services.modeling.model import LanguageModel, StatesCallback

T = TypeVar("T")


class PluginShard:
    """Gives one pass of a method its rows, and the model's view of them. A method's "rows" are the windows here."""

    def __init__(
        self, context: ScoringContext, method_pass: Pass, rows: UsableRows, advance: Callable[[int], None]
    ) -> None:
        self._context = context
        self._pass = method_pass
        self._rows = rows
        self._advance = advance
        self._get_model = cache(lambda: _require(context.get_model)())
        self._sent_notices: set[str] = set()
        self.positions = rows.positions
        self.results = context.results
        self.pooled = context.pooled

    @cached_property
    def texts(self) -> list[str]:
        return [row.text for row in self._rows.window_rows]

    @cached_property
    def conversations(self) -> list[list[dict[str, str]]]:
        return [_as_turns(row) for row in self._rows.window_rows]

    @property
    def reference_texts(self) -> list[str]:
        return [row.text for row in self._context.usable_references.window_rows]

    @property
    def weights(self) -> NDArray[np.float64]:
        """The weights of all the references, or in a pass over the references of this shard's only."""
        if self._pass.over != "references":
            return self._context.weights
        first_windows = np.searchsorted(self._context.usable_references.positions, self.positions)
        window_numbers = np.array([window.number for window in self._rows.windows], dtype=np.intp)
        return self._context.weights[:, first_windows + window_numbers]

    def device_results(self, name: str) -> "Mapping[str, Tensor]":
        import torch

        device = self.model.device

        def copy_to_device() -> "Mapping[str, Tensor]":
            return {key: torch.as_tensor(array, device=device) for key, array in self.results[name].items()}

        return self._context.cached_on_device(("results", name), copy_to_device)

    @property
    def model(self) -> "PreTrainedModel":
        return self._model.network

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return _require(self._context.get_tokenizer)()

    @property
    def batch_tokens(self) -> int:
        return self._model.batch_tokens

    def next_token_logits(self, prompts: Sequence[Sequence[int]]) -> Iterator[tuple[int, NDArray[np.float64]]]:
        return self._language_model.next_token_logits(prompts, self.advance)

    @property
    def tokens(self) -> list[tuple[NDArray[np.int32], NDArray[np.bool_]]]:
        return [(window.ids, window.targets) for window in self._encoded]

    def losses(self) -> NDArray[np.float64]:
        return self._losses(self._encoded, self.advance)

    def reference_losses(self) -> NDArray[np.float64]:
        _require(self._context.encoder)
        # The references are not this shard's rows, so they add nothing to its progress.
        return self._losses(self._context.usable_references.encoded, lambda _: self.advance(0))

    def hidden_states(self, *, weighted: bool = False) -> NDArray[np.float64]:
        return self._language_model.hidden_states(self._encoded, self.advance, weighted=weighted)

    def token_states(self) -> "Iterator[tuple[int, Sequence[Tensor]]]":
        return self._language_model.token_states(self._encoded, self.advance)

    def gradient_sums(self, weights: ArrayLike, *, unit: bool = False) -> Arrays:
        sums = self._gradients.weighted_sums(self._encoded, weights, unit=unit, advance=self.advance)
        return {name: tensor.cpu().numpy() for name, tensor in sums.items()}

    def gradient_dots(self, directions: "Arrays | Mapping[str, Tensor]", *, unit: bool = False) -> NDArray[np.float64]:
        return self._gradients.dots(self._encoded, directions, unit=unit, advance=self.advance)

    def visit_gradients(self, visit: Callable[[RowGradients], None], states: "StatesCallback | None" = None) -> None:
        self._gradients.visit(self._encoded, visit, self.advance, states)

    @cached_property
    def parameters(self) -> "Mapping[str, Tensor]":
        from rowsift_services.modeling.gradients.selection import select_parameters

        return select_parameters(self.model, self._context.parameters)

    def moments(self, name: str) -> "tuple[Tensor, Tensor, int] | None":
        """Return Adam's state for a parameter. It is an error if the model has a state, but none that fits."""
        state = self._context.cached_on_device("moments", self._context.get_moments)
        if not state:
            return None
        first_moment = state.get(f"exp_avg/{name}")
        second_moment = state.get(f"exp_avg_sq/{name}")
        steps = state.get(f"step/{name}")
        if (
            first_moment is None
            or second_moment is None
            or steps is None
            or not first_moment.shape == second_moment.shape == self.parameters[name].shape
        ):
            raise InputError(
                f"The model's optimiser state has no moments that fit {name}. Give --parameters that were trained."
            )
        return first_moment, second_moment, int(steps)

    def only(self, *indices: int) -> "PluginShard":
        part = PluginShard(self._context, self._pass, self._rows.select_windows(indices), self._advance)
        # On a GPU, `visit` is called on autograd's own thread. Were that to fetch the model for another part of the
        # shard, it would wait for ever for the device, which the job's thread holds.
        part._get_model = self._get_model
        return part

    def skip(self, index: int, reason: str) -> None:
        entry_index = self._rows.windows[index].entry_index
        self._rows.skipped[entry_index] = reason or "the method gave it no score"

    def advance(self, rows: int) -> None:
        self._advance(rows)

    def notice(self, text: str) -> None:
        # The job drops repeats too, but each one costs it a write to the store.
        if text not in self._sent_notices:
            self._sent_notices.add(text)
            self._context.add_notice(text)

    def _losses(self, windows: "Sequence[Encoded]", advance: Callable[[int], None]) -> NDArray[np.float64]:
        return np.array([likelihood.loss for likelihood in self._language_model.likelihoods(windows, advance)])

    @property
    def _encoded(self) -> "list[Encoded]":
        _require(self._context.encoder)
        return self._rows.encoded

    @property
    def _model(self) -> "LanguageModel | SequenceClassifier":
        return self._get_model()

    @property
    def _language_model(self) -> "LanguageModel":
        from rowsift_services.modeling.model import LanguageModel

        if not isinstance(self._model, LanguageModel):
            raise InputError("The method uses a language model, but its model_kind is 'classifier'. Mend it.")
        return self._model

    @cached_property
    def _gradients(self) -> "Gradients":
        from rowsift_services.modeling.gradients.capture import Gradients

        gradients = Gradients.for_model(self._language_model, self._context.parameters)
        if slow := gradients.slow_parameters:
            self.notice(
                f"{len(slow)} parameters, such as {slow[0]}, are in layers that the fast path does not know. Their "
                "gradients are taken one row at a time, which is as exact but slower."
            )
        return gradients


def _as_turns(row: Row) -> list[dict[str, str]]:
    """Return a row as a conversation. A text is one turn of the assistant, and token ids have no turns."""
    if isinstance(row, Conversation):
        return [{"role": turn["role"], "content": turn["content"]} for turn in row.messages]
    if isinstance(row, Question):
        prompt, reply = row.pair()
        return turns.exchange(prompt, reply.lstrip())
    if isinstance(row, Text):
        return [{"role": "assistant", "content": row.text}]
    return []


def _require(part: T | None) -> T:
    """Return a part of the context, which is missing if the method declared that it would not use it."""
    if part is None:
        raise InputError("The method uses the model or tokens, but its needs_model or reads_tokens is False. Mend it.")
    return part
