"""Formats memory plans as text for a person: the result of `fit`, and a dry run's steps."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rowsift._shared.sizes import GIGABYTE, format_size
from rowsift.cli._views import format_table, join_paragraphs

if TYPE_CHECKING:
    from rowsift.results import FitStep, FitSummary

_PLAN_HEADING = ("precision", "batch tokens", "checkpointing", "parameters")
# The jobs that are a command with some flags.
_COMMANDS_BY_JOB = {
    "grad-sim": "score --method grad-sim",
    "train-full": "train --tuning full",
    "eval-generation": "eval --mode generation",
}
_LINE_WIDTH = 110


def format_fit(summary: "FitSummary") -> str:
    """Return a table of what each command would use, and what to change for those that do not fit."""
    held_as = f" in {summary['quantization']}" if summary["quantization"] else ""
    title = (
        f"{summary['model']}{held_as} on a {summary['device']} with {_size(summary['device_gb'])}, with rows of "
        f"{summary['row_tokens']:,} tokens"
    )
    rows = []
    commands_by_advice: dict[str, dict[str, None]] = {}
    for job in summary["jobs"]:
        command = _COMMANDS_BY_JOB.get(job["name"], job["name"])
        # A step that does not fit says more than one that merely uses what room there is.
        deciding = max(job["steps"], key=lambda step: (step["refused"], not step["fits"], step["peak_gb"]))
        rows.append((command, _size(job["peak_gb"]), _verdict(deciding), *_plan_cells(deciding)))
        for step in job["steps"]:
            if advice := _advice(step):
                commands_by_advice.setdefault(advice, {})[command] = None
    notes = [f"{', '.join(commands)}: {advice}" for advice, commands in commands_by_advice.items()]
    return join_paragraphs(
        title,
        format_table(("command", "peak", "fits", *_PLAN_HEADING), *rows),
        _wrapped(notes),
        "These are estimates. A command with several steps shows the settings of its largest.",
    )


def format_planned_steps(steps: Sequence["FitStep"]) -> str:
    """Return a table of each step's planned memory, or nothing if no step was planned."""
    if not steps:
        return ""
    rows = [(step["step"], f"{step['row_tokens']:,}", _size(step["peak_gb"]), *_plan_cells(step)) for step in steps]
    return format_table(("step", "longest row", "planned peak", *_PLAN_HEADING), *rows)


def _plan_cells(step: "FitStep") -> tuple[str, ...]:
    checkpointing = "yes" if step["checkpointing"] else "no"
    return step["precision"], f"{step['batch_tokens']:,}", checkpointing, step["parameters"] or ""


def _verdict(step: "FitStep") -> str:
    if step["fits"]:
        return "yes"
    return "no" if step["refused"] else "unsure"


def _advice(step: "FitStep") -> str:
    """Return what is changed so that a step fits, or else what the user can change."""
    if step["fits"]:
        return " ".join(step["changes"])
    assert step["needed_gb"]
    options = [f"{remedy['flags']} ({_size(remedy['peak_gb'])})" for remedy in step["remedies"]]
    device = f"a device with {_size(step['needed_gb'])}"
    remedy = f"Give {' or '.join(options)}, or use {device}." if options else f"Use {device}."
    risk = "" if step["refused"] else ", and may run out of memory"
    return f"{step['step']} needs {_size(step['peak_gb'])}{risk}. {remedy}"


def _wrapped(notes: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(note, _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False) for note in notes)


def _size(gigabytes: float) -> str:
    return format_size(gigabytes * GIGABYTE)
