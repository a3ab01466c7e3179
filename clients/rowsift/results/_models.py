"""The summaries of models, whether imported or trained."""

from typing import NotRequired

from typing_extensions import TypedDict


class HubCommit(TypedDict):
    """One version of a model on the Hugging Face hub."""

    repo: str
    """The model's hub id."""
    commit: str
    """The commit that the id was pinned to."""


class AdapterBase(TypedDict, total=False):
    """The model that an adapter is applied to. It has exactly one of these keys."""

    hub: HubCommit
    """Where the base model is on the hub."""
    artifact: str
    """The id of the base model in the store."""


class ModelSummary(TypedDict, total=False):
    """The summary of a model."""

    hub: HubCommit
    """Where its files are, if it was imported from the hub."""
    base: AdapterBase
    """Its base model, if it is an adapter."""
    parameters: int
    """How many weights it has, if it was imported and is not an adapter."""
    config_only: bool
    """True if it was read without its weights, as `fit` reads it."""
    saved_quantization: str
    """The format of the weights in its files, or in its base's, if they are quantised: nf4, fp4, int8, mxfp4 or fp8."""
    quantization: str
    """For an adapter: the format that its base's weights were in while it was trained, if they were quantised."""


class TrainedModelSummary(ModelSummary):
    """The summary of a model that `train` made."""

    rows: int
    """How many rows it was trained on."""
    skipped: int
    """How many further rows could not be trained on."""
    cut: int
    """How many rows were too long, and lost their end."""
    tokens: int
    """How many tokens it read in one epoch."""
    target_tokens: int
    """How many of those it was trained to write."""
    steps: int
    """How many optimiser steps were taken."""
    first_loss: float
    """The loss of the first step."""
    last_loss: float
    """The loss of the last step."""
    precision: str
    """The number format that it was trained in."""


class RegressorSummary(ModelSummary):
    """The summary of a small model that was fitted to predict scores from text."""

    rows: int
    """How many scored rows it was fitted to."""
    held_out: int
    """How many further rows were held out, to choose its best epoch."""
    steps: int
    """How many optimiser steps were taken."""
    spearman: float
    """The rank correlation between its predictions and the scores of the held-out rows."""


class VariantTrainingFields(TypedDict):
    """How the training of a generator or a verifier of variants went."""

    rows: int
    """How many examples, or prompts for GRPO, it was trained on."""
    types: dict[str, int]
    """How many of those are of each variant type."""
    steps: int
    """How many optimiser steps were taken."""
    precision: str
    """The number format that it was trained in."""
    first_loss: NotRequired[float | None]
    """For supervised training: the mean loss over the first fifth of the steps."""
    last_loss: NotRequired[float | None]
    """For supervised training: the mean loss over the last fifth of the steps."""
    first_reward: NotRequired[float | None]
    """For GRPO: the mean reward over the first fifth of the steps, or null if no sample had one."""
    last_reward: NotRequired[float | None]
    """For GRPO: the mean reward over the last fifth of the steps, or null if no sample had one."""


class VariantModelSummary(ModelSummary, VariantTrainingFields):
    """The summary of a generator or a verifier that `sage train` made."""

    role: str
    """Either "generator" or "verifier"."""
