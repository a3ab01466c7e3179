"""Plots as inline SVG."""

import io
from typing import Any

_COLOURS = {"chosen": "#0b63ce", "bm25": "#b4590a", "untrained": "#1c2430", "random": "#6b7685"}
# Text stays text, and the same figures give the same bytes.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "rowsift", "font.size": 10.5, "text.parse_math": False}


def intervals(arms: list[dict[str, Any]], reference: float, label: str) -> str:
    """Each arm's value with its interval, in percent, beside a line at the reference value."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(8, 0.9 + 0.42 * len(arms)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(100 * reference, color=_COLOURS["random"], linestyle="--", linewidth=1)
        for place, arm in enumerate(arms):
            colour, (low, value, high) = _COLOURS[arm["role"]], (100 * arm[key] for key in ("low", "value", "high"))
            axes.plot([low, high], [place, place], color=colour, linewidth=2)
            axes.plot(value, place, "o", color=colour, markersize=8, clip_on=False)
            text = axes.annotate(f"{value:.1f}", (high, place), (7, 0), textcoords="offset points", va="center")
            text.set(color=colour, bbox={"color": "white", "pad": 1})
        axes.set_yticks(range(len(arms)), [arm["name"] for arm in arms])
        axes.set_ylim(len(arms) - 0.5, -0.5)
        axes.set_xlabel(label)
        axes.margins(x=0.1)
        axes.set_xticks([tick for tick in axes.get_xticks()[1:-1] if 0 <= tick <= 100])
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", color="#e4e8ee")
        axes.spines[["top", "right", "left"]].set_visible(False)
        image = io.StringIO()
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + image.getvalue().partition("<svg")[2]
