"""Runs one check on one model, and keeps its result file up to date, so that a stopped part loses nothing."""

import gc
import json
import platform
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.gpu_check import agreement, memory, speed
from benchmarks.gpu_check.subjects import MODELS, Figures, Subject
from rowsift_services.modeling.devices import default_device

_CHECKS = {"agreement": agreement.measurements, "memory": memory.measurements, "speed": speed.measurements}
PARTS = [f"{check}-{model}" for model in MODELS for check in _CHECKS]
# No measurement starts after this, so that a part ends within eight minutes.
_LAST_START_SECONDS = 6 * 60


def run_part(part: str, output: Path, cache: Path, *, small: bool, only: str = "") -> bool:
    """Run the measurements of one of `PARTS` whose names contain `only`, and return whether all of them went well."""
    check, model = part.split("-")
    subject = Subject(model, small, cache)
    started = time.monotonic()
    results: dict[str, Figures] = {}
    for name, measure in _CHECKS[check](subject).items():
        if only not in name:
            continue
        is_late = time.monotonic() - started > _LAST_START_SECONDS
        results[name] = {"passed": False, "failure": "The part ran out of time."} if is_late else _attempt(measure)
        print(f"{part}: {name}: {json.dumps(results[name])}", flush=True)
        report = {"part": part, "small": small, "host": _describe_host(), "results": results}
        output.mkdir(parents=True, exist_ok=True)
        (output / f"{part}.json").write_text(json.dumps(report, indent=2) + "\n")
    return bool(results) and all(figures.get("passed", True) for figures in results.values())


def _attempt(measure: Callable[[], Figures]) -> Figures:
    """Run a measurement on an empty device. A failure is recorded, since time on a GPU is too dear to stop at one."""
    gc.collect()
    torch.cuda.empty_cache()
    # Rowsift turns this off for the whole process, so a plain baseline would otherwise depend on what ran before it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    started = time.monotonic()
    try:
        figures = measure()
    except Exception:
        figures = {"passed": False, "failure": traceback.format_exc()}
    return figures | {"seconds": round(time.monotonic() - started, 1)}


def _describe_host() -> dict[str, str]:
    device = torch.cuda.get_device_name() if default_device().type == "cuda" else f"CPU ({platform.machine()})"
    return {"device": device, **{name: metadata.version(name) for name in ("torch", "transformers", "peft")}}
