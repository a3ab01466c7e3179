"""How figures are written: an accuracy in percent, a loss as it is, and a count with its noun."""

NAMES = {
    "acc": "accuracy",
    "acc_norm": "length-normalised accuracy",
    "loss": "loss",
    "ara": "accuracy on held-out variants",
}


def is_share(metric: str) -> bool:
    return metric not in ("loss", "perplexity")


def value(number: float, metric: str = "acc") -> str:
    """Format a metric's value."""
    return f"{100 * number:.1f}" if is_share(metric) else f"{number:.3f}"


def change(number: float, metric: str = "acc") -> str:
    """Format a change in a metric, with its sign."""
    return f"{100 * number:+.1f}" if is_share(metric) else f"{number:+.3f}"


def unit(metric: str) -> str:
    """Return the unit of a change in a metric."""
    return "points" if is_share(metric) else "nats"


def heading(metric: str) -> str:
    """Return a table's heading for a metric, with its unit."""
    name = metric if metric.startswith(("acc", "loss")) else metric.upper()
    return f"{name}, {'%' if is_share(metric) else 'nats'}"


def count_rows(count: int) -> str:
    """Format a number of rows, as in "1 row" and "2,000 rows"."""
    return "1 row" if count == 1 else f"{count:,} rows"
