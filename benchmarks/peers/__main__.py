"""Runs one tool's jobs as they come on standard input, and answers each with a line."""

import ctypes
import gc
import importlib
import json
import os
import sys

from benchmarks.peers.jobs import PeerWorkload, clock

answers = os.fdopen(os.dup(1), "w", buffering=1)
# Tools print as they go, which must not get mixed into the answers.
os.dup2(2, 1)
tool = importlib.import_module(f"benchmarks.peers.with_{sys.argv[1]}")
print(json.dumps(tool.BATCHES), file=answers)
for line in sys.stdin:
    request = json.loads(line)
    clock.seconds = 0
    values = tool.run(PeerWorkload(**request["job"]), request["batch"])
    # What one run has freed must not count in the next one's memory.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    print(json.dumps({"seconds": clock.seconds, "values": values}), file=answers)
