"""The one place where any exception becomes a message that a user can act on."""

import logging
import traceback
from pathlib import Path

from rowsift.errors import NoRoomError, RowsiftError, _is_full_disk
from rowsift_services.runtime.store import Store

# gRPC carries a status in metadata, and replaces one that is too long with an error about its size.
_MESSAGE_BYTES = 2000

log = logging.getLogger("rowsift")


def explain(error: BaseException, store: Store) -> RowsiftError:
    if not isinstance(error, RowsiftError):
        log.error("Unexpected failure", exc_info=error)
        error = _translate(error, store)
    message = str(error).encode(errors="backslashreplace")
    if len(message) > _MESSAGE_BYTES:
        # The cause comes first and the remedy last, so the middle goes.
        half = _MESSAGE_BYTES // 2 - 3
        message = message[:half] + b" ... " + message[-half:]
    return type(error)(message.decode(errors="ignore"))


def _translate(error: BaseException, store: Store) -> RowsiftError:
    if _is_full_disk(error):
        return NoRoomError(
            f"No space is left on the disk of the store ({store.root}) or of the model cache. Free some, or choose "
            "another --store, and run again: finished work is kept."
        )
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory")):
        return NoRoomError(
            "The device ran out of memory. Lower --batch-tokens or --max-length, or use --precision bfloat16, and run "
            "again."
        )
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return RowsiftError(
        f"Unexpected {type(error).__name__}{place}: {error}. The traceback is in the server's log "
        f"({store.root / 'local.log'} in local mode)."
    )
