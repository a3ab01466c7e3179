"""What jobs would need of a device's memory. A gigabyte is 10^9 bytes."""

from typing_extensions import TypedDict


class FitRemedy(TypedDict):
    """A change that makes a step fit."""

    flags: str
    """The change, as in "--quantization nf4"."""
    peak_gb: float
    """The step's peak with it."""


class FitStep(TypedDict):
    """The plan for one step: the fastest way to run it that fits, or else the smallest."""

    step: str
    """What it does, such as "Training"."""
    peak_gb: float
    """The most memory that it is expected to hold."""
    parts_gb: dict[str, float]
    """What that is made of, such as "weights" and "activations"."""
    fits: bool
    """Whether it fits with memory to spare."""
    refused: bool
    """Whether Rowsift would refuse to start it. A step that nearly fits is tried."""
    row_tokens: int
    """The tokens in its longest row."""
    precision: str
    """The number format that it is planned in. Scoring may still pick a smaller one, if that ranks as well."""
    parameters: str | None
    """The parameters whose gradients it scores, if it scores any."""
    batch_tokens: int
    """The most tokens in a batch."""
    checkpointing: bool
    """Whether it uses activation checkpointing."""
    changes: list[str]
    """The defaults that would be changed to make it fit, each a sentence."""
    remedies: list[FitRemedy]
    """If it does not fit, the changes that each make it fit."""
    needed_gb: float | None
    """If it does not fit, the smallest device on which it does."""


class FitJob(TypedDict):
    """Whether one command fits."""

    name: str
    """The command, such as "train" or "clean", or a variant of one, such as "grad-sim"."""
    peak_gb: float
    """The highest peak of its steps."""
    fits: bool
    """Whether all its steps fit with memory to spare."""
    steps: list[FitStep]
    """The plan for each step that runs a model."""


class FitSummary(TypedDict):
    """What `fit` returns."""

    model: str | None
    """The model's name."""
    parameter_count: int
    """How many weights it has, without those of an adapter or of a vision tower."""
    quantization: str | None
    """The quantisation that was asked for, or else the one in which the model was saved, if any."""
    device: str
    """Either "GPU" or "CPU"."""
    device_gb: float
    """The size of its memory."""
    row_tokens: int
    """The length of the rows that were planned for."""
    jobs: list[FitJob]
    """Each command's plan."""
    notices: list[str]
    """What you should know about these plans, each a sentence."""
