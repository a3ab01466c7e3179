"""Plans how a job fits in a device's memory, from the model's configuration alone.

Read it in this order:

1. `workloads` describes a job, and `plans` has the answer: a device, the settings chosen for it, and the expected peak.
2. `footprint` measures a model's weights and activations on the meta device.
3. `estimates` adds up a job's peak for given settings.
4. `planner` finds the fastest settings that fit, and what to change if there are none.

The first two modules need no torch.
"""
