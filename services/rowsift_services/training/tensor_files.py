"""Writes and reads safetensors files that may be larger than the host's memory.

The library's own writer first copies every tensor to the host. In full tuning, that is 12 bytes for each parameter.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rowsift_services.training.sharding import gather_full

# The format's name for each type, in the order in which the library lays tensors out, which keeps them aligned.
_TYPE_NAMES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint8: "U8",
}
_ALIGNMENT = 8


def write(tensors: Mapping[str, Tensor], path: Path | None) -> None:
    """Write a safetensors file, bringing one tensor at a time to the host.

    Sharded tensors are gathered, so every process must call this. Those that only give their parts pass no path.
    """
    types = list(_TYPE_NAMES)
    ordered = dict(sorted(tensors.items(), key=lambda entry: (types.index(entry[1].dtype), entry[0])))
    if path is None:
        for tensor in ordered.values():
            gather_full(tensor)
        return
    with path.open("wb") as file:
        file.write(_header(ordered))
        for tensor in ordered.values():
            whole = gather_full(tensor).detach().cpu()
            file.write(whole.reshape(-1).view(torch.uint8).numpy().data)


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    """Return what comes before the tensors' bytes: the length of a JSON table of them, and that table."""
    entries = {}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.numel() * tensor.element_size()
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    table = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    table += b" " * (-len(table) % _ALIGNMENT)
    return len(table).to_bytes(8, "little") + table


class JoinedFiles(Mapping[str, Tensor]):
    """The tensors of files that each hold a run of their rows. A tensor is put together only when it is asked for.

    The first file names them all. The files are mapped into memory, and may be deleted once this is made.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [safetensors.torch.load_file(path) for path in paths]

    def __getitem__(self, name: str) -> Tensor:
        first = self._files[0][name]
        later = [file[name] for file in self._files[1:] if name in file]
        return torch.cat([first, *later]) if later else first

    def __iter__(self) -> Iterator[str]:
        return iter(self._files[0])

    def __len__(self) -> int:
        return len(self._files[0])
