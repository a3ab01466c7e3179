"""The ranges in pyproject.toml, against the versions that are tested. `make test-bounds` runs the two ends."""

import re

from tools import versions

RANGES = versions.read_ranges("services", "vllm")
DEVELOPED = versions.read_pins(versions.CONSTRAINTS)
# Rowsift uses their private names, or parts of their APIs that change from release to release.
NEED_CEILINGS = {"torch", "transformers", "peft", "trl", "vllm", "bitsandbytes", "typer", "obstore"} & set(RANGES)


def test_every_library_has_a_floor_and_those_that_change_have_a_ceiling():
    assert [name for name, allowed in RANGES.items() if not versions.find_bound(allowed, ">=")] == []
    assert [name for name in NEED_CEILINGS if not versions.find_bound(RANGES[name], "<")] == []


def test_the_versions_of_development_are_allowed():
    assert [name for name, version in DEVELOPED.items() if name in RANGES and version not in RANGES[name]] == []


def test_the_image_pins_every_library_at_an_allowed_version():
    locked = versions.read_pins(versions.IMAGE_LOCK)
    assert [name for name, allowed in RANGES.items() if name not in locked or locked[name] not in allowed] == []
    assert any(name.startswith("nvidia-") for name in locked)
    assert not re.search(r"://|^-", versions.IMAGE_LOCK.read_text(), re.MULTILINE)


def test_no_ceiling_is_above_the_releases_that_are_tested():
    locked = versions.read_pins(versions.IMAGE_LOCK)
    for name, allowed in RANGES.items():
        if ceiling := versions.find_bound(allowed, "<"):
            newest = max(pins[name] for pins in (DEVELOPED, locked) if name in pins)
            *series, last = newest.release[: len(ceiling.release)]
            assert ceiling.release == (*series, last + 1), name


def test_the_image_is_built_from_its_lock_for_the_same_python():
    recipe = (versions.ROOT / "deploy" / "Dockerfile").read_text()
    (install,) = re.findall(r"pip install.*", recipe)
    assert "--constraint /source/image-lock.txt" in install
    assert re.search(r"^COPY .*deploy/image-lock.txt /source/$", recipe, re.MULTILINE)
    assert "!deploy/image-lock.txt" in (versions.ROOT / "deploy" / "Dockerfile.dockerignore").read_text().split()
    (python,) = set(re.findall(r"^FROM python:([\d.]+)", recipe, re.MULTILINE))
    assert f"for Python {python} " in versions.IMAGE_LOCK.read_text()
