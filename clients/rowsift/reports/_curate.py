"""The report of `curate`. It is made from the summary alone."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rowsift._terminal import printable
from rowsift.reports import _plots


def render(summary: dict[str, Any]) -> str:
    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters |= {
        "number": "{:,}".format,
        "percent": lambda share: f"{100 * share:.1f}",
        "points": lambda share: f"{100 * share:+.1f}",
        "printable": printable,
    }
    label = f"{summary['metric']}, %"
    plot = _plots.intervals(summary["arms"], summary["random_mean"], label) if summary["arms"] else None
    return pages.get_template("curate.html.jinja").render(summary, plot=plot)
