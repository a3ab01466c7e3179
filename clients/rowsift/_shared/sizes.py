"""Reads and writes amounts of memory, such as 24GB."""

import re

from rowsift.errors import InputError

GIGABYTE = 10**9
# What CUDA itself takes of a GPU, beside the tensors.
CUDA_CONTEXT_BYTES = 8 * 10**8
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<prefix>[MGT])(?P<binary>I)?B?)?", re.IGNORECASE)
_POWERS = {"M": 2, "G": 3, "T": 4}
# No model runs in less. A smaller number is a size whose unit was forgotten.
_LEAST_BYTES = 10**6
_MOST_BYTES = 10**15


def parse_size(flag: str, size: str | int) -> int:
    """Return the bytes in a size such as "24GB" or "22.5GiB". A bare number counts bytes. `flag` is for the error."""
    match = _SIZE.fullmatch(str(size).strip())
    if match:
        base = 1024 if match["binary"] else 1000
        unit = base ** _POWERS[match["prefix"].upper()] if match["prefix"] else 1
        byte_count = float(match["number"]) * unit
        if _LEAST_BYTES <= byte_count <= _MOST_BYTES:
            return round(byte_count)
        if match["prefix"]:
            raise InputError(f"{flag} cannot be {size!r}. Give a size between 1MB and 1000TB, such as 24GB.")
    raise InputError(f"{flag} cannot be {size!r}. Give a size with its unit, such as 24GB, 2.5GB, 22GiB or 800MB.")


def format_size(byte_count: float) -> str:
    """Return a size for a reader, with three digits at most, as in "2.5 GB" and "108 GB"."""
    gigabytes = byte_count / GIGABYTE
    return f"{gigabytes:,.0f} GB" if gigabytes >= 100 else f"{gigabytes:.3g} GB"
