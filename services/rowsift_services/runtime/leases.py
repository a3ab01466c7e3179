"""Leases tell a live attempt from a dead one. They only save work: correctness comes from writing records once."""

import fcntl
import uuid

from rowsift_services.runtime.store import Store


class Lease:
    """A locked file. The system frees the lock the moment its holder dies, so a restart never waits."""

    def __init__(self, store: Store) -> None:
        self.name = uuid.uuid4().hex
        self._path = store.root / "leases" / self.name
        self._path.parent.mkdir(exist_ok=True)
        self._file = self._path.open("wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def is_held(store: Store, name: str) -> bool:
    try:
        with (store.root / "leases" / name).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
