"""Counts what Rowsift's own code would need on a GPU, by running it on torch's meta device, which holds no values.

- `counter` adds up the bytes of live tensors, and notes each time that the host would wait for the GPU.
- `values` gives tensors the values that the code asks them for.
- `shape_cache` makes that quick.
- `jobs` plans a whole job, and counts it.
- `stand_ins` replaces what a GPU has and the meta device lacks: autocast and fused attention.

The counts leave out the CUDA context, the kernels' workspaces and fragmentation.
"""
