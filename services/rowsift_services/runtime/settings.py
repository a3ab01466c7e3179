"""The numbers that an operator can set, each in the environment variable of its name."""

import math
import os
from dataclasses import dataclass

from rowsift.errors import PreconditionError


@dataclass(frozen=True)
class Setting:
    """A number above 0. Calling it reads its variable, and multiplies the value by `unit`."""

    name: str
    default: float
    unit: int = 1

    def __call__(self) -> float:
        given = os.environ.get(self.name) or self.default
        try:
            value = float(given)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise PreconditionError(f"{self.name} cannot be {given!r}. Set it to a number above 0, or unset it.")
        return value * self.unit

    def __str__(self) -> str:
        return f"{self.name}={self() / self.unit:g}"


UPLOAD_BYTES = Setting("ROWSIFT_MAX_UPLOAD_GB", 100, 10**9)
ROW_BYTES = Setting("ROWSIFT_MAX_ROW_MB", 16, 10**6)
NESTING = Setting("ROWSIFT_MAX_NESTING", 64)
EXPANSION = Setting("ROWSIFT_MAX_EXPANSION", 500)
JOBS = Setting("ROWSIFT_MAX_JOBS", 64)
WORKERS = Setting("ROWSIFT_MAX_WORKERS", 16)
LIMITS = (UPLOAD_BYTES, ROW_BYTES, NESTING, EXPANSION, JOBS, WORKERS)

LEASE_SECONDS = Setting("ROWSIFT_LEASE_SECONDS", 30)
DRAIN_SECONDS = Setting("ROWSIFT_DRAIN_SECONDS", 20)
PENDING_SECONDS = Setting("ROWSIFT_PENDING_SECONDS", 3600)
GENERATOR_SECONDS = Setting("ROWSIFT_GENERATOR_SECONDS", 600)
STALL_SECONDS = Setting("ROWSIFT_STALL_SECONDS", 1800)
_WORKER_GPU_BYTES = Setting("ROWSIFT_WORKER_GPU_GB", 0, 10**9)


def worker_gpu_bytes() -> int | None:
    """Return the size of the GPU in the pods that this server starts, if the operator has given it."""
    return int(_WORKER_GPU_BYTES()) if os.environ.get(_WORKER_GPU_BYTES.name) else None


def check() -> None:
    """Read every setting, so that a bad value stops the server as it starts, and not somebody's job."""
    for setting in (*LIMITS, LEASE_SECONDS, DRAIN_SECONDS, PENDING_SECONDS, GENERATOR_SECONDS, STALL_SECONDS):
        setting()
    worker_gpu_bytes()
