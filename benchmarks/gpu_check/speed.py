"""Times scoring, training and evaluation in tokens a second, beside plain code on the same rows."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.profiler import profile

from benchmarks import random_models
from benchmarks.gpu_check import plain
from benchmarks.gpu_check.subjects import Figures, Measurements, Subject
from benchmarks.model_jobs import JOBS, PlannedJob, read_fusion_features
from rowsift_services.data.tables import DatasetRow
from rowsift_services.modeling import matmul, packed_attention
from rowsift_services.modeling.devices import default_device
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.scoring.methods.fusion import Fusion
from rowsift_services.scoring.passes import score_in_memory
from rowsift_services.training import networks
from rowsift_services.training.settings import Settings

# The largest batch with which a plain backward pass of an 8B model fits in 80 GB.
_PLAIN_BATCH_TOKENS = 4096
# The row-by-row loop and the profiles take only this share of the rows.
_FEWER_ROWS = 8
_PROFILED_OPERATORS = 25

_PLAIN_STEP = "plain training step"
_ROW_LOOP = "row-by-row loop"
_PLAIN_LORA = "plain LoRA step"
_PLAIN_FORWARD = "plain forward pass"
_GRAD_SIM = "grad-sim"
_FLOAT32 = "grad-sim, two layers, float32"

# Does the work that is timed, on some rows.
_Work = Callable[[Sequence[DatasetRow]], object]


def measurements(subject: Subject) -> Measurements:
    """Return the timings. Each baseline comes before what is compared with it."""
    timer = _Timer(subject)
    timings = [
        (_PLAIN_STEP, timer.plain_step, []),
        (_ROW_LOOP, timer.row_loop, [_PLAIN_STEP]),
        (_GRAD_SIM, timer.grad_sim, [_PLAIN_STEP, _ROW_LOOP]),
        ("fusion", timer.fusion, [_PLAIN_STEP, _ROW_LOOP]),
        (_PLAIN_LORA, timer.plain_lora_step, []),
        ("train", timer.train, [_PLAIN_LORA]),
        (_PLAIN_FORWARD, timer.plain_forward, []),
        ("eval", timer.evaluate, [_PLAIN_FORWARD]),
        ("grad-sim with cuDNN's attention", partial(timer.grad_sim, cudnn=True), [_GRAD_SIM]),
        ("grad-sim with padded rows", partial(timer.grad_sim, padded=True), [_GRAD_SIM]),
        (_FLOAT32, partial(timer.grad_sim_in_float32, tf32=False), []),
        ("grad-sim, two layers, TF32", partial(timer.grad_sim_in_float32, tf32=True), [_FLOAT32]),
    ]
    if importlib.util.find_spec("scipy"):
        timings.append(("fusion with its fit on the host", timer.whole_fusion, ["fusion", _PLAIN_STEP]))
    rates: dict[str, float] = {}

    def measure(name: str, timing: Callable[[], float], baselines: list[str]) -> Figures:
        rates[name] = timing()
        ratios = {f"times the {other}": rates[name] / rates[other] for other in baselines if other in rates}
        return {"tokens_per_second": rates[name], **ratios}

    found: Measurements = {timing[0]: partial(measure, *timing) for timing in timings}
    return found | {"profile of grad-sim": timer.profile_grad_sim, "profile of fusion": timer.profile_fusion}


class _Timer:
    """Each public method loads a model in bfloat16, and returns the tokens a second of one kind of work."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._rows = random_models.conversations(subject.timed_rows, subject.longest_row)
        self._few_rows = self._rows[: max(2, len(self._rows) // _FEWER_ROWS)]
        # Other rows, so that the timed ones bring new shapes, as a real pool's do.
        self._warm_up_rows = random_models.conversations(len(self._few_rows), subject.longest_row, seed=1)

    def plain_step(self) -> float:
        """Time forward and backward passes over every parameter, with no optimiser step."""
        job = self._plan("train")
        return self._time(job, partial(_run_plainly, job, plain.load(job.folder, "bfloat16")))

    def plain_lora_step(self) -> float:
        job = self._plan("train")
        network = networks.prepare(job.folder, None, Settings(), job.load_spec)

        def run(rows: Sequence[DatasetRow]) -> None:
            """Take the rows in steps of the size that Rowsift's trainer has."""
            optimizer = torch.optim.AdamW(
                [weight for weight in network.parameters() if weight.requires_grad], fused=True
            )
            for start in range(0, len(rows), Settings().batch_size):
                with torch.autocast(default_device().type, torch.bfloat16):
                    _run_plainly(job, network, rows[start : start + Settings().batch_size])
                optimizer.step()
                optimizer.zero_grad()

        return self._time(job, run)

    def plain_forward(self) -> float:
        job = self._plan("eval")
        return self._time(job, partial(_run_plainly, job, plain.load(job.folder, "bfloat16").requires_grad_(False)))

    def row_loop(self) -> float:
        job = self._plan("trace")
        network = plain.load(job.folder, "bfloat16")
        (reference_row,) = job.encode(self._rows[:1])
        reference = plain.gradient(network, plain.token_losses(network, reference_row).mean())

        def run(rows: Sequence[DatasetRow]) -> None:
            for row in job.encode(rows):
                gradient = plain.gradient(network, plain.token_losses(network, row).mean())
                float(plain.dot(reference, gradient) / plain.dot(gradient, gradient).sqrt())
                del gradient

        return self._time(job, run, self._few_rows)

    def grad_sim(self, *, cudnn: bool = False, padded: bool = False) -> float:
        job = self._plan("trace")
        work = self._grad_sim_work(job)
        # Loading a model has turned it off.
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        with mock.patch.object(packed_attention, "ARCHITECTURES", ()) if padded else nullcontext():
            return self._time(job, work)

    def grad_sim_in_float32(self, *, tf32: bool) -> float:
        job = self._subject.plan(replace(JOBS["trace"][0], precision="float32"), shallow=True)
        work = self._grad_sim_work(job)
        with matmul.tf32(allowed=tf32):
            return self._time(job, work, self._few_rows)

    def fusion(self) -> float:
        job = self._plan("fusion")
        return self._time(job, self._fusion_work(job))

    def whole_fusion(self) -> float:
        """Time the whole method, with its fit and its arithmetic on the host."""
        job = self._plan("fusion")
        return self._time(
            job, partial(score_in_memory, job.scoring_context(Fusion(), job.load_model(), self._rows[:2]))
        )

    def train(self) -> float:
        job = self._plan("train")
        settings = Settings(epochs=1)
        network = networks.prepare(job.folder, None, settings, job.load_spec)

        def run(rows: Sequence[DatasetRow]) -> None:
            trainer = job.make_trainer(network, job.encode(rows), settings)
            for _ in range(trainer.steps):
                trainer.step()

        return self._time(job, run)

    def evaluate(self) -> float:
        job = self._plan("eval")
        model = job.load_model()
        return self._time(job, lambda rows: model.likelihoods(job.encode(rows)))

    def profile_grad_sim(self) -> Figures:
        return self._profile(self._grad_sim_work(self._plan("trace")))

    def profile_fusion(self) -> Figures:
        return self._profile(self._fusion_work(self._plan("fusion")))

    def _plan(self, job_name: str) -> PlannedJob:
        workload, _ = JOBS[job_name]
        return self._subject.plan(replace(workload, precision="bfloat16"))

    def _grad_sim_work(self, job: PlannedJob) -> _Work:
        gradients = Gradients.for_model(job.load_model(), job.parameters)
        direction = gradients.weighted_sums(job.encode(self._rows[:1]), [[1.0]], unit=True)
        return lambda rows: gradients.dots(job.encode(rows), direction, unit=True)

    def _fusion_work(self, job: PlannedJob) -> _Work:
        return partial(read_fusion_features, job, job.load_model())

    def _time(self, job: PlannedJob, work: _Work, rows: Sequence[DatasetRow] | None = None) -> float:
        rows = rows or self._rows
        work(self._warm_up_rows)
        _wait_for_device()
        started = time.perf_counter()
        work(rows)
        _wait_for_device()
        seconds = time.perf_counter() - started
        return sum(len(row.ids) for row in job.encode(rows)) / seconds

    def _profile(self, work: _Work) -> Figures:
        """Return the milliseconds of the operators that take the device longest."""
        work(self._warm_up_rows)
        with profile(acc_events=True) as profiler:
            work(self._few_rows)
            _wait_for_device()
        measure = "self_cpu_time_total" if default_device().type == "cpu" else "self_device_time_total"
        operators = [event for event in profiler.key_averages() if event.key.startswith("aten::")]
        operators.sort(key=lambda event: -getattr(event, measure))
        return {
            "milliseconds": {event.key: getattr(event, measure) / 1000 for event in operators[:_PROFILED_OPERATORS]}
        }


def _run_plainly(job: PlannedJob, network: nn.Module, rows: Sequence[DatasetRow]) -> None:
    """Compute the rows' losses in padded batches, and their gradients unless the network is frozen."""
    for arguments in plain.padded_batches(job.encode(rows), _PLAIN_BATCH_TOKENS):
        loss = network(**arguments, use_cache=False).loss
        if loss.requires_grad:
            loss.backward()


def _wait_for_device() -> None:
    if default_device().type == "cuda":
        torch.cuda.synchronize()
