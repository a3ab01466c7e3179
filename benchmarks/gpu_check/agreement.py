"""Checks scores, training and evaluation against plain autograd, row by row."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike

from benchmarks import random_models
from benchmarks.gpu_check import plain
from benchmarks.gpu_check.subjects import Figures, Measurements, Subject
from benchmarks.model_jobs import PlannedJob
from rowsift_services.data.tables import DatasetRow
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Training, Workload
from rowsift_services.scoring.methods.gradient import GradSim
from rowsift_services.scoring.passes import score_in_memory
from rowsift_services.training import networks
from rowsift_services.training.settings import Settings

# The most by which values may differ, as a share of their size. In bfloat16 both sides round, and differently.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
_ROWS = 6
_TRACED_TOKENS = 3
# Adam's first moment after one step is this share of the gradient.
_FIRST_MOMENT_SHARE = 0.1


def measurements(subject: Subject) -> Measurements:
    """Return the comparisons: closely on two layers in float32, and loosely on the whole model in bfloat16."""
    found: Measurements = {}
    for precision, checkpointing in [("float32", False), ("float32", True), ("bfloat16", True)]:
        comparison = _Comparison(subject, precision, checkpointing)
        setting = f"{precision}{', checkpointing' * checkpointing}"
        found[f"grad-sim ({setting})"] = comparison.compare_scores
        found[f"token scores ({setting})"] = comparison.compare_token_scores
        found[f"training ({setting})"] = comparison.compare_training
        found[f"evaluation ({setting})"] = comparison.compare_evaluation
    return found


@dataclass(frozen=True)
class _Comparison:
    """Rowsift against plain autograd in one setting. Each side loads its own model, so only one is held at a time."""

    subject: Subject
    precision: str
    checkpointing: bool

    def compare_scores(self) -> Figures:
        job = self._plan(GradientScoring())
        reference, *pool = self._rows
        expected = self._plain_cosines(job, job.encode(self._rows))
        model = job.load_model()
        found = score_in_memory(job.scoring_context(GradSim(), model, [reference]), pool)[:, 0]
        slow_parameters = Gradients.for_model(model, job.parameters).slow_parameters
        return self._compare(found, expected) | {"slow_parameters": slow_parameters}

    def compare_token_scores(self) -> Figures:
        job = self._plan(GradientScoring(scores_tokens=True))
        reference, row = job.encode(self._rows[:2])
        expected = self._plain_token_scores(job, reference, row)
        gradients = Gradients.for_model(job.load_model(), job.parameters)
        directions = gradients.weighted_sums([reference], [[1.0]], unit=True)
        found = gradients.dots_by_target(row, {name: values[0] for name, values in directions.items()})
        return self._compare(found[:_TRACED_TOKENS], expected)

    def compare_training(self) -> Figures:
        job = self._plan(Training())
        rows = job.encode(self._rows)
        settings = Settings(clip=0)
        network = networks.prepare(job.folder, None, settings, job.load_spec)
        trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        # LoRA starts with half of its matrices at 0, which would leave the other half no gradient to compare.
        for parameter in trained.values():
            torch.nn.init.normal_(parameter, std=0.01)
        target_count = sum(row.target_count for row in rows)
        for row in rows:
            (plain.token_losses(network, row).sum() / target_count).backward()
        expected = torch.cat([parameter.grad.flatten() for parameter in trained.values()])
        network.zero_grad()

        trainer = job.make_trainer(network, rows, settings)
        trainer.step()
        moments = trainer.moments()
        found = torch.cat([moments[f"exp_avg/{name}"].flatten() for name in trained]) / _FIRST_MOMENT_SHARE
        return self._compare(found.cpu(), expected.cpu())

    def compare_evaluation(self) -> Figures:
        job = self._plan(Inference())
        rows = job.encode(self._rows)
        found = np.array([likelihood.loss for likelihood in job.load_model().likelihoods(rows)])
        network = plain.load(job.folder, self.precision).requires_grad_(False)
        expected = np.array([float(plain.token_losses(network, row).mean()) for row in rows])
        # Random weights give any row about the loss of a uniform guess, so only what is beyond that can show a fault.
        uniform_loss = np.log(network.config.vocab_size)
        return self._compare(found - uniform_loss, expected - uniform_loss)

    @cached_property
    def _rows(self) -> list[DatasetRow]:
        return random_models.conversations(_ROWS, self.subject.longest_row // 2)

    def _plan(self, workload: Workload) -> PlannedJob:
        job = self.subject.plan(replace(workload, precision=self.precision), shallow=self.precision == "float32")
        settings = replace(job.plan.settings, checkpointing=self.checkpointing)
        return replace(job, plan=replace(job.plan, settings=settings))

    def _plain_cosines(self, job: PlannedJob, rows: list[Encoded]) -> list[float]:
        """Return the cosine between the first row's gradient and each later row's."""
        network = plain.load(job.folder, self.precision)
        gradients = (plain.gradient(network, plain.token_losses(network, row).mean()) for row in rows)
        reference = next(gradients)
        return [plain.cosine(reference, next(gradients)) for _ in rows[1:]]

    def _plain_token_scores(self, job: PlannedJob, reference_row: Encoded, row: Encoded) -> list[float]:
        """Return the first few tokens' parts of a row's cosine, from a backward pass for each."""
        network = plain.load(job.folder, self.precision)
        reference = plain.gradient(network, plain.token_losses(network, reference_row).mean())
        whole = plain.gradient(network, plain.token_losses(network, row).sum())
        norms = (plain.dot(reference, reference) * plain.dot(whole, whole)).sqrt()
        del whole
        losses = (plain.token_losses(network, row)[token] for token in range(_TRACED_TOKENS))
        return [float(plain.dot(reference, plain.gradient(network, loss)) / norms) for loss in losses]

    def _compare(self, found: ArrayLike, expected: ArrayLike) -> Figures:
        found, expected = (torch.as_tensor(values, dtype=torch.float64) for values in (found, expected))
        error = float((found - expected).norm() / expected.norm())
        tolerance = _TOLERANCES[self.precision]
        return {"passed": error <= tolerance, "error": error, "tolerance": tolerance}
