"""Adds up the memory that a job holds at its peak."""

from rowsift_services.modeling.memory.footprint import Footprint
from rowsift_services.modeling.memory.plans import DeviceMemory, MemorySettings
from rowsift_services.modeling.memory.workloads import GradientScoring, Training, Workload


def peak_parts(
    workload: Workload, footprint: Footprint, device: DeviceMemory, settings: MemorySettings, block: int
) -> dict[str, int]:
    """Return the bytes of each part of a job's peak."""
    tokens = max(settings.batch_tokens, workload.longest_row)
    weight_bytes = 0.75 if workload.quantization else footprint.value_bytes
    one_block = tokens * footprint.linear_sides * footprint.value_bytes // footprint.blocks
    parts = {"runtime": 10**9 if device.is_gpu else 5 * 10**8, "weights": int(footprint.parameter_count * weight_bytes)}
    parts["activations"] = one_block
    if settings.has_gradients:
        parts["activations"] *= 3 if settings.checkpointing else footprint.blocks
    if isinstance(workload, Training):
        trained = footprint.parameter_count if workload.tuning == "full" else footprint.scored_count("lora")
        parts["optimiser"] = 14 * trained
    if isinstance(workload, GradientScoring):
        shapes = {"all": [footprint.scored_count(workload.parameters)]}
        parts["reference gradients"] = workload.method.held_bytes(shapes, block)
    return parts
