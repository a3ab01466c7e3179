"""Sets what `curate --dry-run` foresees beside the time and memory of the real run."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import curation, data


def chat(folder: Path) -> list[str]:
    """A small model scores, a larger one trains, and there are two benchmarks."""
    rows = data.short_instructions("chat/dolly_3k.json", 716)
    questions = data.read("benchmarks/arc_easy/validation.jsonl")[:100]
    data.write(folder, {"pool": rows[:600], "references": rows[600:616], "held-out": rows[616:], "arc": questions})
    return (
        "curate pool.jsonl --reference references.jsonl --benchmark loss:held-out.jsonl --benchmark arc.jsonl "
        f"--method grad-sim --score-model {data.MODEL} --model HuggingFaceTB/SmolLM2-135M --dedupe -o curated"
    ).split()


def run(folder: Path, arguments: list[str]) -> tuple[dict[str, Any], float, int]:
    """On an empty store: the output, the seconds, and the most that any of its processes held."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "rowsift", *arguments, "--store", store, "--json"]
        process = subprocess.Popen(command, cwd=folder, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed.")
        output.seek(0)
        return json.load(output), time.monotonic() - started, 1024 * usage.ru_maxrss


def main() -> None:
    runs = {"mixed": lambda folder: curation.prepare(folder, curation.mixed_pool()), "chat": chat}
    for name, prepare in runs.items():
        arguments = prepare(folder := Path("out", f"dry-run-{name}"))
        plan, planning, _ = run(folder, [*arguments, "--dry-run"])
        summary, seconds, peak = run(folder, arguments)
        print(
            f"{name}: foreseen {plan['seconds']:.0f} s and {plan['peak_bytes'] / 1e9:.2f} GB, in {planning:.0f} s; "
            f"real {seconds:.0f} s and {peak / 1e9:.2f} GB; time ratio {plan['seconds'] / seconds:.2f}\n"
            f"  {summary['sentence']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
