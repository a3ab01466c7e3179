"""How to train, and the learning rate that follows from it."""

import math
from dataclasses import dataclass, field
from typing import Literal

_DEFAULT_LEARNING_RATES = {"lora": 2e-4, "full": 2e-5}
# The "wsd" schedule (warm-up, stable, decay) ends at the peak rate halved this many times.
_WSD_HALVINGS = 4


@dataclass(kw_only=True)
class Settings:
    """The hyperparameters of a training run. `rowsift.options.TrainingOptions` says what each means.

    It is a plain dataclass, so that the loop runs without pydantic. A job's spec checks the bounds in the metadata.
    """

    tuning: Literal["lora", "full"] = "lora"
    objective: Literal["sft", "pretrain"] = "sft"
    average: Literal["tokens", "rows"] = "tokens"
    epochs: int = field(default=2, metadata={"ge": 1})
    batch_size: int = field(default=8, metadata={"ge": 1})
    # This and `lora_alpha` have defaults that follow from other fields. Until those are filled in they are 0, which
    # no user can give.
    learning_rate: float = field(default=0, metadata={"gt": 0})
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup: float = field(default=0.03, metadata={"ge": 0, "le": 1})
    decay: float = field(default=0.1, metadata={"ge": 0, "le": 1})
    weight_decay: float = field(default=0, metadata={"ge": 0})
    beta2: float = field(default=0.999, metadata={"ge": 0, "lt": 1})
    clip: float = field(default=1, metadata={"ge": 0})
    lora_rank: int = field(default=16, metadata={"ge": 1})
    lora_alpha: int = field(default=0, metadata={"ge": 1})
    lora_dropout: float = field(default=0, metadata={"ge": 0, "lt": 1})
    lora_modules: str = field(default="all-linear", metadata={"min_length": 1})
    seed: int = field(default=0, metadata={"ge": 0})

    def __post_init__(self) -> None:
        self.learning_rate = self.learning_rate or _DEFAULT_LEARNING_RATES[self.tuning]
        self.lora_alpha = self.lora_alpha or 2 * self.lora_rank

    def learning_rate_at(self, step: int, steps: int) -> float:
        """Return the learning rate of a step, counted from 0. No step has a rate of 0, which would waste its rows."""
        warmup_steps = _steps_in_share(self.warmup, steps)
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / warmup_steps
        if self.schedule == "cosine":
            angle = math.pi * (step - warmup_steps) / (steps - warmup_steps)
            return self.learning_rate * (1 + math.cos(angle)) / 2
        decay_steps = _steps_in_share(self.decay, steps)
        steps_into_decay = step + 1 - (steps - decay_steps)
        if steps_into_decay <= 0:
            return self.learning_rate
        return self.learning_rate * 0.5 ** (_WSD_HALVINGS * steps_into_decay / decay_steps)


def _steps_in_share(share: float, steps: int) -> int:
    # In binary, 0.07 * 100 is a little over 7.
    return math.ceil(round(share * steps, 9))
