"""The one encoder that scoring, training and evaluation share."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from rowsift.errors import InputError
from rowsift_services.data.rows import Row, Tokens
from rowsift_services.data.tables import END, NOTE, DatasetRow
from rowsift_services.modeling.encoding.masks import Span
from rowsift_services.modeling.encoding.rendered import Rendered
from rowsift_services.modeling.encoding.rendering import Renderer
from rowsift_services.modeling.encoding.splitting import Splitter, TokenizedText, bare_backend
from rowsift_services.modeling.loading import adapters, configs
from rowsift_services.modeling.settings import Encoding

_DEFAULT_MAX_LENGTH = 2048
# The most tokens after a row's last word, such as end-of-text, that count as closing it.
MAX_CLOSING_TOKENS = 4


@dataclass(frozen=True)
class Encoded:
    """A row's token ids, and which of them the loss is over. The first token is never a target."""

    # Both [tokens].
    ids: NDArray[np.int32]
    targets: NDArray[np.bool_]
    # Whether it was too long, and so lost some targets, or as a test item its start.
    cut: bool = False
    # For a row that lost its end, the tokens that closed it, such as end-of-text.
    closing_tokens: tuple[int, ...] = ()
    # The parts of it that the chat template leaves out, such as "reasoning".
    dropped_parts: tuple[str, ...] = ()
    # How many tokens were cut from its end.
    tokens_cut: int = 0
    # What the user should know about how it was read. Each continues "3 of 10 rows ...".
    notes: tuple[str, ...] = ()

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.targets))

    @property
    def omitted(self) -> tuple[str, ...]:
        """What the user is to be told of the row, as `tables` counts it: the parts that it lost, and its notes."""
        lost_end = (END,) if self.cut else ()
        return (*lost_end, *self.dropped_parts, *(NOTE + note for note in self.notes))

    def with_closing_tokens(self) -> "Encoded":
        """Return the row ending as it would have if it had not been cut, at the same length."""
        kept_ids = self.ids[: len(self.ids) - len(self.closing_tokens)]
        return replace(self, ids=np.append(kept_ids, np.array(self.closing_tokens, np.int32)))


class Vocabulary:
    """What encoding needs from a model, without its weights."""

    def __init__(self, base: Path, adapter: Path | None = None) -> None:
        tokenizer_folder = adapter if adapter and (adapter / "tokenizer_config.json").exists() else base
        config = configs.read_config(base).get_text_config()
        try:
            self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                tokenizer_folder, trust_remote_code=False
            )
            self.backend = bare_backend(self.tokenizer)
        except (OSError, ValueError, KeyError, AttributeError) as error:
            raise InputError(f"Cannot load the model's tokenizer: {error} Save the model again.") from error

        bare_ids = self.backend.encode("a b").ids
        framed_ids = self.tokenizer("a b")["input_ids"]
        # With no tokenizer files, transformers makes an empty tokenizer and raises nothing.
        if not bare_ids or self.backend.get_vocab_size(with_added_tokens=False) < 10:
            raise InputError("The model has no tokenizer. Save one into its folder with tokenizer.save_pretrained.")
        # The tokens that the tokenizer puts before every text.
        self.start_ids: list[int] = framed_ids[: framed_ids.index(bare_ids[0])] if bare_ids[0] in framed_ids else []

        self.adapter_tokens: frozenset[str] = frozenset()
        if tokenizer_folder != base:
            adapters.check_tokenizer(base, self.backend.get_vocab())
            self.adapter_tokens = adapters.added_tokens(base, self.backend.get_vocab())
        adapter_size = adapters.vocabulary_size(adapter) if adapter else None
        # How many tokens have an embedding.
        self.size: int = adapter_size or config.vocab_size
        # The model's window: the most tokens that it can read, if it has a limit.
        self.context = configs.context_length(config)

    @staticmethod
    @lru_cache(maxsize=2)
    def shared(base: Path, adapter: Path | None) -> "Vocabulary":
        """Return a cached vocabulary, for folders that never change. Loading takes longer than a small job does."""
        return Vocabulary(base, adapter)

    @cached_property
    def digest(self) -> str:
        """A hash of every token's id, which is equal for models whose ids mean the same."""
        return hashlib.sha256(json.dumps(self.backend.get_vocab(), sort_keys=True).encode()).hexdigest()

    def split_at_targets(self, row: Encoded) -> list[tuple[str, bool]]:
        """Return a row's text in pieces, each with whether its tokens are targets."""
        text = self.tokenizer.decode(row.ids.tolist())
        run_ends = [*(np.flatnonzero(np.diff(row.targets)) + 1), len(row.ids)]
        pieces = []
        start = 0
        for run_end in run_ends:
            # A run that is decoded alone may lose its opening space, so each is measured from the row's start.
            end = len(self.tokenizer.decode(row.ids[:run_end].tolist()))
            pieces.append((text[start:end], bool(row.targets[run_end - 1])))
            start = end
        return pieces


