"""Checks Rowsift on a GPU, with random weights in real shapes. docs/gpu-check.md says how to run and read it.

- `subjects` has the models and the sizes of their rows.
- `plain` has what Rowsift is compared with: ordinary torch, transformers and peft.
- `agreement`, `memory` and `speed` are the three checks.
- `parts` runs one check on one model, and writes its result file.

It needs no network, and only torch, transformers, peft, numpy, pyarrow and grpcio.
"""
