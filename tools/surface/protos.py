"""The gRPC contracts, through buf."""

import subprocess
import sysconfig
from pathlib import Path

from tools import ROOT

_BUF = Path(sysconfig.get_path("scripts"), "buf")
_FOUND_CHANGES = 100


def image(*, comments: bool) -> bytes:
    """A serialised FileDescriptorSet."""
    flags = [] if comments else ["--exclude-source-info"]
    return subprocess.check_output([_BUF, "build", *flags, "--output", "-#format=binpb"], cwd=ROOT)


def breaks(saved: Path, root: Path = ROOT) -> list[str]:
    """The changes since a saved image that buf.yaml's rules forbid."""
    done = subprocess.run([_BUF, "breaking", "--against", saved], cwd=root, stdout=subprocess.PIPE, text=True)
    if done.returncode != _FOUND_CHANGES:
        done.check_returncode()
    return done.stdout.splitlines()
