"""Refuses to run a model on the CPU when this machine has a GPU that torch cannot use.

torch falls back to the CPU in silence, and a job of an hour would then take days.
"""

import errno
import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from rowsift.errors import PreconditionError
from rowsift_services.runtime import failures

# The oldest NVIDIA driver for each major version of CUDA.
_OLDEST_DRIVERS = {12: 525, 13: 580}
_ROOT = Path("/")
_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"
# vfio-pci keeps a card for a virtual machine.
_WORKING_PCI_DRIVERS = ("nvidia", "vfio-pci")
_NVIDIA_SMI_SECONDS = 20


@cache
def require_usable() -> None:
    """Raise if this process has a GPU that torch cannot compute on. Only a success is remembered."""
    if _is_cpu_chosen() or not (_has_nvidia_gpu() or _has_amd_gpu()):
        return
    import torch

    if not (torch.version.cuda or torch.version.hip):
        raise _refusal(f"torch {torch.__version__} is built for the CPU alone", "Install a build of torch for CUDA")
    try:
        # `is_available` is true even for a card that this build has no code for.
        torch.ones(1, device="cuda").add(1).item()
    except (RuntimeError, AssertionError) as error:
        # A full GPU works, and the job itself will say that there is no room.
        if not failures.is_out_of_memory(error):
            raise _explain(error, torch.version.cuda) from None


def _is_cpu_chosen() -> bool:
    # CUDA sees no GPU with any of these. The last is what Slurm sets for a job that has none.
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _has_nvidia_gpu() -> bool:
    """Return whether this process has been given an NVIDIA GPU, working or not.

    /dev/nvidiactl does not show that, since a container with no GPU may have it. Nor does /dev/dxg, which WSL has for
    any integrated card.
    """
    if (given_by_chart := os.environ.get("ROWSIFT_GPUS")) is not None:
        return given_by_chart != "0"
    device_files = _ROOT.glob("dev/nvidia[0-9]*")
    return any(map(_is_ours, device_files)) or _driver_version() is not None or _has_card_without_driver()


def _has_amd_gpu() -> bool:
    """Return whether there is an AMD GPU that is meant for torch. An integrated card has the same device file."""
    if not _is_ours(_ROOT / "dev/kfd"):
        return False
    import torch

    return bool(torch.version.hip)


def _is_ours(device_file: Path) -> bool:
    """Return whether a device exists, and no scheduler keeps it for other jobs."""
    try:
        os.close(os.open(device_file, os.O_RDONLY))
    except OSError as error:
        # A control group refuses with EPERM. Wrong file permissions give EACCES, and are a fault to mend.
        return error.errno not in (errno.ENOENT, errno.EPERM)
    return True


def _driver_version() -> str | None:
    """Return the version of NVIDIA's driver, if its own program finds a GPU."""
    program = shutil.which("nvidia-smi") or _ROOT / "usr/lib/wsl/lib/nvidia-smi"
    command = [str(program), "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        versions = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=_NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return next((version for version in versions.split() if version.partition(".")[0].isdigit()), None)


def _has_card_without_driver() -> bool:
    """Return whether an NVIDIA card lacks NVIDIA's driver, as it may after an upgrade of the kernel."""
    # A container sees all the cards of its host, whether or not it is given one.
    is_container = any((_ROOT / marker).exists() for marker in (".dockerenv", "run/.containerenv"))
    if is_container or "KUBERNETES_SERVICE_HOST" in os.environ:
        return False
    for card in _ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            is_nvidia = (card / "vendor").read_text().startswith(_NVIDIA_PCI_VENDOR)
            is_gpu = (card / "class").read_text().startswith(_DISPLAY_PCI_CLASS)
            if is_nvidia and is_gpu and (card / "driver").resolve().name not in _WORKING_PCI_DRIVERS:
                return True
    return False


def _explain(error: Exception, cuda_version: str | None) -> PreconditionError:
    """Return the refusal for an error of torch's, with the most exact cause that can be found."""
    cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    if cuda_version is None:
        return _refusal(cause, "Check ROCm's driver")
    oldest_driver = _OLDEST_DRIVERS.get(int(cuda_version.partition(".")[0]))
    wanted = f"NVIDIA's driver {oldest_driver} or later" if oldest_driver else "a recent NVIDIA driver"
    driver = _driver_version()
    is_old = driver and oldest_driver and int(driver.partition(".")[0]) < oldest_driver
    if is_old or "too old" in cause:
        return _refusal(
            f"this torch uses CUDA {cuda_version}, which needs {wanted}, and the driver is {driver or 'older'}",
            "Update the driver, or install a build of torch for an older CUDA",
        )
    if "no kernel image" in cause:
        return _refusal(
            f"this torch, which uses CUDA {cuda_version}, has no code for the card",
            "Install a build of torch that supports it",
        )
    remedy = f"Check that `nvidia-smi` works, with {wanted}"
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        remedy += f", and that CUDA_VISIBLE_DEVICES={visible} names one of its GPUs"
    return _refusal(cause, remedy)


def _refusal(cause: str, remedy: str) -> PreconditionError:
    return PreconditionError(
        f"There is a GPU where the services run, but torch cannot use it: {cause}. {remedy}. To compute on the CPU "
        'instead, set CUDA_VISIBLE_DEVICES="" there.'
    )
