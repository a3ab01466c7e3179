"""A causal language model, with its output head run only where it is needed."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from rowsift.errors import InputError
from rowsift_services.modeling import batching, matmul
from rowsift_services.modeling.batching import Batch
from rowsift_services.modeling.encoding import Encoded

# Told how many more rows are done.
Advance = Callable[[int], None]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def native_precision(base: Path) -> str:
    """bfloat16 on a GPU, for a model that was saved in it. Any other model may be ruined by it."""
    saved = AutoConfig.from_pretrained(base, trust_remote_code=False).dtype
    device = default_device()
    return (
        "bfloat16" if device.type == "cuda" and saved == torch.bfloat16 and matmul.bfloat16_pays(device) else "float32"
    )


def widened(tensor: Tensor) -> Tensor:
    """At least float32, for sums that bfloat16 would ruin."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def load_network(
    base: Path, adapter: Path | None, precision: str, *, trainable: bool = False, device: str | None = None
) -> Any:
    try:
        network, report = AutoModelForCausalLM.from_pretrained(
            base,
            dtype=getattr(torch, precision),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot load the model as a causal language model: {cause} Give another.") from error
    # transformers fills what is missing with random values, and only logs it.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model's files lack {len(missing)} weights, such as {missing[0]}. Give a whole model.")
    network = _with_adapter(network, adapter, trainable) if adapter else network
    return network.to(device or default_device())


def _with_adapter(network: Any, adapter: Path, trainable: bool) -> Any:
    from peft import PeftConfig, get_peft_model

    try:
        config = PeftConfig.from_pretrained(adapter)
        if config.is_prompt_learning:
            raise ValueError("it learns a prompt, and only adapters of weights are supported.")
        config.inference_mode, config.base_model_name_or_path = not trainable, None
        network = get_peft_model(network, config)
        report = network.load_adapter(str(adapter), "default", is_trainable=trainable, torch_device="cpu")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"The adapter does not fit its base model: {str(error)[:400]} Check its configuration."
        ) from error
    if strays := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(f"The adapter does not fit its base model, at {strays[0]}. Check its configuration.")
    return network


