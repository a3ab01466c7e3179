"""Checks Rowsift's values, memory and speed on a GPU. Each part writes a result file."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.gpu_check.parts import PARTS, run_part


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}. The default is all.")
    parser.add_argument("--small", action="store_true", help="Use tiny models, which need no GPU.")
    parser.add_argument("--only", default="", help="Run only the measurements whose names contain this.")
    parser.add_argument("--output", type=Path, default=Path("out/gpu-check"), help="The folder for the results.")
    default_cache = Path(tempfile.gettempdir()) / "rowsift-gpu-check"
    parser.add_argument("--cache", type=Path, default=default_cache, help="The folder for 45 GB of random weights.")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    if not options.small and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Check the driver, or give --small to try the same code on tiny models.")

    transformers.logging.disable_progress_bar()
    failed = [
        part
        for part in options.parts or PARTS
        if not run_part(part, options.output, options.cache, small=options.small, only=options.only)
    ]
    verdict = f"These parts failed: {', '.join(failed)}." if failed else "Every part passed."
    print(f"{verdict} The results are in {options.output}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
