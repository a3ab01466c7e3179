"""The report of `curate`. It is made from the summary alone."""

from typing import Any

from rowsift.reports import _pages, _plots


def render(summary: dict[str, Any]) -> str:
    label = f"{summary['metric']}, %"
    plot = _plots.intervals(summary["arms"], summary["random_mean"], label) if summary["arms"] else None
    return _pages.render("curate", summary, plot=plot)
