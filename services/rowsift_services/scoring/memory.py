"""Describes the scoring service's jobs to the memory planner."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rowsift_services.fitting.job_memory import JobMemory
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference
from rowsift_services.plugins import Method
from rowsift_services.runtime.jobs.job import ExecutionSettings
from rowsift_services.runtime.store import manifests
from rowsift_services.runtime.store.store import Store

if TYPE_CHECKING:
    from rowsift_services.scoring.base_job import GradientSpec
    from rowsift_services.scoring.score_job import ScoreSpec

# A classifier reads chunks of at most this many tokens.
_CLASSIFIER_TOKENS = 512
# A judge puts instructions around each row, of about this many tokens.
_PROMPT_TOKENS = 512


def method_workload(method: Method, parameters: str | None = None) -> GradientScoring | Inference:
    """Return the workload of scoring one column with a method. `parameters` is None for the method's own default."""
    if method.model_kind == "classifier":
        return Inference(longest_row=_CLASSIFIER_TOKENS, is_classifier=True, checks_precision=True)
    if not method.needs_gradients:
        return Inference(reads_all_layers=method.reads_tokens, checks_precision=True)
    return GradientScoring(
        parameters=parameters or method.default_parameters,
        has_default_parameters=parameters is None,
        method=method,
    )


def score_memory(
    store: Store,
    spec: "ScoreSpec",
    method: Method,
    execution: ExecutionSettings,
    *,
    has_default_parameters: bool = False,
    columns: int = 1,
    block: int | None = None,
) -> JobMemory[GradientScoring | Inference]:
    """Describe a scoring job that runs a model. With no `block`, the planner chooses one."""
    assert spec.model
    workload = method_workload(method, spec.parameters)
    if isinstance(workload, GradientScoring):
        workload = replace(workload, has_default_parameters=has_default_parameters, columns=columns, block=block)
    return JobMemory(
        job_name=f"Scoring with {spec.method}",
        model=manifests.load(store, spec.model, "model"),
        workload=replace(
            workload, precision=spec.precision, allows_bfloat16=method.allows_bfloat16, quantization=spec.quantization
        ),
        execution=execution,
        datasets=[dataset for dataset in (spec.pool, spec.references) if dataset],
        encoding=spec.encoding,
        reads_test_items=not method.reads_tokens,
        added_tokens=0 if method.reads_tokens else _PROMPT_TOKENS,
    )


def index_memory(store: Store, spec: "GradientSpec", execution: ExecutionSettings) -> JobMemory[GradientScoring]:
    """Describe the making of an index, once its settings are those with which a trace fits."""
    memory = trace_memory(store, spec, execution)
    return replace(memory, job_name="Indexing", workload=replace(memory.workload, columns=0, scores_tokens=False))


def trace_memory(
    store: Store, spec: "GradientSpec", execution: ExecutionSettings, *, has_default_parameters: bool = False
) -> JobMemory[GradientScoring]:
    """Describe a trace. An index is resolved as one too, since it must have the settings of those that search it."""
    workload = GradientScoring(
        precision=spec.precision,
        quantization=spec.quantization,
        parameters=spec.parameters or "all",
        has_default_parameters=has_default_parameters,
        scores_tokens=True,
    )
    return JobMemory(
        job_name="Tracing",
        model=manifests.load(store, spec.model, "model"),
        workload=workload,
        execution=execution,
        datasets=[spec.pool],
        encoding=spec.encoding,
    )
