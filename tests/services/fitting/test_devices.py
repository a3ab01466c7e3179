"""How much memory a job is planned for."""

import pytest

from rowsift.errors import PreconditionError
from rowsift_services.fitting import devices
from rowsift_services.modeling.memory.plans import DeviceMemory
from rowsift_services.runtime import settings
from rowsift_services.runtime.workers import cluster

GB = 10**9


@pytest.mark.parametrize(
    ("own_groups", "files", "limits"),
    [
        ("0::/\n", {"memory.max": "2000\n"}, [2000]),
        ("0::/pod/job\n", {"pod/job/memory.max": "max\n", "pod/memory.max": "3000\n"}, [3000]),
        ("5:cpu,cpuacct:/other\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "4000\n"}, [4000]),
        # A container sees its own group as the root, whatever the path says.
        ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "5000\n"}, [5000]),
        ("0::/\n", {}, []),
    ],
)
def test_a_container_s_limit_is_found(tmp_path, own_groups, files, limits):
    for name, text in {**files, "own": own_groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.cgroup_limits(tmp_path, tmp_path / "own") == limits


def test_a_cap_only_lowers_the_size():
    whole = devices.for_request(None, in_workers=False)
    assert devices.for_request(GB, in_workers=False) == DeviceMemory(GB, whole.is_gpu, is_capped=True)
    assert devices.for_request(2 * whole.total_bytes, in_workers=False) == whole


def test_a_server_that_starts_pods_plans_for_their_gpu_or_not_at_all(monkeypatch):
    own = devices.for_request(None, in_workers=True)
    monkeypatch.setattr(cluster, "is_set_up", lambda: True)
    assert devices.for_request(None, in_workers=True) is None
    monkeypatch.setenv("ROWSIFT_WORKER_GPU_GB", "80")
    assert devices.for_request(None, in_workers=True) == DeviceMemory(80 * GB, is_gpu=True)
    assert devices.for_request(24 * GB, in_workers=True) == DeviceMemory(24 * GB, is_gpu=True, is_capped=True)
    assert devices.for_request(None, in_workers=False) == own
    monkeypatch.setenv("ROWSIFT_WORKER_GPU_GB", "large")
    with pytest.raises(PreconditionError, match="ROWSIFT_WORKER_GPU_GB"):
        settings.check()
