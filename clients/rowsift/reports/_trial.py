"""The report of `curate`, `harden` and `clean`. It is made from the summary alone."""

from typing import Any

from rowsift.reports import _pages, _plots


def render(summary: dict[str, Any]) -> str:
    plot = _plots.intervals(summary["arms"], summary["random_mean"], summary["metric"]) if summary["arms"] else None
    return _pages.render(summary["workflow"], summary, plot=plot)
