"""Measures how near scoring comes to the processor's limit, what the services add, and how cost grows with rows."""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import rowsift
from benchmarks import data, memory
from benchmarks.peers.jobs import PeerWorkload
from benchmarks.peers.processes import ToolProcess

# The shape of pythia-70m.
_BLOCK_WEIGHTS = 18_874_368
_HEAD_WEIGHTS = 25_755_648
_LAYERS = 6
_WIDTH = 512
_LINEAR = r"\.(attention|mlp)\."


def spread(values: list[float], form: str) -> str:
    """Return the median and the range of some values, as text in a number format."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def best_matrix_rate() -> float:
    """Return the GFLOP/s in float32: the best of 60 products of three sizes, by either of torch's libraries."""
    import torch

    def onednn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    def rate(product: Callable[..., torch.Tensor], size: int) -> float:
        x, weight = torch.randn(2, size, size)
        started = time.perf_counter()
        product(x, weight)
        return 2e-9 * size**3 / (time.perf_counter() - started)

    sizes = (768, 1024, 2048) * 10
    return max(rate(product, size) for product in (torch.nn.functional.linear, onednn) for size in sizes)


def efficiency(runs: int) -> Iterator[str]:
    """Yield lines on the share of the processor's matrix rate that grad-dot reaches on long rows."""
    tokens = 500
    rows = data.web_pairs(34)
    # Three products for each block weight and token, two for each head weight and target, and causal attention.
    operations = 6 * _BLOCK_WEIGHTS * tokens + 4 * _HEAD_WEIGHTS * tokens / 2 + 6 * tokens**2 * _WIDTH * _LAYERS
    job = PeerWorkload("dot", data.MODEL, rows[2:], rows[:2], _LINEAR)
    with closing(ToolProcess("Rowsift")) as tool:
        tool.run(PeerWorkload("dot", data.MODEL, rows[:1], rows[:1], _LINEAR), None)
        matrix_rates = []
        scoring_rates = []
        for _ in range(runs):
            matrix_rates.append(best_matrix_rate())
            scoring_rates.append(1e-9 * operations * len(rows) / tool.run(job, None).seconds)
    best = max(matrix_rates)
    yield f"grad-dot on 500 tokens, {operations / 1e9:.0f} GFLOP a row; the best matrix rate is {best:.0f} GFLOP/s"
    yield f"  {spread(scoring_rates, '.0f')} GFLOP/s: {spread([rate / best for rate in scoring_rates], '.0%')}"


def overhead(runs: int) -> Iterator[str]:
    """Yield lines that compare a job through the client with a plain call in one process, with its rows in memory."""
    rows = data.alpaca_pairs(908)
    small, large = (PeerWorkload("dot", data.MODEL, rows[8 : 8 + count], rows[:8], _LINEAR) for count in (90, 900))
    with closing(ToolProcess("Rowsift")) as served, closing(ToolProcess("Rowsift engine")) as bare:
        for tool in (served, bare):
            tool.run(PeerWorkload("dot", data.MODEL, rows[:1], rows[:1], _LINEAR), None)
        smaller = [served.run(small, None) for _ in range(runs)]
        turns = [(served.run(large, None), bare.run(large, None)) for _ in range(runs)]
    served_seconds = [served_run.seconds for served_run, _ in turns]
    bare_seconds = [bare_run.seconds for _, bare_run in turns]
    overheads = [served_run.seconds / bare_run.seconds - 1 for served_run, bare_run in turns]
    yield (
        f"grad-dot on 900 short rows: {spread(served_seconds, '.1f')} s through the services, "
        f"{spread(bare_seconds, '.1f')} s without"
    )
    yield f"  they add {spread(overheads, '.1%')}"
    time_ratio = statistics.median(served_seconds) / statistics.median(run.seconds for run in smaller)
    memory_ratio = max(run.peak_bytes for run, _ in turns) / max(run.peak_bytes for run in smaller)
    yield f"  against 90 rows: {time_ratio:.1f} times the time and {memory_ratio:.2f} times the memory"


def million(runs: int) -> Iterator[str]:
    """Yield lines on BM25 and `select` for a million rows: from file to file, with a new store and server each time.

    The rows are Alpaca's prompts and completions, paired at random.
    """
    rows = data.alpaca_pairs(4000)
    costs = {}
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            pool, scores, chosen = (Path(folder, name) for name in ("pool.jsonl", "scores.parquet", "chosen.jsonl"))
            generator = random.Random(0)
            with pool.open("w") as file:
                for _ in range(count):
                    row = generator.choice(rows) | {"completion": generator.choice(rows)["completion"]}
                    print(json.dumps(row), file=file)
            connect = partial(rowsift.connect, store=Path(folder, "store"), progress=False)
            costs[count] = [
                _cost(connect, "score", pool, rows[:16], method="bm25", output=scores),
                _cost(connect, "select", pool, scores, keep="10%", output=chosen),
            ]
    for name, tenth_cost, full_cost in zip(("bm25", "select"), *costs.values(), strict=True):
        seconds, peak_bytes = full_cost
        time_ratio, memory_ratio = (full / tenth for full, tenth in zip(full_cost, tenth_cost, strict=True))
        yield f"{name} on a million rows: {seconds:.0f} s and {peak_bytes / 1e9:.2f} GB"
        yield f"  against a tenth: {time_ratio:.1f} times the time and {memory_ratio:.2f} times the memory"


def _cost(connect: Callable[[], rowsift.Client], command: str, *arguments: Any, **more: Any) -> tuple[float, int]:
    """Return the seconds and the peak bytes of one call on a new client."""
    memory.reset_peaks(os.getpid())
    started = time.perf_counter()
    with connect() as client:
        getattr(client, command)(*arguments, **more)
        return time.perf_counter() - started, memory.peak_bytes(os.getpid())


def main() -> None:
    # The million rows go first, since this process's own memory counts there and the others load torch into it.
    parts = {part.__name__: part for part in (million, overhead, efficiency)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for name, part in parts.items():
        if arguments.only in (None, name):
            for line in part(arguments.runs):
                print(line, flush=True)


if __name__ == "__main__":
    main()