class LanguageModel:
    """`network` is the transformers or peft model. Every result comes from its own forward pass."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.head: torch.nn.Module = network.get_output_embeddings()
        self.device: torch.device = network.device
        self.batch_tokens = self.default_batch_tokens = batching.default_tokens(self.device)
        self.inner: Any = network.get_base_model() if hasattr(network, "get_base_model") else network
        self._takes_positions = "position_ids" in inspect.signature(self.inner.forward).parameters
        self.slow_parameters: dict[str, list[str]] = {}
        matmul.accelerate(network)

    @classmethod
    def frozen(cls, base: Path, adapter: Path | None, precision: str) -> "LanguageModel":
        model = cls(load_network(base, adapter, precision).eval().requires_grad_(False))
        model._check_causal()
        return model

    @classmethod
    def merged(cls, base: Path, adapter: Path | None, precision: str) -> "LanguageModel":
        """Frozen, with any adapter folded into the weights for speed. bfloat16 would round much of it away."""
        network = load_network(base, adapter, precision)
        network = network.merge_and_unload() if adapter and precision != "bfloat16" else network
        model = cls(network.eval().requires_grad_(False))
        model._check_causal()
        return model

    def logits(self, batch: Batch) -> Tensor:
        """[positions, vocabulary]. Only the head's input is narrowed, so any scaling or capping after it still acts."""
        with self._head_input(batch):
            return self._forward(batch)

    def hidden_states(
        self, rows: Sequence[Encoded], advance: Advance = lambda _: None, *, weighted: bool = False
    ) -> NDArray[np.float64]:
        """[rows, width]: the last layer's state at the last token, or its mean with the nth token weighted by n."""
        states: dict[int, NDArray[np.float64]] = {}
        # The state at end-of-text is unlike that at any word, so cut rows would otherwise rank as a class of their own.
        for batch in batching.for_last_tokens([row.closed() for row in rows], self.batch_tokens, self.device):
            with torch.no_grad(), self._head_input(batch) as seen:
                self._forward(batch)
            found = seen[0].flatten(0, 1)[batch.positions]
            if weighted:
                numbers = torch.arange(1, batch.ids.shape[1] + 1, device=self.device)
                weights = numbers * (numbers <= batch.positions[:, None] % len(numbers) + 1)
                found = ((weights / weights.sum(1, keepdim=True).double())[:, None] @ seen[0].double())[:, 0]
            states.update(zip(batch.indices, found.double().cpu().numpy(), strict=True))
            advance(len(batch.indices))
        return np.stack([states[index] for index in range(len(rows))])

    def next_token_logits(
        self, prompts: Sequence[Sequence[int]], advance: Advance = lambda _: None
    ) -> Iterator[tuple[int, NDArray[np.float64]]]:
        rows = [Encoded(np.array(ids, dtype=np.int32), np.zeros(len(ids), dtype=bool)) for ids in prompts]
        for batch in batching.for_last_tokens(rows, self.batch_tokens, self.device):
            with torch.no_grad():
                logits = self.logits(batch).double().cpu().numpy()
            yield from zip(batch.indices, logits, strict=True)
            advance(len(batch.indices))

    def log_probabilities(self, rows: Sequence[Encoded], advance: Advance = lambda _: None) -> list[tuple[float, bool]]:
        """For each row, the log-probability of its targets, and whether each was the likeliest token."""
        # Rows that differ only in their last token, as lettered choices do, share one pass.
        sharers: dict[tuple[bytes, bytes], list[int]] = {}
        for index, row in enumerate(rows):
            sharers.setdefault((row.ids[:-1].tobytes(), row.targets.tobytes()), []).append(index)
        groups = list(sharers.values())
        results: dict[int, tuple[float, bool]] = {}
        for batch in batching.for_targets([rows[group[0]] for group in groups], self.batch_tokens, self.device):
            with torch.no_grad():
                tables = widened(self.logits(batch)).log_softmax(-1).split(batch.counts)
            for slot, table in zip(batch.indices, tables, strict=True):
                for index in groups[slot]:
                    labels = torch.as_tensor(rows[index].ids[rows[index].targets], device=self.device).long()
                    total = table.gather(1, labels[:, None]).double().sum()
                    results[index] = (float(total), bool((table.argmax(-1) == labels).all()))
            advance(sum(len(groups[slot]) for slot in batch.indices))
        return [results[index] for index in range(len(rows))]

    def _forward(self, batch: Batch) -> Tensor:
        # Positions are given for every row, so that a table of them has a gradient for every row.
        positions = torch.arange(batch.ids.shape[1], device=self.device).expand_as(batch.ids)
        extra = {"position_ids": positions} if self._takes_positions else {}
        logits = self.network(input_ids=batch.ids, use_cache=False, **extra).logits
        if logits.shape[:2] != (1, len(batch.positions)):
            raise InputError("The model computes its logits without its output layer, which is not supported.")
        return logits.squeeze(0)

    @contextmanager
    def _head_input(self, batch: Batch) -> Iterator[list[Tensor]]:
        seen: list[Tensor] = []

        def narrow(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
            seen.append(inputs[0].detach())
            return inputs[0].flatten(0, 1)[batch.positions][None]

        with self.head.register_forward_pre_hook(narrow):
            yield seen

    def _check_causal(self) -> None:
        """transformers loads some encoders as causal models. They would read their answers, and the padding."""
        rows = [Encoded(np.array([5, 6, last, 7]), np.array([False, True, False, True])) for last in (8, 9)]
        with torch.no_grad():
            logits = self.logits(next(batching.for_targets(rows, 8, self.device))).float()
        if (logits[0] - logits[2]).abs().max() > 0.05 * (logits[1] - logits[3]).abs().max() > 0:
            raise InputError("The model is not causal: its tokens see later ones. Give a causal language model.")
