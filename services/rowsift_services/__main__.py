"""The server process, which `rowsift serve` and local mode start."""

import argparse
import importlib
import json
import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from rowsift._places import default_store
from rowsift._wire import SERVICES
from rowsift.errors import InputError, RowsiftError
from rowsift_services.runtime import lifeline, worker
from rowsift_services.runtime.runner import Runner
from rowsift_services.runtime.serving import Server
from rowsift_services.runtime.store import Store

_GRACE_SECONDS = 2


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("services", nargs="*")
    parser.add_argument("--listen", required=True)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--private", type=Path, help="end with the parent, and then remove this folder")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Some libraries set their own loggers to DEBUG.
    logging.root.handlers[0].setLevel(logging.WARNING)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def clean_up() -> None:
        worker.end_children()
        if arguments.private:
            shutil.rmtree(arguments.private, ignore_errors=True)

    if arguments.private:
        lifeline.end_with_parent(clean_up)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    try:
        names = list(dict.fromkeys(arguments.services or SERVICES))
        if unknown := [name for name in names if name not in SERVICES]:
            raise InputError(f"There is no service {unknown[0]!r}. Choose from {', '.join(SERVICES)}.")
        mounts = [importlib.import_module(f"rowsift_services.{name}.service").mount for name in names]
        server = Server(mounts, Runner(Store(default_store())), arguments.listen, os.environ.get("ROWSIFT_TOKEN"))
    except RowsiftError as error:
        # A parent reads the one line that says whether the server started.
        if arguments.private:
            print(json.dumps({"reason": error.reason, "message": str(error)}), flush=True)
        print(f"Error: {error}", file=sys.stderr)
        return 2
    # Generation and GRPO ask VariantQual over gRPC even when it is in this process, so that there is one path.
    if "variantqual" in names and not os.environ.get("ROWSIFT_VARIANTQUAL"):
        os.environ["ROWSIFT_VARIANTQUAL"] = server.address
    sentence = f"Serving {', '.join(names)} on {server.address}"
    print(json.dumps({"address": server.address, "services": names}) if arguments.json else sentence, flush=True)
    # Anything that a library prints would fill a pipe that nobody reads any more.
    os.dup2(2, 1)
    stopping.wait()
    server.stop(_GRACE_SECONDS)
    clean_up()
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    # Running jobs are resumable, and waiting for their threads could take hours.
    os._exit(status)
