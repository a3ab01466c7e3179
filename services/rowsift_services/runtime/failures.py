"""The one place where any exception becomes a message that a user can act on."""

import traceback
from pathlib import Path
from typing import TypedDict

from rowsift.errors import InputError, NoRoomError, RowsiftError, UnavailableError, _is_full_disk
from rowsift_services.runtime import sources
from rowsift_services.runtime.logs import log, redacted

# gRPC carries a status in metadata, and replaces one that is too long with an error about its size.
_MESSAGE_BYTES = 2000


class Interrupted(UnavailableError):
    """Ends an attempt with no outcome, as a kill would, so that the waiting client asks for the job again."""


class ErrorRecord(TypedDict):
    """An error as it is stored, and as it is sent to a parent process."""

    reason: str
    message: str


def explain(error: BaseException, folder: Path) -> RowsiftError:
    """Return any exception as an error that may be sent to a user: with a remedy, without secrets, and short.

    `folder` is where the store keeps files on this machine.
    """
    if not isinstance(error, RowsiftError):
        log.error("Unexpected failure", exc_info=error)
        error = _translate(error, folder)
    elif isinstance(error, InputError) and (plugin_line := sources.plugin_place(error)):
        error = type(error)(f"{error} (The plug-in was at {plugin_line}.)")
    message = redacted(str(error)).encode(errors="backslashreplace")
    if len(message) > _MESSAGE_BYTES:
        log.warning(f"An error was too long to send whole: {error}")
        # The cause comes first and the remedy last, so the middle goes.
        half = _MESSAGE_BYTES // 2 - 3
        message = message[:half] + b" ... " + message[-half:]
    return type(error)(message.decode(errors="ignore"))


def as_json(error: RowsiftError) -> ErrorRecord:
    return {"reason": error.reason, "message": str(error)}


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error is a refusal of memory. On a processor, torch says so only in words."""
    if isinstance(error, MemoryError):
        return True
    return any(words in str(error) for words in ("out of memory", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED"))


def _translate(error: BaseException, folder: Path) -> RowsiftError:
    """Return Rowsift's error for an exception that a library or a plug-in raised."""
    if _is_full_disk(error):
        return NoRoomError(
            f"No space is left on the disk of the store ({folder}) or of the model cache. Free some, or choose "
            "another --store, and run again: finished work is kept."
        )
    if is_out_of_memory(error):
        return NoRoomError(
            "The device ran out of memory. Free some, lower --max-length, or use --precision bfloat16 or "
            "--quantization nf4, and run again. `rowsift fit` says what each job needs."
        )
    error_name = type(error).__name__
    if plugin_line := sources.plugin_place(error):
        what = f"The plug-in failed at {plugin_line} with {error_name}"
    elif frames := traceback.extract_tb(error.__traceback__):
        what = f"Unexpected {error_name} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    else:
        what = f"Unexpected {error_name}"
    return RowsiftError(
        f"{what}: {error}. The traceback is in the server's log ({folder / 'local.log'} in local mode)."
    )
