"""Keeps bitsandbytes from fetching code. This module loads without torch.

On a processor with AVX512-BF16, importing bitsandbytes downloads a kernel from the hub and loads it, and no setting
stops that. peft imports bitsandbytes wherever it is installed, so this would happen for every adapter. The kernel
serves only bitsandbytes' own layers, which Rowsift does not use.
"""

import sys


class _ImportWatcher:
    """Finds no module. It tells bitsandbytes that the processor lacks the feature, just before bitsandbytes asks."""

    def find_spec(self, name: str, _path: object, _target: object = None) -> None:
        if name == "bitsandbytes.backends.cpu.ops":
            from bitsandbytes import functional

            functional.has_avx512bf16 = lambda: False


def forbid_download() -> None:
    """Make any later import of bitsandbytes leave the hub alone."""
    sys.meta_path.insert(0, _ImportWatcher())
