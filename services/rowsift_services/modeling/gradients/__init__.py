"""Per-row gradients, from one batched backward pass.

Read the modules in this order:

- `factors`: why a row's gradient need never be formed, and the arithmetic on its factors.
- `layers`: how each kind of layer's factors follow from its input and its output's gradient.
- `loss_gradient`: where the backward pass starts, for any objective.
- `hooks`: collects the factors while autograd runs.
- `unfreezing`: plain autograd, one parameter at a time, for the probe and for layers that have no rule.
- `probe`: checks the factors against autograd, once for each model.
- `selection`: which parameters `--parameters` chooses.
- `target_parts`: divides a dot product among a row's tokens, for `trace`.
- `capture`: `Gradients`, which puts those together and is what scoring uses.
- `sketches`: short random projections of gradients, for indexes.
"""
