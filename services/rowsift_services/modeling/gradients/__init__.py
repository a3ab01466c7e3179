"""Per-row gradients, from one batched backward pass.

Read the modules in this order:

- `factors`: why a row's gradient need never be formed, and the arithmetic on its factors.
  It builds on `token_layout` and `products`, and `experts` has the factor for a stack of experts.
- `operations`: how a factor follows from an operation's input and its output's gradient.
  `batch_layout` tells it which row each token belongs to.
- `layers`: where to watch for those operations. `tracking` sees them in a layer of any class, and `pullbacks` carries
  their factors back to the parameters.
- `loss_gradient`: where the backward pass starts, for any objective.
- `hooks`: collects the factors while autograd runs.
- `unfreezing`: plain autograd, one parameter at a time, for the probe and for layers that have no rule.
- `probe`: checks the factors against autograd, once for each model.
- `selection`: which parameters `--parameters` chooses.
- `target_parts`: divides a dot product among a row's tokens, for `trace`.
- `capture`: `Gradients`, which puts those together and is what scoring uses.
- `sketches`: short random projections of gradients, for indexes.
"""
