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
from benchmarks.peers.jobs import Job

_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = _ROOT / ".venv-peers"
# dattri has dattri-llm's projections.
_PEERS = ("bergson==2.5.1", "dattri-llm==0.1.0", "dattri==0.3.0", "kronfluence==1.0.1")


def install() -> None:
    """Beside the versions of torch, transformers and lm-eval that Rowsift is tested with."""
    done, pip = _ENVIRONMENT / "installed", [_ENVIRONMENT / "bin/pip", "install", "--quiet"]
    if not done.exists() or done.read_text() != repr(_PEERS):
        subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
        needs = Path(__file__).with_name("requirements.txt")
        subprocess.run([*pip, "--constraint", _ROOT / "constraints.txt", "--requirement", needs], check=True)
        subprocess.run([*pip, "--no-deps", *_PEERS], check=True)
        done.write_text(repr(_PEERS))


@dataclass(frozen=True)
class Run:
    seconds: float
    values: list[float]
    peak_bytes: int


class Tool:
    """Rowsift puts large tensors on huge pages, so by default every tool is given the same setting of torch's."""

    def __init__(self, name: str, *, huge_pages: bool = True) -> None:
        python = sys.executable if name.startswith("Rowsift") else _ENVIRONMENT / "bin/python"
        self.name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115 - it lasts as long as the process
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.peers", name.lower().replace("-", "_").replace(" ", "_")],
            cwd=_ROOT,
            env=os.environ | {"THP_MEM_ALLOC_ENABLE": str(int(huge_pages))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        ((self.unit, self.batches),) = self._answer().items()

    def run(self, job: Job, batch: int | None) -> Run:
        memory.count_anew(self._process.pid)
        print(json.dumps({"job": asdict(job), "batch": batch}), file=self._process.stdin, flush=True)
        return Run(**self._answer(), peak_bytes=memory.peak_bytes(self._process.pid))

    def close(self) -> None:
        self._process.communicate()

    def _answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self._log.read()[-3000:]}\n{self.name} failed, as above.")
        return json.loads(line)
