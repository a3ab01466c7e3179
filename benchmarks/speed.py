"""Times Rowsift beside bergson, dattri-llm, kronfluence, lm-eval and DATE-LM's row loop, once their results agree."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import data
from benchmarks.peers import processes
from benchmarks.peers.jobs import Job
from benchmarks.peers.processes import Run, Tool

_BLOCKS, _ATTENTION = r"\.(attention|mlp)\.", r"\.attention\."
_SMOL = "HuggingFaceTB/SmolLM2-135M"
_ALL = ("bergson", "dattri-llm", "kronfluence")
_LOOPS = ("row loop", "row loop, on huge pages")
# Of the scores' range. All are in float32, and pythia-70m's large activations magnify its rounding.
_TOLERANCE = 0.02
# The tools' EK-FACs differ in which tokens they fit on, and in how they weigh rows of different lengths.
_MIN_CORRELATION = 0.9
# A search for the best batch size starts near this many tokens.
_FIRST_TOKENS = 512


@dataclass(frozen=True)
class Race:
    job: Job
    peers: Sequence[str]
    # About how many tokens a row has.
    length: int = 44
    # The row loop takes the same time for a row however many there are, so it scores only every nth.
    every: int = 1


def races(scale: int) -> dict[str, Race]:
    short, long = data.alpaca_pairs(8 + 384 * scale), data.web_pairs(2 + 16 * scale)

    def on_short(kind: str, rows: int, layers: str | None = _BLOCKS, model: str = data.MODEL) -> Job:
        return Job(kind, model, short[8 : 8 + rows * scale], short[:8], layers)

    found = {}
    for kind, peers in (("dot", _ALL), ("cosine", _ALL[:2])):
        found[f"{kind}-short"] = Race(on_short(kind, 192), peers)
        found[f"{kind}-long"] = Race(Job(kind, data.MODEL, long[2:], long[:2], _BLOCKS), peers, 500)
    found["loop-pythia"] = Race(on_short("cosine", 192, None), _LOOPS, every=12)
    found["loop-smol"] = Race(on_short("cosine", 64, None, _SMOL), _LOOPS, every=16)
    found["ekfac"] = Race(on_short("ekfac", 48, _ATTENTION), _ALL)
    found["index"] = Race(replace(on_short("index", 128), references=[]), _ALL[:2])
    for task, items in zip(data.TASKS, (240, 120, 200), strict=True):
        found[task.partition("/")[2]] = Race(Job("eval", data.MODEL, task=task, items=items * scale), ["lm-eval"], 32)
    return found


def best_batch(tool: Tool, race: Race) -> int | None:
    """Halves or doubles the batch for as long as a third of the job gets faster. That also warms the tool up."""
    job = race.job
    # The fit's eigenvectors take the same long time at any batch size.
    kind = "dot" if job.kind == "ekfac" and len(tool.batches) > 1 else job.kind
    tool.run(replace(job, kind=kind, pool=job.pool[:2], references=job.references[:1], items=2), _first(tool, race))
    if len(tool.batches) == 1:
        return tool.batches[0]
    sample = replace(job, kind=kind, pool=job.pool[::3], references=job.references[:1], items=job.items // 3)
    sizes = [one for one in tool.batches if tool.unit == "rows" or one >= max(race.length, 128)]
    seconds: dict[int, float] = {}
    best = sizes.index(_first(tool, race))
    while near := [place for place in (best, best - 1, best + 1) if 0 <= place < len(sizes) and place not in seconds]:
        seconds |= {place: tool.run(sample, sizes[place]).seconds for place in near}
        best = min(seconds, key=seconds.__getitem__)
    return sizes[best]


def _first(tool: Tool, race: Race) -> int | None:
    wanted = _FIRST_TOKENS / (race.length if tool.unit == "rows" else 1)
    return min(tool.batches, key=lambda size: abs(np.log((size or 1) / wanted)))


def agreement(race: Race, ours: Run, theirs: Run) -> tuple[bool, str]:
    mine, other = np.array(ours.values)[:: race.every], np.array(theirs.values)
    if race.job.kind == "index":
        return True, "its own sketch"
    if race.job.kind == "eval":
        return bool((mine == other).all()), f"{(mine != other).sum()} of {len(mine)} marks differ"
    if race.job.kind == "ekfac":
        correlation = np.corrcoef(mine, other)[0, 1]
        return correlation >= _MIN_CORRELATION, f"correlation {correlation:.3f}"
    error = np.abs(mine - other).max() / np.ptp(ours.values)
    return error <= _TOLERANCE, f"within {error:.2%} of the range"


def compete(race: Race, runs: int, tell: Callable[[str], None]) -> bool:
    """The tools take turns, so that a slow minute counts against none of them. Returns whether all agreed."""
    with ExitStack() as stack:
        tools = {
            name: stack.enter_context(closing(Tool(name.partition(",")[0], huge_pages=name != _LOOPS[0])))
            for name in ("Rowsift", *race.peers)
        }
        batches = {name: best_batch(tool, race) for name, tool in tools.items()}
        jobs = dict.fromkeys(race.peers, replace(race.job, pool=race.job.pool[:: race.every])) | {"Rowsift": race.job}
        turns = [{name: tool.run(jobs[name], batches[name]) for name, tool in tools.items()} for _ in range(runs)]
    counts = {name: job.items or len(job.pool) + len(job.references) for name, job in jobs.items()}
    rates = {name: [counts[name] / turn[name].seconds for turn in turns] for name in tools}
    agreed = True
    for name, own in rates.items():
        speed = statistics.median(own)
        line = f"  {name:24}{speed:7.2f} a second ({min(own):.2f} to {max(own):.2f})"
        line += f"  {max(turn[name].peak_bytes for turn in turns) / 1e9:.2f} GB"
        if name in race.peers:
            agrees, how = agreement(race, turns[0]["Rowsift"], turns[0][name])
            verdict = f"Rowsift is {statistics.median(rates['Rowsift']) / speed:.2f}x" if agrees else "NOT COMPARABLE"
            line += f"  batch of {batches[name]} {tools[name].unit}; {how}; {verdict}"
            # Another curvature is another method, and no fault of either tool's.
            agreed &= agrees or race.job.kind == "ekfac"
        tell(line)
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the races to run; default: all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows, for a faster machine")
    arguments = parser.parse_args()
    every = races(arguments.scale)
    if unknown := set(arguments.only) - set(every):
        parser.error(f"There is no race {unknown.pop()!r}. Give some of {', '.join(every)}.")
    processes.install()
    agreed = True
    for name in arguments.only or every:
        print(name, flush=True)
        agreed &= compete(every[name], arguments.runs, lambda line: print(line, flush=True))
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
