"""Times grad-sim against DATE-LM's row-by-row loop, on the same rows and parameters, once their scores agree."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import rowsift
from benchmarks import data

Rows = list[dict[str, Any]]
_REFERENCES = 8
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"


def row_loop(pool: Rows, references: Rows) -> tuple[float, list[float], float]:
    """One backward pass for each row, its gradient flattened, and a cosine. Returns seconds, scores and mean tokens.

    The references are folded into one vector first, which is the loop at its cheapest.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(data.MODEL, dtype=torch.float32).to(device).eval()
    tokenizer, lengths = AutoTokenizer.from_pretrained(data.MODEL), []

    def unit_gradient(row: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token, return_offsets_mapping=True)
        ids = torch.tensor([tokens.input_ids], device=device)
        prompt = torch.tensor([[end <= len(row["prompt"]) for _, end in tokens.offset_mapping]], device=device)
        lengths.append(ids.numel())
        model.zero_grad()
        model(input_ids=ids, labels=ids.masked_fill(prompt, -100)).loss.backward()
        gradient = torch.cat([value.grad.flatten() for value in model.parameters()])
        return gradient, gradient.dot(gradient).sqrt() + 1e-8

    unit_gradient(pool[0])
    started = time.perf_counter()
    target = sum(gradient / norm for gradient, norm in map(unit_gradient, references)) / len(references)
    scores = [float(gradient.dot(target) / norm) for gradient, norm in map(unit_gradient, pool)]
    return time.perf_counter() - started, scores, statistics.mean(lengths)


def in_own_process(pool: Rows, references: Rows, *, huge_pages: bool) -> tuple[float, list[float], float]:
    """torch reads its allocator's setting once, as it starts."""
    os.environ[_HUGE_PAGES] = str(int(huge_pages))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(row_loop, pool, references).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000, help="rows that Rowsift scores")
    parser.add_argument("--loop-rows", type=int, default=100, help="of which the loop scores an even sample")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    rows = data.alpaca_pairs(_REFERENCES + arguments.rows)
    references, pool = rows[:_REFERENCES], rows[_REFERENCES:]
    step = max(1, len(pool) // arguments.loop_rows)
    rates: dict[str, list[float]] = {"Rowsift": [], "Row loop": [], "Row loop on huge pages": []}
    with tempfile.TemporaryDirectory() as store, rowsift.connect(store=Path(store), progress=False) as client:
        settings: dict[str, Any] = {"method": "grad-sim", "model": data.MODEL, "precision": "float32", "fresh": True}
        # Neither side is timed while it imports its libraries or loads the model.
        client.score(pool[:8], references, **settings)
        for _ in range(arguments.runs):
            started = time.perf_counter()
            ours = [record["score"] for record in client.score(pool, references, **settings).records()]
            rates["Rowsift"].append((len(pool) + _REFERENCES) / (time.perf_counter() - started))
            for name in list(rates)[1:]:
                seconds, theirs, tokens = in_own_process(pool[::step], references, huge_pages="huge" in name)
                rates[name].append((len(theirs) + _REFERENCES) / seconds)
                error = np.abs(np.array(ours[::step]) - theirs).max()
                # Both are in float32, and pythia-70m's large activations magnify its rounding.
                if not error < 0.02 * np.ptp(theirs):
                    sys.exit(f"The scores differ by {error:.2g}, so their times cannot be compared.")
    print(f"{data.MODEL}, all parameters, float32, {tokens:.0f} tokens a row; scores agree within {error:.1g}")
    for name, values in rates.items():
        speed = statistics.median(values)
        ratio = statistics.median(rates["Rowsift"]) / speed
        print(f"{name:24}{speed:6.2f} rows/s ({min(values):.2f} to {max(values):.2f}); Rowsift is {ratio:.1f}x")


if __name__ == "__main__":
    main()
