"""Makes it harmless for bitsandbytes to be installed. This module loads without torch.

Rowsift uses two of its kernels, and none of its layers. Two things happen for those layers' sake, and no setting stops
either:

- On a processor with AVX512-BF16, importing bitsandbytes downloads a kernel from the hub, and loads it.
- peft imports bitsandbytes for every adapter, which takes more than a second.
"""

import sys


class _ImportWatcher:
    """Finds no module. It changes the answer to each library's question, just before the library asks it."""

    def find_spec(self, name: str, _path: object, _target: object = None) -> None:
        """Change a library's answer if this is the import that needs it, and leave the import to the next finder."""
        if name == "bitsandbytes.backends.cpu.ops":
            from bitsandbytes import functional

            functional.has_avx512bf16 = lambda: False
        elif name == "peft.auto":
            # It is the first module that peft imports.
            from peft import import_utils

            import_utils.is_bnb_available = lambda: False


def watch() -> None:
    """Keep later imports of bitsandbytes and peft from doing either."""
    sys.meta_path.insert(0, _ImportWatcher())
