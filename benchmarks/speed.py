"""Times Rowsift beside bergson, dattri-llm, kronfluence, lm-eval and DATE-LM's row loop, once their results agree."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import data
from benchmarks.peers import processes
from benchmarks.peers.jobs import PeerWorkload
from benchmarks.peers.processes import TimedRun, ToolProcess

_BLOCK_LAYERS = r"\.(attention|mlp)\."
_ATTENTION_LAYERS = r"\.attention\."
_SMOL = "HuggingFaceTB/SmolLM2-135M"
_LIBRARIES = ("bergson", "dattri-llm", "kronfluence")
_LOOPS = ("row loop", "row loop, on huge pages")
# How far two tools' scores may differ, as a share of their range.
# All are in float32, and pythia-70m's large activations magnify its rounding.
_TOLERANCE = 0.02
# The tools' EK-FACs differ in which tokens they fit on, and in how they weigh rows of different lengths.
_MIN_CORRELATION = 0.9
# A search for the best batch size starts near this many tokens.
_FIRST_TOKENS = 512


@dataclass(frozen=True)
class Race:
    """A job, and the peers that Rowsift is timed against on it."""

    job: PeerWorkload
    peers: Sequence[str]
    # About how many tokens a row has.
    row_tokens: int = 44
    # The row loop takes the same time for a row however many there are, so it scores only every nth.
    stride: int = 1


def make_races(scale: int) -> dict[str, Race]:
    """Return every race by its name. `scale` multiplies the numbers of rows."""
    short = data.alpaca_pairs(8 + 384 * scale)
    long = data.web_pairs(2 + 16 * scale)

    def on_short(kind: str, rows: int, layers: str | None = _BLOCK_LAYERS, model: str = data.MODEL) -> PeerWorkload:
        return PeerWorkload(kind, model, short[8 : 8 + rows * scale], short[:8], layers)

    races = {}
    for kind, peers in (("dot", _LIBRARIES), ("cosine", _LIBRARIES[:2])):
        races[f"{kind}-short"] = Race(on_short(kind, 192), peers)
        races[f"{kind}-long"] = Race(PeerWorkload(kind, data.MODEL, long[2:], long[:2], _BLOCK_LAYERS), peers, 500)
    races["loop-pythia"] = Race(on_short("cosine", 192, None), _LOOPS, stride=12)
    races["loop-smol"] = Race(on_short("cosine", 64, None, _SMOL), _LOOPS, stride=16)
    races["ekfac"] = Race(on_short("ekfac", 48, _ATTENTION_LAYERS), _LIBRARIES)
    races["index"] = Race(replace(on_short("index", 128), references=[]), _LIBRARIES[:2])
    for task, items in zip(data.TASKS, (240, 120, 200), strict=True):
        races[task.partition("/")[2]] = Race(
            PeerWorkload("eval", data.MODEL, task=task, items=items * scale), ["lm-eval"], 32
        )
    return races


def best_batch(tool: ToolProcess, race: Race) -> int | None:
    """Return a tool's best batch size, by halving or doubling it while a third of the job gets faster.

    That also warms the tool up.
    """
    job = race.job
    # The fit's eigenvectors take the same long time at any batch size.
    kind = "dot" if job.kind == "ekfac" and len(tool.batches) > 1 else job.kind
    warm_up = replace(job, kind=kind, pool=job.pool[:2], references=job.references[:1], items=2)
    tool.run(warm_up, _first_batch(tool, race))
    if len(tool.batches) == 1:
        return tool.batches[0]
    sample = replace(job, kind=kind, pool=job.pool[::3], references=job.references[:1], items=job.items // 3)
    sizes = [size for size in tool.batches if tool.unit == "rows" or size >= max(race.row_tokens, 128)]
    seconds: dict[int, float] = {}
    best = sizes.index(_first_batch(tool, race))
    while True:
        untried = [index for index in (best, best - 1, best + 1) if 0 <= index < len(sizes) and index not in seconds]
        if not untried:
            return sizes[best]
        for index in untried:
            seconds[index] = tool.run(sample, sizes[index]).seconds
        best = min(seconds, key=seconds.__getitem__)


def _first_batch(tool: ToolProcess, race: Race) -> int | None:
    wanted = _FIRST_TOKENS / (race.row_tokens if tool.unit == "rows" else 1)
    return min(tool.batches, key=lambda size: abs(np.log((size or 1) / wanted)))


def check_agreement(race: Race, ours: TimedRun, theirs: TimedRun) -> tuple[bool, str]:
    """Return whether a peer's results agree with Rowsift's, and a phrase on how closely."""
    our_values = np.array(ours.values)[:: race.stride]
    their_values = np.array(theirs.values)
    if race.job.kind == "index":
        return True, "its own sketch"
    if race.job.kind == "eval":
        differing = int((our_values != their_values).sum())
        return not differing, f"{differing} of {len(our_values)} item scores differ"
    if race.job.kind == "ekfac":
        correlation = np.corrcoef(our_values, their_values)[0, 1]
        return correlation >= _MIN_CORRELATION, f"correlation {correlation:.3f}"
    error = np.abs(our_values - their_values).max() / np.ptp(ours.values)
    return error <= _TOLERANCE, f"within {error:.2%} of the range"


def compete(race: Race, runs: int) -> bool:
    """Time every tool, print a line for each, and return whether all agreed with Rowsift.

    The tools take turns, so that a slow minute counts against none of them.
    """
    with ExitStack() as stack:
        tools = {}
        for name in ("Rowsift", *race.peers):
            tool = ToolProcess(name.partition(",")[0], huge_pages=name != _LOOPS[0])
            tools[name] = stack.enter_context(closing(tool))
        batches = {name: best_batch(tool, race) for name, tool in tools.items()}
        peer_job = replace(race.job, pool=race.job.pool[:: race.stride])
        jobs = dict.fromkeys(race.peers, peer_job) | {"Rowsift": race.job}
        turns = [{name: tool.run(jobs[name], batches[name]) for name, tool in tools.items()} for _ in range(runs)]
    counts = {name: job.items or len(job.pool) + len(job.references) for name, job in jobs.items()}
    rates = {name: [counts[name] / turn[name].seconds for turn in turns] for name in tools}
    agreed = True
    for name, tool_rates in rates.items():
        speed = statistics.median(tool_rates)
        line = f"  {name:24}{speed:7.2f} a second ({min(tool_rates):.2f} to {max(tool_rates):.2f})"
        line += f"  {max(turn[name].peak_bytes for turn in turns) / 1e9:.2f} GB"
        if name in race.peers:
            agrees, closeness = check_agreement(race, turns[0]["Rowsift"], turns[0][name])
            verdict = f"Rowsift is {statistics.median(rates['Rowsift']) / speed:.2f}x" if agrees else "NOT COMPARABLE"
            line += f"  batch of {batches[name]} {tools[name].unit}; {closeness}; {verdict}"
            # Another curvature is another method, and no fault of either tool's.
            agreed &= agrees or race.job.kind == "ekfac"
        print(line, flush=True)
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the races to run; default: all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows, for a faster machine")
    arguments = parser.parse_args()
    races = make_races(arguments.scale)
    if unknown := set(arguments.only) - set(races):
        parser.error(f"There is no race {unknown.pop()!r}. Give some of {', '.join(races)}.")
    processes.install()
    agreed = True
    for name in arguments.only or races:
        print(name, flush=True)
        agreed &= compete(races[name], arguments.runs)
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
