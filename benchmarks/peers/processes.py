"""Installs the peers, and talks to a tool's process."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import memory
from benchmarks.peers.jobs import PeerWorkload

_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = _ROOT / ".venv-peers"
# dattri has dattri-llm's projections.
_PEERS = ("bergson==2.5.1", "dattri-llm==0.1.0", "dattri==0.3.0", "kronfluence==1.0.1")


def install() -> None:
    """Install the peers in their own environment, with the torch, transformers and lm-eval that Rowsift uses."""
    marker = _ENVIRONMENT / "installed"
    pip = [_ENVIRONMENT / "bin/pip", "install", "--quiet"]
    if not marker.exists() or marker.read_text() != repr(_PEERS):
        subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
        requirements = Path(__file__).with_name("requirements.txt")
        subprocess.run([*pip, "--constraint", _ROOT / "constraints.txt", "--requirement", requirements], check=True)
        subprocess.run([*pip, "--no-deps", *_PEERS], check=True)
        marker.write_text(repr(_PEERS))


@dataclass(frozen=True)
class TimedRun:
    """What one job cost a tool, and the number that it gave for each row or item."""

    seconds: float
    values: list[float]
    peak_bytes: int


class ToolProcess:
    """A process that does jobs with one tool.

    Rowsift puts large tensors on huge pages, so by default every tool is given the same setting of torch's.
    """

    def __init__(self, name: str, *, huge_pages: bool = True) -> None:
        python = sys.executable if name.startswith("Rowsift") else _ENVIRONMENT / "bin/python"
        self.name = name
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - it lasts as long as the process
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.peers", name.lower().replace("-", "_").replace(" ", "_")],
            cwd=_ROOT,
            env=os.environ | {"THP_MEM_ALLOC_ENABLE": str(int(huge_pages))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        ((self.unit, self.batches),) = self._read_answer().items()

    def run(self, job: PeerWorkload, batch: int | None) -> TimedRun:
        memory.reset_peaks(self._process.pid)
        print(json.dumps({"job": asdict(job), "batch": batch}), file=self._process.stdin, flush=True)
        return TimedRun(**self._read_answer(), peak_bytes=memory.peak_bytes(self._process.pid))

    def close(self) -> None:
        self._process.communicate()

    def _read_answer(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            sys.exit(f"{self._log.read()[-3000:]}\n{self.name} failed, as above.")
        return json.loads(line)
