"""What the tests of architectures share."""

from functools import cache

import pytest

from tests.architectures import catalog


@pytest.fixture(scope="session")
def saved(tmp_path_factory, _isolated):
    """A function that returns the folder of an architecture's tiny model, which a test must not change."""
    return cache(lambda name: catalog.save(tmp_path_factory.mktemp(name), name))
