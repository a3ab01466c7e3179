"""A model for sequence classification."""

from pathlib import Path

from transformers import PreTrainedModel

from rowsift.errors import InputError
from rowsift_services.modeling import batching, matmul
from rowsift_services.modeling.loading import weights
from rowsift_services.modeling.settings import LoadSpec


class SequenceClassifier:
    """A classifier or a regressor, with the size of its batches. `chunks.classify` runs it."""

    def __init__(self, network: PreTrainedModel) -> None:
        self.network = network
        # The most tokens in a batch. A job may set it.
        self.batch_tokens = batching.default_tokens(network.device)
        # Whether training keeps only each block's input, and runs the block again when it goes back.
        self.checkpointing = False
        matmul.accelerate(network)

    @classmethod
    def load(cls, base: Path, adapter: Path | None, load_spec: LoadSpec) -> "SequenceClassifier":
        """Load a trained classifier with its weights frozen and its dropout off."""
        if adapter:
            raise InputError("The classifier is an adapter. Merge it into its base, and give that.")
        return cls(weights.load_classifier(base, load_spec).eval().requires_grad_(False))
