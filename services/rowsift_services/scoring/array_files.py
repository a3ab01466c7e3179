"""Writes NumPy arrays in the safetensors format, and reads them back, without copying them.

The safetensors library copies what it reads from a buffer, and cannot map a record, which ends with a checksum. It also
reports a full disk in an error of its own.
"""

import json
import math
from pathlib import Path

import numpy as np

from rowsift.errors import InputError
from rowsift_services.plugins import Arrays

# The format's name for each type.
_TYPE_NAMES = {
    np.dtype(np.bool_): "BOOL",
    np.dtype(np.complex64): "C64",
    **{np.dtype(f"<f{size}"): f"F{8 * size}" for size in (2, 4, 8)},
    **{np.dtype(f"<i{size}"): f"I{8 * size}" for size in (1, 2, 4, 8)},
    **{np.dtype(f"<u{size}"): f"U{8 * size}" for size in (1, 2, 4, 8)},
}
_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}
# A file starts with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8
# The arrays start at a multiple of this, where a processor reads them fastest.
_ALIGNMENT = 64


def write(arrays: Arrays, path: Path) -> None:
    """Write arrays to a file."""
    # With the widest types first, every array starts at a multiple of its own type's size.
    in_order = sorted(arrays.items(), key=lambda named: (-named[1].itemsize, named[0]))
    entries = {}
    start = 0
    for name, array in in_order:
        if array.dtype not in _TYPE_NAMES:
            raise InputError(f"The method's array {name!r} holds {array.dtype}, which cannot be stored. Give numbers.")
        end = start + array.nbytes
        entries[name] = {"dtype": _TYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": (start, end)}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for _, array in in_order:
            file.write(np.ascontiguousarray(array).data)


def view(contents: bytes | memoryview) -> Arrays:
    """Return the arrays in a file's contents. They share its memory."""
    header_end = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES], "little")
    arrays = {}
    for name, entry in json.loads(bytes(contents[_LENGTH_BYTES:header_end])).items():
        offset = header_end + entry["data_offsets"][0]
        values = np.frombuffer(contents, _TYPES[entry["dtype"]], math.prod(entry["shape"]), offset)
        arrays[name] = values.reshape(entry["shape"])
    return arrays
