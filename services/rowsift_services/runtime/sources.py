"""Tells whether two processes run the same code."""

import hashlib
import inspect
import sys
from functools import cache
from pathlib import Path


@cache
def digest(package_name: str) -> str:
    """Of an imported package's files, as they were when this process first asked."""
    package = sys.modules[package_name]
    files = [file for folder in getattr(package, "__path__", []) for file in sorted(Path(folder).rglob("*.py"))]
    digests = (hashlib.sha256(file.read_bytes()).digest() for file in files or [Path(inspect.getfile(package))])
    return hashlib.sha256(b"".join(digests)).hexdigest()


OWN = digest("rowsift_services")
