"""Greedy continuation of prompts, in batches."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from rowsift.errors import InputError
from rowsift_services.modeling import batching, neighbours
from rowsift_services.modeling.devices import to_device
from rowsift_services.modeling.loading.weights import Network
from rowsift_services.modeling.model import NAN_MESSAGE, Advance, LanguageModel, ignore_progress

# A step reads one token of each row, so a batch can hold more rows than one that is scored.
BUDGET_FACTOR = 16
# No stop text is longer than this many tokens.
_STOP_WINDOW = 16


@dataclass(frozen=True)
class Generated:
    """What a model wrote after one prompt."""

    text: str
    # Whether it was still going at the limit.
    cut_off: bool


def prompt_batches(model: LanguageModel, lengths: Sequence[int], limits: Sequence[int]) -> Iterator[list[int]]:
    """Yield the indices of prompts to continue together, each by up to its limit of tokens, the longest first."""
    # A model that cannot be padded takes one prompt at a time.
    budget = BUDGET_FACTOR * model.batch_tokens if model.supports_left_padding else 1
    for indices in neighbours.compatible_prompts(model.unwrapped.config, lengths, limits):
        sizes = [lengths[index] + limits[index] for index in indices]
        for group in batching.group_by_length(sizes, budget):
            yield [indices[number] for number in group]


def stop_token_ids(network: Network) -> list[int]:
    """Return the tokens at which a model is set to stop generating."""
    tokens = network.generation_config.eos_token_id
    if tokens is None:
        return []
    return [tokens] if isinstance(tokens, int) else list(tokens)


def generate(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[NDArray[np.int32]],
    limit: int,
    stops: Sequence[str],
    advance: Advance = ignore_progress,
    *,
    keeps_special_token: Callable[[str], bool] = lambda _: False,
    may_stop: Callable[[int, str], bool] = lambda *_: True,
) -> list[Generated]:
    """Continue each prompt until an end token, one of the texts in `stops`, or `limit` tokens.

    Special tokens are left out of the text, except those that `keeps_special_token` accepts. A stop text counts only
    if `may_stop` accepts the prompt's index and the text before the stop.
    """
    end_tokens = sorted({tokenizer.eos_token_id, *stop_token_ids(model.unwrapped)} - {None})
    padding = end_tokens[0]
    greedy = GenerationConfig(do_sample=False, eos_token_id=end_tokens, pad_token_id=padding)
    special_tokens = {token: str(added) for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    hidden_tokens = {token for token, text in special_tokens.items() if not keeps_special_token(text)}
    decoder = _ReplyDecoder(tokenizer, end_tokens, hidden_tokens, stops, may_stop)

    def is_finished(indices: list[int], prompt_width: int, ids: Tensor, *_: object, **__: object) -> Tensor:
        # This runs after every token, which makes it the place to notice that the job was cancelled.
        advance(0)
        return decoder.has_stopped(indices, ids[:, prompt_width:])

    results: dict[int, Generated] = {}
    for indices in prompt_batches(model, [len(prompt) for prompt in prompts], [limit] * len(prompts)):
        ids, prompt_mask = pad_left([prompts[index] for index in indices], padding, model.device)
        prompt_width = ids.shape[1]
        for width in _widths_to_generate_to(model, prompt_width, limit):
            with _generating_with(model, greedy):
                ids = model.network.generate(
                    input_ids=ids,
                    attention_mask=torch.nn.functional.pad(prompt_mask, (0, ids.shape[1] - prompt_width), value=1),
                    max_new_tokens=width - ids.shape[1],
                    use_cache=True,
                    stopping_criteria=[partial(is_finished, indices, prompt_width)],
                    logits_processor=[_refuse_nan],
                )
            if ids.shape[1] < width:
                break
        for index, tokens in zip(indices, ids[:, prompt_width:].tolist(), strict=True):
            results[index] = decoder.decode_reply(index, tokens)
        advance(len(indices))
    return [results[index] for index in range(len(prompts))]


def _widths_to_generate_to(model: LanguageModel, prompt_width: int, limit: int) -> list[int]:
    """Return the width at which each call to `generate` stops. There is one, unless longrope switches on the way.

    After the switch, the cached keys have the wrong frequencies, so a second call reads all of the tokens again.
    transformers 5.17 drops the cache there too, but then reads only the last token.
    """
    switch = neighbours.rope_switch(model.unwrapped.config)
    last_width = prompt_width + limit
    if switch is not None and prompt_width <= switch < last_width - 1:
        return [switch + 1, last_width]
    return [last_width]


@contextmanager
def _generating_with(model: LanguageModel, settings: GenerationConfig) -> Iterator[None]:
    """Replace a model's own settings for generation within the block.

    They may sample or penalise repeats, and they fill in whatever a call leaves unset. They are put back because the
    model stays loaded, and a later job must find it as it was saved.
    """
    own_settings = model.unwrapped.generation_config
    model.unwrapped.generation_config = settings
    try:
        yield
    finally:
        model.unwrapped.generation_config = own_settings


@dataclass(frozen=True)
class _ReplyDecoder:
    """Turns generated tokens into text, up to wherever the reply ends. `generate` describes the fields."""

    tokenizer: PreTrainedTokenizerBase
    end_tokens: list[int]
    hidden_tokens: set[int]
    stops: Sequence[str]
    may_stop: Callable[[int, str], bool]

    def decode_reply(self, index: int, tokens: list[int]) -> Generated:
        """Return the reply to the prompt at `index`."""
        end = next((position for position, token in enumerate(tokens) if token in self.end_tokens), None)
        text = self._decode(tokens[:end])
        stop_offsets = sorted(match.start() for stop in self.stops for match in re.finditer(re.escape(stop), text))
        for offset in stop_offsets:
            if self.may_stop(index, text[:offset]):
                return Generated(text[:offset], cut_off=False)
        return Generated(text, cut_off=end is None)

    def has_stopped(self, indices: list[int], generated: Tensor) -> Tensor:
        """Return [rows]: whether each row of `generated`, [rows, tokens], has reached a stop text."""
        stopped = []
        last_tokens = generated[:, -_STOP_WINDOW:].tolist()
        for index, tail, tokens in zip(indices, map(self._decode, last_tokens), generated, strict=True):
            # Decoding a whole reply is slow, so that is done only if its last tokens hold a stop text.
            has_stop_text = any(stop in tail for stop in self.stops)
            stopped.append(has_stop_text and not self.decode_reply(index, tokens.tolist()).cut_off)
        return torch.tensor(stopped, device=generated.device)

    def _decode(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self.hidden_tokens]
        return self.tokenizer.decode(shown, skip_special_tokens=False)


def pad_left(
    prompts: Sequence[NDArray[np.int32] | list[int]], padding: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the ids and the attention mask, both [prompts, width], with every prompt ending in the last column."""
    ids = np.full((len(prompts), max(map(len, prompts))), padding, dtype=np.int64)
    attention_mask = np.zeros_like(ids)
    for line, prompt in enumerate(prompts):
        ids[line, -len(prompt) :] = prompt
        attention_mask[line, -len(prompt) :] = 1
    return to_device(ids, device, torch.long), to_device(attention_mask, device, torch.long)


def _refuse_nan(_ids: Tensor, logits: Tensor) -> Tensor:
    """Fail on logits that are not numbers. The likeliest of NaNs is token 0, which would pass for an answer."""
    if logits.isnan().any():
        raise InputError(NAN_MESSAGE)
    return logits
