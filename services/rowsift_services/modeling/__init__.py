"""Load a model, encode rows, batch them, and capture gradients."""

import os

# Large tensors are freed and made again in every batch. On huge pages that costs far fewer page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# transformers would otherwise fetch and run code from the hub for some layers.
os.environ.setdefault("USE_HUB_KERNELS", "0")
