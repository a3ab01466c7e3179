"""Evaluates models on originals and on their variants, in the same way, and sets the results side by side."""

import os
from collections.abc import Sequence
from typing import Any

from rowsift import _outputs
from rowsift._artifact import Artifact
from rowsift._places import StrPath
from rowsift._variant_steps import Names, VariantSteps, listed
from rowsift.errors import InputError
from rowsift.workflows._evaluation import Benchmark
from rowsift.workflows._findings import name_of


def run(
    steps: VariantSteps,
    benchmark: Benchmark,
    models: Sequence[Any],
    variants: Sequence[Any],
    *,
    metric: str,
    exclude: Names,
    report: StrPath | None,
) -> Artifact:
    if len(variants) > 2:
        raise InputError(f"--variants is given {len(variants)} times. Give one set, or two to compare.")
    if metric not in ("acc", "acc_norm"):
        raise InputError(f"--metric cannot be {metric!r}. Give acc or acc_norm.")
    if benchmark.by_loss:
        raise InputError("Variants are right or wrong, and a loss is neither. Give another --mode.")
    given = [steps.dataset(one, "variants") for one in variants]
    steps.check_columns()
    items, limit = benchmark.items, benchmark.spec["limit"]
    sets = [steps.join(benchmark=items, variants=one, limit=limit, exclude=listed(exclude)) for one in given]
    fetched, results = dict(zip(_names(models), map(steps.subject, models), strict=True)), []
    for name, subject in fetched.items():
        spec = {**benchmark.spec, **subject, "limit": None}
        originals = steps.evaluate(f"Evaluating {name}", **spec | {"limit": limit})
        changed = [steps.evaluate(f"Evaluating {name} on variants", **spec | {"benchmark": one}).id for one in sets]
        results.append({"name": name, "originals": originals.id, "variants": changed})
    measured = steps.robustness(results, metric)
    if report is not None:
        from rowsift.reports import _robustness

        page = _robustness.render(
            measured.summary,
            measured.records(),
            dict(zip(_names(variants), (one.records() for one in sets), strict=True)),
            benchmark=benchmark.name,
            notices=steps.notices,
        )
        _outputs.write_text(report, page)
    return measured


def _names(sources: Sequence[Any]) -> list[str]:
    """Short names that tell the sources apart."""
    names = [name_of(one) or "" for one in sources]
    if len(set(names)) < len(names):
        names = [
            "/".join(os.fspath(one).rstrip("/").split("/")[-2:]) if isinstance(one, str | os.PathLike) else name
            for one, name in zip(sources, names, strict=True)
        ]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, start=1)]
