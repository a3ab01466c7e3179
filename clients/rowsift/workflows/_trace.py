"""Finds the rows behind an answer: through an index if there is one, and otherwise by scoring every row."""

from collections.abc import Mapping

from rowsift._io import outputs
from rowsift._run.artifact import Artifact
from rowsift._run.fields import GradientFields, TraceFields
from rowsift._run.run import Run
from rowsift.errors import InputError
from rowsift.options import StrPath, TraceOptions
from rowsift.results import TraceSummary


def trace(
    run: Run, gradients: GradientFields, question: Mapping[str, str], options: TraceOptions
) -> Artifact[TraceSummary]:
    """Return the rows whose gradients are most like that of a question's completion.

    `gradients` has the pool, the model, and the settings that an index must share.
    """
    if not question["completion"].strip():
        raise InputError("The completion is empty. Give the answer whose source you want in --completion.")
    question_row = run.read_dataset([dict(question)], "question", as_is=True)
    spec: TraceFields = {
        "question": question_row,
        "top": options["top"],
        "shortlist": options["shortlist"],
        "index": None,
        "scores": None,
        **gradients,
    }

    index = options["index"]
    if index is None:
        index = run.find_stored_index(**gradients)
    if index:
        spec["index"] = index if isinstance(index, str) else index.id
        return run.trace(**spec)

    if options["shortlist"]:
        run.notice("No index is used, so every row is scored and --shortlist is ignored.")
    exact = check(run, spec)
    spec["scores"] = run.score("Scoring every row", None, references=question_row, method="grad-sim", **exact)
    return run.trace(**spec)


def check(run: Run, spec: TraceFields) -> GradientFields:
    """Check a trace that has no index, and return the fields with which every row is scored for it.

    They have the trace's own precision and parameters. Left to itself, scoring might choose others.
    """
    plan = run.check_trace(**spec)
    exact: GradientFields = {
        "pool": spec["pool"],
        "model": spec["model"],
        "parameters": plan.parameters,
        "precision": plan.precision,
        "quantization": spec["quantization"],
        "encoding": spec["encoding"],
    }
    run.check_score(None, references=spec["question"], method="grad-sim", **exact)
    return exact


def write_report(traced: Artifact[TraceSummary], question: Mapping[str, str], output: StrPath) -> None:
    """Write the rows that were found as an HTML page."""
    # Jinja is slow to import, and most traces have no report.
    from rowsift.reports import _trace as report

    outputs.write_text(output, report.render(traced.summary, traced.records(), question, traced.notices))
