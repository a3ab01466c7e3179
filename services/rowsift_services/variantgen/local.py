"""The back end that samples schema-constrained replies in this process, with plain transformers."""

import inspect
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import Cache

from rowsift.errors import InputError
from rowsift_services.modeling.encoding.encoder import Vocabulary
from rowsift_services.modeling.generation import pad_left, prompt_batches
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.neighbours import rope_switch
from rowsift_services.variantgen.generation import PROMPT_TOO_LONG, Completion, GenerationRequest, OnProgress
from rowsift_services.variants.prompts import COLON, COMMA

# Free whitespace would use up tokens.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": COMMA, "key_separator": COLON}
# What a model may call its cache. Newer versions of transformers use the first for all.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class TransformersBackend:
    """Has its own sampling loop, because transformers' keeps computing finished rows until the longest has ended."""

    failure_detail = ""

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        self.model = model
        self._vocabulary = vocabulary
        self._grammar_tokenizer = from_tokenizer(vocabulary.tokenizer, max(vocabulary.size, len(vocabulary.tokenizer)))

    def generate(self, requests: Sequence[GenerationRequest], on_progress: OnProgress) -> list[Completion]:
        """Sample the replies in batches of similar length, the longest prompts first."""
        prompts = [request.prompt.tokens(self._vocabulary.tokenizer) for request in requests]
        sizes = [len(prompt) + request.max_tokens for prompt, request in zip(prompts, requests, strict=True)]
        window = self._vocabulary.context
        fitting = [index for index, size in enumerate(sizes) if not window or size <= window]
        lengths = [len(prompts[index]) for index in fitting]
        limits = [requests[index].max_tokens for index in fitting]
        completions: dict[int, Completion] = {}

        def report_finished(finished_in_batch: int) -> None:
            on_progress((len(completions) + finished_in_batch) / len(requests))

        for numbers in prompt_batches(self.model, lengths, limits):
            batch = [fitting[number] for number in numbers]
            batch_requests = [requests[index] for index in batch]
            batch_prompts = [prompts[index] for index in batch]
            sampled = self._sample_batch(batch_requests, batch_prompts, report_finished)
            completions.update(zip(batch, sampled, strict=True))
        return [completions.get(index, PROMPT_TOO_LONG) for index in range(len(requests))]

    @torch.no_grad()
    def _sample_batch(
        self, requests: list[GenerationRequest], prompts: list[list[int]], report_finished: Callable[[int], None]
    ) -> list[Completion]:
        """Sample one token for every unfinished row at a time, and drop each row from the batch as it ends."""
        device = self.model.device
        reader = _BatchReader(self.model, prompts)
        replies = [_PartialReply(request, self._make_matcher(request)) for request in requests]
        active = replies
        while active:
            logits = reader.next_token_logits()
            # llguidance gives a byte for each token, which is 0 where the grammar forbids it.
            allowed = np.stack([np.frombuffer(reply.matcher.compute_logit_bias(), np.uint8) for reply in active])
            logits.masked_fill_(torch.as_tensor(allowed[:, : logits.shape[1]] == 0, device=device), -torch.inf)
            temperatures = [reply.request.temperature for reply in active]
            tokens = _sample_tokens(logits, temperatures, [reply.random.random() for reply in active])
            for reply, token in zip(active, tokens.tolist(), strict=True):
                reply.append(token)

            unfinished = [row for row, reply in enumerate(active) if not reply.is_finished]
            if unfinished:
                reader.append(tokens, unfinished)
            active = [active[row] for row in unfinished]
            report_finished(len(replies) - len(active))
        return [
            Completion(
                text=self._grammar_tokenizer.decode_str(reply.tokens),
                prompt_tokens=len(prompt),
                written_tokens=len(reply.tokens),
                cut_off=not reply.matcher.is_stopped(),
            )
            for reply, prompt in zip(replies, prompts, strict=True)
        ]

    def _make_matcher(self, request: GenerationRequest) -> LLMatcher:
        grammar = LLMatcher.grammar_from_json_schema(request.schema, _JSON_LAYOUT)
        return LLMatcher(self._grammar_tokenizer, grammar, log_level=0)


class _BatchReader:
    """Gives a model some prompts, and then one more token of each at a time."""

    def __init__(self, model: LanguageModel, prompts: list[list[int]]) -> None:
        self._network = model.network
        self._rope_switch = rope_switch(model.unwrapped.config)
        self._parameters = inspect.signature(model.unwrapped.forward).parameters
        # None for a model whose state cannot be reordered. It reads all of its tokens again at each step.
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        self._cache: Cache | None = None
        self._ids, self._mask = pad_left(prompts, 0, model.device)

    def next_token_logits(self) -> torch.Tensor:
        """Run the model on the tokens that its cache lacks, and return [rows, vocabulary]."""
        new_tokens = self._ids.shape[1] if self._cache is None else 1
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        optional_inputs = {"position_ids": positions[:, -new_tokens:], "logits_to_keep": 1}
        if self._cache_name:
            optional_inputs[self._cache_name] = self._cache
        # A model with no attention is past its padding by now, and some would apply the whole mask to one token.
        needs_mask = self._cache is None or not all(self._cache.is_linear)
        output = self._network(
            input_ids=self._ids[:, -new_tokens:],
            attention_mask=self._mask if needs_mask else None,
            use_cache=self._cache_name is not None,
            **{name: value for name, value in optional_inputs.items() if name in self._parameters},
        )
        self._cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        if self._cache is None:
            self._cache_name = None
        return output.logits[:, -1].float()

    def append(self, tokens: torch.Tensor, kept_rows: list[int]) -> None:
        """Add a token, from [rows], to each row, and then keep only some of the rows."""
        if self._ids.shape[1] == self._rope_switch:
            # The cached keys were rotated with the frequencies for short rows.
            self._cache = None
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        if len(kept_rows) < len(tokens):
            kept = torch.tensor(kept_rows, device=tokens.device)
            self._ids, self._mask = self._ids[kept], self._mask[kept]
            if self._cache is not None:
                self._cache.reorder_cache(kept)


class _PartialReply:
    """The tokens that have been sampled for one request, and the state of its grammar."""

    def __init__(self, request: GenerationRequest, matcher: LLMatcher) -> None:
        self.request = request
        self.matcher = matcher
        self.random = Random(request.seed)
        self.tokens: list[int] = []

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.matcher.consume_token(token)

    @property
    def is_finished(self) -> bool:
        return self.matcher.is_stopped() or len(self.tokens) >= self.request.max_tokens


def _sample_tokens(logits: torch.Tensor, temperatures: list[float], uniforms: list[float]) -> torch.Tensor:
    """Sample a token for each row from its own uniform number, so that its text does not depend on its batch."""
    shifted = logits - logits.max(-1, keepdim=True).values
    scaled = shifted / logits.new_tensor(temperatures).clamp(min=1e-6)[:, None]
    cumulative = scaled.exp().cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    if totals.isnan().any():
        raise InputError("The generator's probabilities are not numbers. Try --precision float32, or retrain it.")
    thresholds = totals * cumulative.new_tensor(uniforms)[:, None]
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0]