class Encoder:
    """Turns rows into tokens and targets.

    A row's whole text is tokenised at once, and a token is a target if any of its characters is. A long row loses its
    end, as in training. With `keep_end` it is a test item: it loses its start, and only its answer is a target.
    """

    def __init__(self, vocabulary: Vocabulary, settings: Encoding, *, keep_end: bool = False) -> None:
        self.vocabulary = vocabulary
        self._keep_end = keep_end
        self.renderer = Renderer(
            vocabulary.tokenizer, settings, answers_only=keep_end, adapter_tokens=vocabulary.adapter_tokens
        )
        self._splitter = Splitter.shared(vocabulary.backend, self.renderer.template.control)
        window = vocabulary.context or settings.max_length or _DEFAULT_MAX_LENGTH
        if settings.max_length and settings.max_length > window:
            raise InputError(f"max_length is {settings.max_length}, but the model reads at most {window}. Lower it.")
        default_length = window if keep_end else min(window, _DEFAULT_MAX_LENGTH)
        self.max_length = settings.max_length or default_length

    def encode(self, rows: Sequence[Row], *, whole: bool = False) -> list[Encoded | str]:
        """Return each row's tokens, or the reason why it has none to learn from. With `whole`, no row is cut."""
        results: dict[int, Encoded | str] = {}
        written_rows = {}
        for index, row in enumerate(rows):
            if isinstance(row, Tokens):
                results[index] = self._encode_ids(row, whole)
            else:
                written_rows[index] = row

        renderings: dict[int, Rendered] = {}
        for index, rendering in zip(written_rows, self.renderer.render_all(list(written_rows.values())), strict=True):
            if isinstance(rendering, str):
                results[index] = rendering
            else:
                renderings[index] = rendering

        tokenized_texts = self._splitter.split([rendering.text for rendering in renderings.values()])
        for (index, rendering), tokenized in zip(renderings.items(), tokenized_texts, strict=True):
            results[index] = self._encode_text(rendering, tokenized, whole)
        return [results[index] for index in range(len(rows))]

    def encode_entries(self, entries: Sequence[DatasetRow], *, whole: bool = False) -> list[Encoded | str]:
        """Encode a dataset's entries as `encode` does. One that could not be read keeps its own reason."""
        encoded = iter(self.encode([entry.row for entry in entries if entry.row], whole=whole))
        return [entry.skipped or next(encoded) for entry in entries]

    def _encode_ids(self, row: Tokens, whole: bool) -> Encoded | str:
        if row.tokenizer not in (None, self.vocabulary.digest):
            return "its ids come from another tokenizer"
        targets = np.array(row.targets, dtype=bool)
        return self._fit_to_length(row.ids, targets, targets, whole)

    def _encode_text(self, rendering: Rendered, tokenized: TokenizedText, whole: bool) -> Encoded | str:
        start_ids = self.vocabulary.start_ids if rendering.needs_start_token else []
        if rendering.had_start_token and not start_ids:
            start_ids = [self.vocabulary.tokenizer.bos_token_id]
        # [tokens, 2]. A start token covers no characters.
        offsets = np.array([(0, 0)] * len(start_ids) + tokenized.offsets).reshape(-1, 2)
        content_targets = _overlaps_any(offsets, rendering.target_spans)
        targets = content_targets | _overlaps_any(offsets, rendering.end_spans)
        encoded = self._fit_to_length(start_ids + tokenized.ids, targets, content_targets, whole)
        if isinstance(encoded, Encoded) and (rendering.dropped_parts or rendering.notes):
            return replace(encoded, dropped_parts=rendering.dropped_parts, notes=rendering.notes)
        return encoded

    def _fit_to_length(
        self, ids: list[int], targets: NDArray[np.bool_], content_targets: NDArray[np.bool_], whole: bool
    ) -> Encoded | str:
        """Cut a row to `max_length`, or say why it is of no use. `content_targets` leaves out the end tokens."""
        if not content_targets[1:].any():
            return "it has no target token with another token before it"
        if max(ids) >= self.vocabulary.size:
            return "it has a token that the model has no embedding for"
        start = 0
        end = len(ids)
        closing_tokens: list[int] = []
        if self._keep_end:
            end = int(np.flatnonzero(targets)[-1]) + 1
            # The last token is only predicted, so it needs no place in the window.
            start = max(0, end - self.max_length - 1)
            if start and targets[: start + 1].any():
                return f"its answer is longer than {self.max_length} tokens"
        elif not whole and len(ids) > self.max_length:
            end = self.max_length
            if not content_targets[1:end].any():
                return f"its prompt fills all {self.max_length} tokens, leaving no target; raise --max-length"
            content_end = int(np.flatnonzero(content_targets)[-1]) + 1
            closing_tokens = ids[content_end:][-min(MAX_CLOSING_TOKENS, end - 1) :]

        kept_targets = targets[start:end].copy()
        kept_targets[0] = False
        return Encoded(
            np.array(ids[start:end], dtype=np.int32),
            kept_targets,
            cut=start > 0 or bool(targets[end:].any()),
            closing_tokens=tuple(closing_tokens),
            tokens_cut=len(ids) - end,
        )


def _overlaps_any(offsets: NDArray[np.int64], spans: list[Span]) -> NDArray[np.bool_]:
    """Return [tokens]: whether each token, given by its offsets [tokens, 2], has a character in any of the spans."""
    overlaps = np.zeros(len(offsets), dtype=bool)
    for start, end in spans:
        overlaps |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
    return overlaps
