"""Finds out whether a run draws random masks, which follow its micro-batches. Most recent models draw none."""

import json
import re
from pathlib import Path

from rowsift_services.modeling.loading.configs import read_config
from rowsift_services.training.settings import Settings

# As in attention_dropout, resid_pdrop, layerdrop and router_jitter_noise.
_RATE = re.compile(r"drop|jitter")
# These belong to heads that a causal language model does not have.
_OTHER_HEADS = re.compile(r"classifier|summary|cls")


def is_used(base: Path, adapter: Path | None, settings: Settings) -> bool:
    """Return whether the model, or the adapter that is trained, has any dropout."""
    values = read_config(base).get_text_config().to_dict()
    if settings.tuning == "lora" and adapter:
        values |= json.loads((adapter / "adapter_config.json").read_bytes())
    elif settings.tuning == "lora":
        values["lora_dropout"] = settings.lora_dropout
    rates = (value for name, value in values.items() if _RATE.search(name) and not _OTHER_HEADS.search(name))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
