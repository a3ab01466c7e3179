"""Runs vLLM as a child that never outlives this process.

Run as a program, this module is the watchdog between the two: it starts vLLM, and kills it when its own parent ends.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rowsift_services.runtime import allocation, parent_watchdog
from rowsift_services.runtime.endpoints import ApiServer

_ENVIRONMENT = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_GPU_RELEASE_SECONDS = 5


class VllmProcess:
    """One `vllm serve` on loopback, with a key of its own. It ends when this object is dropped."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        self.log = log
        self._command = command
        self._key = secrets.token_hex()
        self.start()

    def start(self) -> None:
        """Start vLLM on a free port, and set `address` and `stop`. It takes a while to answer."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.address = ApiServer(f"http://127.0.0.1:{port}/v1", self._key, "vLLM's address")
        with self.log.open("ab") as log:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._command, "--host=127.0.0.1", f"--port={port}"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**_ENVIRONMENT, **os.environ, "VLLM_API_KEY": self._key},
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _stop, self._watchdog)

    def is_alive(self) -> bool:
        return self._watchdog.poll() is None


def _stop(watchdog: subprocess.Popen[bytes]) -> None:
    """End vLLM by closing the pipe that its watchdog waits on."""
    assert watchdog.stdin
    watchdog.stdin.close()
    watchdog.wait()
    if not allocation.has_gpu_driver():
        return
    # The engine holds its GPU for a moment after the kill, and the next job plans from what is free.
    deadline = time.monotonic() + _GPU_RELEASE_SECONDS
    with suppress(OSError):
        while time.monotonic() < deadline:
            # Signal 0 does nothing, and fails once the group has no process left.
            os.killpg(watchdog.pid, 0)
            time.sleep(0.05)


def _run_watchdog(command: list[str]) -> None:
    def end_all() -> None:
        # vLLM's engine is a process of its own, and would hold the device after its server was killed.
        os.killpg(os.getpid(), signal.SIGKILL)

    parent_watchdog.end_with_parent(end_all)
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, check=False)
    finally:
        end_all()


if __name__ == "__main__":
    _run_watchdog(sys.argv[1:])
