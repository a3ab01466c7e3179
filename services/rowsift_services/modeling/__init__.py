"""Load a model, encode rows, batch them, and capture gradients."""

import os

from rowsift_services.modeling.loading import quantization_imports

# Large tensors are freed and made again in every batch. On huge pages that costs far fewer page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# oneDNN and torch each keep kernels for 1,024 shapes, which takes 0.5 GB, and packed batches seldom repeat a shape.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
# transformers would otherwise fetch and run code from the hub for some layers.
os.environ.setdefault("USE_HUB_KERNELS", "0")
quantization_imports.watch()
