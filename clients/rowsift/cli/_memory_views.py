"""Formats memory plans as text for a person: the result of `fit`, and a dry run's steps."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import product
from typing import TYPE_CHECKING

from rowsift._shared.sizes import GIGABYTE, format_size
from rowsift.cli._views import format_table, join_paragraphs

if TYPE_CHECKING:
    from rowsift.results import FitRemedy, FitStep, FitSummary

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
        f"{summary['model']} ({_parameter_count(summary['parameter_count'])}){held_as} on a {summary['device']} with "
        f"{_size(summary['device_gb'])}, with rows of {summary['row_tokens']:,} tokens"
    )
    rows = []
    commands_by_note: dict[str, dict[str, None]] = {}
    for job in summary["jobs"]:
        command = _COMMANDS_BY_JOB.get(job["name"], job["name"])
        deciding = max(job["steps"], key=_demand)
        rows.append((command, _size(job["peak_gb"]), _verdict(deciding), *_plan_cells(deciding)))
        for note in _notes(job["steps"]):
            commands_by_note.setdefault(note, {})[command] = None
    notes = [f"{', '.join(commands)}: {note}" for note, commands in commands_by_note.items()]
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


def _notes(steps: Sequence["FitStep"]) -> list[str]:
    """Return the defaults that give way if a command would start, and what to change if it does not fit."""
    would_start = not any(step["refused"] for step in steps)
    notes = [" ".join(step["changes"]) for step in steps if step["changes"] and would_start]
    if misfits := [step for step in steps if not step["fits"]]:
        notes.append(_advice(sorted(misfits, key=_demand, reverse=True)))
    return notes


def _demand(step: "FitStep") -> tuple[bool, bool, float]:
    """Return a key to sort steps by. One that does not fit says more than one that merely uses what room there is."""
    return step["refused"], not step["fits"], step["peak_gb"]


def _advice(misfits: Sequence["FitStep"]) -> str:
    """Return what makes all of a command's steps fit, given those that do not, with the most demanding first."""
    largest = misfits[0]
    if len(misfits) == 1:
        options = [f"{remedy['flags']} ({_size(remedy['peak_gb'])})" for remedy in largest["remedies"]]
    else:
        options = _joint_remedies(misfits)
    device = f"a device with {_size(max(step['needed_gb'] or 0 for step in misfits))}"
    remedy = f"Give {' or '.join(options)}, or use {device}." if options else f"Use {device}."
    risk = "" if largest["refused"] else ", and may run out of memory"
    return f"{largest['step']} needs {_size(largest['peak_gb'])}{risk}. {remedy}"


def _joint_remedies(steps: Sequence["FitStep"]) -> list[str]:
    """Return the smallest sets of flags that hold a remedy for every step.

    The largest step's remedies may not do, since another step may need shorter rows even when quantised.
    """
    merged = [_merge_flags(remedies) for remedies in product(*(step["remedies"] for step in steps))]
    smallest = [flags for flags in merged if not any(other.keys() < flags.keys() for other in merged)]
    return list(dict.fromkeys(" ".join(f"{name} {value}" for name, value in flags.items()) for flags in smallest))


def _merge_flags(remedies: Iterable["FitRemedy"]) -> dict[str, str]:
    """Return the value of each flag in some remedies. Of two sizes the smaller stands, and otherwise the first."""
    values: dict[str, str] = {}
    for remedy in remedies:
        words = remedy["flags"].split()
        for name, value in zip(words[::2], words[1::2], strict=True):
            earlier = values.setdefault(name, value)
            if value.isdecimal():
                values[name] = min(earlier, value, key=int)
    return values


def _wrapped(notes: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(note, _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False) for note in notes)


def _parameter_count(count: int) -> str:
    return f"{count / 1e9:,.2f}B parameters" if count >= 10**9 else f"{count / 1e6:.3g}M parameters"


def _size(gigabytes: float) -> str:
    return format_size(gigabytes * GIGABYTE)
