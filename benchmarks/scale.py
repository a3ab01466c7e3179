"""How near scoring comes to the processor's limit, what the services add, and how cost grows with the rows."""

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
from benchmarks.peers.jobs import Job
from benchmarks.peers.processes import Tool

# pythia-70m's weights in blocks and in its head, its layers and its width.
_BLOCKS, _HEAD, _LAYERS, _WIDTH = 18_874_368, 25_755_648, 6, 512
_LINEAR = r"\.(attention|mlp)\."


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def best_matrix_rate() -> float:
    """GFLOP/s in float32: the best of 60 products of three sizes, by either of torch's libraries."""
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
    """Three products for each block weight and token, two for each head weight and target, and causal attention."""
    tokens, rows = 500, data.web_pairs(34)
    operations = 6 * _BLOCKS * tokens + 4 * _HEAD * tokens / 2 + 6 * tokens**2 * _WIDTH * _LAYERS
    job = Job("dot", data.MODEL, rows[2:], rows[:2], _LINEAR)
    with closing(Tool("Rowsift")) as tool:
        tool.run(Job("dot", data.MODEL, rows[:1], rows[:1], _LINEAR), None)
        turns = [(best_matrix_rate(), 1e-9 * operations * len(rows) / tool.run(job, None).seconds) for _ in range(runs)]
    best = max(rate for rate, _ in turns)
    yield f"grad-dot on 500 tokens, {operations / 1e9:.0f} GFLOP a row; the best matrix rate is {best:.0f} GFLOP/s"
    yield f"  {spread([ours for _, ours in turns], '.0f')} GFLOP/s: {spread([ours / best for _, ours in turns], '.0%')}"


def overhead(runs: int) -> Iterator[str]:
    """The same job through the client, and as a plain call in one process with its rows in memory."""
    rows = data.alpaca_pairs(908)
    small, large = (Job("dot", data.MODEL, rows[8 : 8 + count], rows[:8], _LINEAR) for count in (90, 900))
    with closing(Tool("Rowsift")) as served, closing(Tool("Rowsift engine")) as bare:
        for tool in (served, bare):
            tool.run(Job("dot", data.MODEL, rows[:1], rows[:1], _LINEAR), None)
        smaller = [served.run(small, None) for _ in range(runs)]
        turns = [(served.run(large, None), bare.run(large, None)) for _ in range(runs)]
    whole, plain = ([run.seconds for run in side] for side in zip(*turns, strict=True))
    yield f"grad-dot on 900 short rows: {spread(whole, '.1f')} s through the services, {spread(plain, '.1f')} s without"
    yield f"  they add {spread([one / other - 1 for one, other in zip(whole, plain, strict=True)], '.1%')}"
    slower = statistics.median(whole) / statistics.median(run.seconds for run in smaller)
    fuller = max(run.peak_bytes for run, _ in turns) / max(run.peak_bytes for run in smaller)
    yield f"  against 90 rows: {slower:.1f} times the time and {fuller:.2f} times the memory"


def million(runs: int) -> Iterator[str]:
    """From a file to a file, on a new store and with the services' start. Rows are Alpaca's, paired anew at random."""
    rows, costs = data.alpaca_pairs(4000), {}
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            pool, scores, chosen = (Path(folder, name) for name in ("pool.jsonl", "scores.parquet", "chosen.jsonl"))
            draw = random.Random(0)
            with pool.open("w") as file:
                for _ in range(count):
                    print(json.dumps(draw.choice(rows) | {"completion": draw.choice(rows)["completion"]}), file=file)
            connect = partial(rowsift.connect, store=Path(folder, "store"), progress=False)
            costs[count] = [
                _cost(connect, "score", pool, rows[:16], method="bm25", output=scores),
                _cost(connect, "select", pool, scores, keep="10%", output=chosen),
            ]
    for name, few, many in zip(("bm25", "select"), *costs.values(), strict=True):
        yield f"{name} on a million rows: {many[0]:.0f} s and {many[1] / 1e9:.2f} GB"
        yield f"  against a tenth: {many[0] / few[0]:.1f} times the time and {many[1] / few[1]:.2f} times the memory"


def _cost(connect: Callable[[], rowsift.Client], command: str, *arguments: Any, **more: Any) -> tuple[float, int]:
    memory.count_anew(os.getpid())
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
        for line in part(arguments.runs) if arguments.only in (None, name) else ():
            print(line, flush=True)


if __name__ == "__main__":
    main()
