import sys

import pytest

from tests import support
from tests.cluster.plane import PROGRAMS, ControlPlane
from tests.cluster.release import Release


@pytest.fixture(scope="session")
def plane(tmp_path_factory, _isolated):
    support.require(*PROGRAMS, "nginx")
    if sys.platform != "linux":
        pytest.skip("Only Linux has a loopback address for every pod")
    with ControlPlane(tmp_path_factory.mktemp("plane")) as running:
        yield running


@pytest.fixture(scope="module")
def release(plane, minio, tmp_path_factory):
    """The chart's defaults, which ask for GPUs, without vLLM. The processes find none, and use the processor."""
    with Release(plane, minio, tmp_path_factory.mktemp("pods")).installed("--set=vllm.mode=none") as running:
        yield running


@pytest.fixture
def team(release):
    with release.connect() as client:
        yield client
