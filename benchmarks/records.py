"""Measures the host memory that storing and reading large shard records takes, such as a reference's gradient.

It needs Linux. Each figure is a multiple of one record's size.
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np

from rowsift_services.plugins import Arrays, Pass
from rowsift_services.runtime.store.store import Store
from rowsift_services.scoring.passes import ShardOutput, reduce_pass

_ARRAY_BYTES = 50 * 10**6
_SHARDS = 3


def memory_bytes(field: str) -> int:
    """Return one of the sizes in this process's status, such as VmHWM, which is its peak resident memory."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def write_records(store: Store, array_count: int) -> None:
    """Make a gradient, and store it as the record of several shards."""
    gradient = {str(number): np.ones(_ARRAY_BYTES // 4, np.float32) for number in range(array_count)}
    for shard in range(_SHARDS):
        store.create_file(str(shard), ShardOutput(gradient, [None]).write_record(store.root))


def read_records(store: Store, shards: int) -> Arrays:
    """Add up some shards' records, and read every value of the result."""
    records = (store.read_mapped(str(shard)) for shard in range(shards))
    result = reduce_pass(
        Pass("References", lambda _: {}), (ShardOutput.from_record(record) for record in records if record)
    )
    assert all(array.min() == shards for array in result.values())
    return result


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the size of one record")
    array_count = round(parser.parse_args().gigabytes * 10**9 / _ARRAY_BYTES)
    size = array_count * _ARRAY_BYTES
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        resident = memory_bytes("VmRSS")
        write_records(store, array_count)
        print(f"Writing, the gradient included: a peak of {(memory_bytes('VmHWM') - resident) / size:.2f}")
        for shards in (1, _SHARDS):
            private = memory_bytes("RssAnon")
            result = read_records(store, shards)
            print(f"Reading {shards}: {(memory_bytes('RssAnon') - private) / size:.2f}, beside the system's file cache")
            del result


if __name__ == "__main__":
    main()
