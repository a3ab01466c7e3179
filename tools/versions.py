"""Reads the versions of libraries: the ranges in pyproject.toml, and the pins in constraints.txt and the image's lock.

Run as a program, it prints the lowest version of each library, as a constraints file.
"""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
IMAGE_LOCK = ROOT / "deploy" / "image-lock.txt"


def read_ranges(*extras: str) -> dict[str, SpecifierSet]:
    """Return the allowed versions of each library that Rowsift needs with some extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = list(project["dependencies"])
    for extra in extras:
        lines += project["optional-dependencies"][extra]
    requirements = [Requirement(line) for line in lines]
    return {canonicalize_name(item.name): item.specifier for item in requirements if item.name != project["name"]}


def read_pins(path: Path) -> dict[str, Version]:
    """Return the version of each library in a file of NAME==VERSION lines."""
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    pairs = [line.split("==") for line in lines]
    return {canonicalize_name(name): Version(version) for name, version in pairs}


def find_bound(allowed: SpecifierSet, operator: str) -> Version | None:
    """Return the version that follows an operator such as ">=" in a range, if one does."""
    return next((Version(clause.version) for clause in allowed if clause.operator == operator), None)


if __name__ == "__main__":
    for library, allowed_versions in read_ranges("services").items():
        print(f"{library}=={find_bound(allowed_versions, '>=')}")
