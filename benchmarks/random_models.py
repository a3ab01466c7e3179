"""Models with random weights or with none, and rows of random letters for them. Nothing here needs a download."""

import string
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from rowsift_services.data.rows import Conversation, Row, Text
from rowsift_services.data.tables import DatasetRow
from rowsift_services.modeling.devices import default_device

_END_OF_TEXT = "<|endoftext|>"


def save_without_weights(folder: Path, config: PreTrainedConfig) -> Path:
    """Save a config and a tokenizer, which is all that the planner and the meta device read."""
    # Each byte is one token, so a row's length in tokens is plain from its text.
    tokens = [_END_OF_TEXT, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT).save_pretrained(folder)
    config.eos_token_id = 0
    config.save_pretrained(folder)
    return folder


def save_with_weights(folder: Path, config: PreTrainedConfig) -> Path:
    """Save a whole model, as it is before any training. The weights are drawn on the GPU, where that takes seconds."""
    torch.manual_seed(0)
    with default_device():
        network = AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    network.save_pretrained(folder)
    return save_without_weights(folder, config)


def documents(count: int, tokens: int, seed: int = 0) -> list[DatasetRow]:
    """Return rows that each have this many tokens, all of them targets. No row of that length needs more memory."""
    random = np.random.default_rng(seed)
    # The last token is end-of-text.
    return _as_dataset([Text(text=_letters(random, tokens - 1)) for _ in range(count)])


def conversations(count: int, most_tokens: int, seed: int = 0) -> list[DatasetRow]:
    """Return prompts with completions, of mixed lengths. As in real sets, most are much shorter than the longest."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        tokens = int(np.clip(random.lognormal(np.log(most_tokens / 6), 0.8), 8, most_tokens - 1))
        prompt_tokens = int(random.integers(2, tokens // 2))
        prompt = {"role": "user", "content": _letters(random, prompt_tokens)}
        completion = {"role": "assistant", "content": _letters(random, tokens - prompt_tokens)}
        rows.append(Conversation(messages=[prompt, completion]))
    return _as_dataset(rows)


def _letters(random: np.random.Generator, count: int) -> str:
    return "".join(random.choice(list(string.ascii_letters), count))


def _as_dataset(rows: Sequence[Row]) -> list[DatasetRow]:
    return [DatasetRow(position, f"row {position}", "", row, None) for position, row in enumerate(rows)]
