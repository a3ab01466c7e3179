"""A GPU that torch cannot use. A folder stands for the host's /dev and /sys, and the errors are in torch's words."""

import errno
import os

import pytest
import torch

import rowsift
from rowsift.errors import PreconditionError
from rowsift_services.runtime import gpu_health
from rowsift_services.variantqual import judging
from rowsift_services.variants.verdicts import VerifierSpec
from tests import support

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."
CARD = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}
WSL_PROGRAM = "usr/lib/wsl/lib/nvidia-smi"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Return a function that makes this process see a host with some files and variables, and a torch for the CPU."""

    def set_up(files, **variables):
        for name, text in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("/driver"):
                path.symlink_to(text)
            else:
                path.write_text(text)
                path.chmod(0o755)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(gpu_health, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    gpu_health.require_usable.cache_clear()
    yield set_up
    gpu_health.require_usable.cache_clear()


def nvidia_smi(version):
    return f"#!/bin/sh\necho {version}\n"


def fail_on_the_gpu(monkeypatch, message, **versions):
    def fail(*_, **__):
        raise RuntimeError(message)

    monkeypatch.setattr(torch, "ones", fail)
    for name, version in versions.items():
        monkeypatch.setattr(torch.version, name, version)


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({"dev/nvidia0": ""}, {}),
        ({"bin/nvidia-smi": nvidia_smi("580.65.06")}, {}),
        ({"dev/dxg": "", WSL_PROGRAM: nvidia_smi("581.15")}, {}),
        (CARD, {}),
        (CARD | {"sys/bus/pci/devices/0/driver": "../nouveau"}, {}),
        ({}, {"ROWSIFT_GPUS": "1"}),
    ],
)
def test_a_gpu_beside_a_torch_for_the_cpu_is_an_error(host, files, variables):
    host(files, **variables)
    with pytest.raises(PreconditionError, match=r'built for the CPU alone.*set CUDA_VISIBLE_DEVICES=""'):
        gpu_health.require_usable()


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        pytest.param({}, {}, id="no card"),
        pytest.param({"dev/dxg": ""}, {}, id="WSL with an integrated card"),
        pytest.param({"dev/kfd": ""}, {}, id="an integrated AMD card"),
        pytest.param({"dev/nvidiactl": "", "bin/nvidia-smi": "#!/bin/sh\nexit 6\n"}, {}, id="only the driver"),
        pytest.param(CARD | {"sys/bus/pci/devices/0/driver": "../nvidia"}, {}, id="a card that was not given"),
        pytest.param(CARD | {"sys/bus/pci/devices/0/class": "0x040300\n"}, {}, id="a sound device"),
        pytest.param(CARD | {".dockerenv": ""}, {}, id="a container on a host with no driver"),
        pytest.param({"dev/nvidia0": ""}, {"ROWSIFT_GPUS": "0"}, id="a pod that asked for none"),
        pytest.param({"dev/nvidia0": ""}, {"ROWSIFT_GPUS": "1", "CUDA_VISIBLE_DEVICES": ""}, id="on purpose"),
    ],
)
def test_the_cpu_is_right_where_no_gpu_was_given(host, files, variables):
    host(files, **variables)
    assert gpu_health.require_usable() is None


def test_a_gpu_that_a_scheduler_keeps_for_others_is_not_ours(host, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    host({"dev/nvidia0": ""})
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        code = errno.EACCES
        with pytest.raises(PreconditionError):
            gpu_health.require_usable()
        code = errno.EPERM
        assert gpu_health.require_usable() is None


@pytest.mark.parametrize(
    ("driver", "error", "message"),
    [
        (
            "550.54.15",
            "CUDA unknown error",
            "CUDA 13.0, which needs NVIDIA's driver 580 or later.* is 550.54.15. Update",
        ),
        (None, TOO_OLD, "driver 580 or later, and the driver is older"),
        ("580.65.06", "CUDA error: no kernel image is available\nMore.", "has no code for the card"),
        ("580.65.06", "No CUDA GPUs are available", "No CUDA GPUs are available. Check.*DEVICES=7 names"),
    ],
)
def test_the_cause_is_named(host, monkeypatch, driver, error, message):
    host({"dev/nvidia0": ""} | ({"bin/nvidia-smi": nvidia_smi(driver)} if driver else {}), CUDA_VISIBLE_DEVICES="7")
    fail_on_the_gpu(monkeypatch, error, cuda="13.0")
    with pytest.raises(PreconditionError, match=message):
        gpu_health.require_usable()


def test_a_torch_for_amd_must_reach_its_card(host, monkeypatch):
    host({"dev/kfd": ""})
    fail_on_the_gpu(monkeypatch, "No HIP GPUs are available", hip="7.0")
    with pytest.raises(PreconditionError, match=r"No HIP GPUs are available. Check ROCm's driver"):
        gpu_health.require_usable()


def test_a_full_gpu_is_not_called_broken(host, monkeypatch):
    host({"dev/nvidia0": ""})
    fail_on_the_gpu(monkeypatch, "CUDA error: out of memory", cuda="13.0")
    assert gpu_health.require_usable() is None


def test_the_verifier_is_not_loaded_onto_the_cpu(host):
    host({"dev/nvidia0": ""})
    with pytest.raises(PreconditionError, match="torch cannot use it"):
        judging.judge_by_model(None, VerifierSpec(model="model-0"), [])


def first_finding(client, name):
    return next(finding for finding in client.doctor()["findings"] if finding["name"] == name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_only_new_work_that_runs_a_model_is_refused(client, model, monkeypatch):
    pool = support.pairs(3)
    finished = client.score(pool, reference=pool[:1], model=model, method="rep-sim")
    store = first_finding(client, "store")["text"]

    monkeypatch.setenv("ROWSIFT_GPUS", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with rowsift.connect(store=store, progress=False) as broken:
        assert broken.score(pool, reference=pool[:1], model=model, method="rep-sim").id == finished.id
        assert len(broken.score(pool, method="random", fresh=True)) == 3
        with pytest.raises(PreconditionError, match="torch cannot use it"):
            broken.score(pool, reference=pool[:1], model=model, method="rep-sim", fresh=True)
        finding = first_finding(broken, "device")
    assert (finding["level"], "torch cannot use it" in finding["text"]) == ("problem", True)
