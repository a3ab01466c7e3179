"""Adds up the memory that a job holds at its peak.

A job goes through several *moments* that could each be its peak, such as the start of a backward pass and the loading
of its weights. Each is a sum of parts, and the estimate is the largest sum. The blocks' activations are measured. The
other parts follow the code that allocates them, and `benchmarks/memory_plan.py` checks the whole against real runs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rowsift_services.modeling import generation
from rowsift_services.modeling.memory.activations import BlockMemory, PassKind
from rowsift_services.modeling.memory.footprint import Footprint, count_weights
from rowsift_services.modeling.memory.plans import EXACT_PARTS, DeviceMemory, MemorySettings
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Training, Workload

Parts = dict[str, float]

_FLOAT32 = 4
# How much freed memory glibc keeps, as a share of the short-lived tensors at the peak. Real runs gave 0 to 0.6.
_CPU_FRAGMENTATION = 0.3
# How many logits exist at a time where the head is run in chunks.
_GPU_CHUNK_LOGITS = 1 << 27
_CPU_VOCABULARY_CHUNK_LOGITS = 1 << 21
_CPU_POSITION_CHUNK_LOGITS = 1 << 26
# The most entries of a row's gradient that are formed at once.
_FORMED_ENTRIES = 1 << 26


@dataclass(frozen=True)
class Estimate:
    """The memory of one job, in one precision, with given settings."""

    workload: Workload
    footprint: Footprint
    device: DeviceMemory
    precision: str
    settings: MemorySettings
    # How many columns of scores are computed together.
    block: int = 1

    def peak_parts(self) -> dict[str, int]:
        """Return the bytes of each part of the job's peak."""
        moments = [self._with_overheads(parts) for parts in self._moments()]
        if not self.device.is_gpu:
            loading = self._with_overheads(self._loading())
            # Short of memory, the system drops mapped files from a process. It knows nothing of a cap.
            if self.device.is_capped or sum(loading.values()) <= self.device.usable_bytes:
                moments.append(loading)
        largest = max(moments, key=lambda parts: sum(parts.values()))
        return {name: round(size) for name, size in largest.items() if size}

    def _with_overheads(self, parts: Parts) -> Parts:
        """Add what a process holds besides its tensors. Under a cap, freed tensors go straight back to the system."""
        keeps_freed_memory = not (self.device.is_gpu or self.device.is_capped)
        short_lived = sum(size for name, size in parts.items() if name not in (*EXACT_PARTS, "weight files"))
        fragmentation = _CPU_FRAGMENTATION * short_lived if keeps_freed_memory else 0
        return {"runtime": self.device.runtime_bytes, **parts, "fragmentation": fragmentation}

    def _moments(self) -> Iterator[Parts]:
        workload = self.workload
        if isinstance(workload, Training):
            yield from self._training(workload)
        elif isinstance(workload, GradientScoring):
            yield from self._gradient_scoring(workload)
        else:
            assert isinstance(workload, Inference)
            yield from self._inference(workload)

    # The moments of each kind of job

    def _loading(self) -> Parts:
        """On a CPU, the model's files are mapped and count as resident until their weights have been converted."""
        saved_dtype = self.footprint.saved_dtype
        saved_bytes = saved_dtype.itemsize if saved_dtype else _FLOAT32
        is_converted = saved_bytes != self._value_bytes or self.workload.quantization
        return {**self._weights(), "weight files": saved_bytes * self.footprint.weight_count if is_converted else 0}

    def _inference(self, workload: Inference) -> Iterator[Parts]:
        footprint = self.footprint
        tokens = self._tokens()
        blocks = footprint.blocks(self.precision, workload.longest_row, "forward")
        states = 2 * tokens * self._state_bytes
        if workload.reads_all_layers:
            # The batch's own, and copies for the row that is being read and the one before it.
            states += (tokens + 2 * workload.longest_row) * self._state_bytes * (len(blocks) + 1)
        yield {**self._weights(), "activations": states + tokens * _largest_peak(blocks)}
        if workload.generates:
            tokens = self._tokens(generation.BUDGET_FACTOR * self.settings.batch_tokens)
            blocks = footprint.blocks(self.precision, workload.longest_row, "caching")
            yield {
                **self._weights(),
                "activations": tokens * (2 * self._state_bytes + _largest_peak(blocks)),
                "keys and values": tokens * sum(block.kept for block in blocks),
            }
        elif footprint.changes_logits:
            yield {**self._weights(), "logits": tokens * footprint.vocabulary * (self._value_bytes + 2 * _FLOAT32)}
        elif not workload.is_classifier:
            yield {**self._weights(), "activations": states, "logits": self._logits_by_vocabulary(tokens)}

    def _training(self, workload: Training) -> Iterator[Parts]:
        footprint = self.footprint
        rows_of_process = math.ceil(workload.batch_size / workload.processes)
        tokens = min(self._tokens(), rows_of_process * workload.longest_row)
        head_count = footprint.vocabulary * footprint.width
        if workload.tuning == "full":
            held = self._full_tuning_state(workload)
            # The chunks' gradients for the head are added up, and then added to that of earlier batches.
            logits = self._logits_by_position(tokens) + head_count * (2 * _FLOAT32 + self._autocast_bytes)
        else:
            held = self._lora_state(workload)
            logits = (
                self._logits_by_position(tokens) if footprint.changes_logits else self._logits_by_vocabulary(tokens)
            )
        yield {**held, "activations": self._kept(tokens), "logits": logits}
        yield {**held, "activations": self._kept(tokens) + self._backward_workspace(tokens)}

    def _gradient_scoring(self, workload: GradientScoring) -> Iterator[Parts]:
        footprint = self.footprint
        shapes = footprint.shapes(workload.parameters)
        largest_count = max(math.prod(shape) for shape in shapes.values())
        includes_head = footprint.includes_head(workload.parameters)
        held = {**self._weights(), "reference gradients": workload.method.held_bytes(shapes, self.block)}
        tokens = self._tokens()

        # The probe compares one parameter's gradient at a time with a copy in float32.
        has_experts = any(len(shape) > 2 and math.prod(shape) == largest_count for shape in shapes.values())
        copies = 2 if has_experts or (footprint.is_head_tied and includes_head) else 1
        yield {**self._weights(), "one layer's gradient": largest_count * (copies * self._value_bytes + _FLOAT32)}

        # The logits' gradient takes their place, unless the model does more to them after its head.
        logit_count = tokens * footprint.vocabulary
        logits = logit_count * self._value_bytes * (2 if footprint.changes_logits else includes_head)
        kept = self._kept(tokens)
        yield {**held, "activations": kept, "logits": logits + self._logits_by_vocabulary(tokens)}

        in_block = 0.0
        at_head = 0.0
        if workload.method.held_bytes(shapes, 1) >= _FLOAT32 * largest_count:
            # The method works on whole gradients, and not on projections of them.
            in_block = self._product_workspace(min(largest_count, footprint.largest_parameter_in_block))
            if includes_head:
                # The gradients of a tied head are never formed.
                is_formed = self.block > 1 or not footprint.is_head_tied
                workspace = (
                    self._product_workspace(largest_count) if is_formed else self._autocast_bytes * largest_count
                )
                # Counts and real runs show that a second copy of the logits overlaps with that only in float32.
                logit_copy = _FLOAT32 * logit_count
                at_head = max(workspace, logit_copy) if self.precision == "bfloat16" else workspace + logit_copy
        yield {**held, "activations": kept, "logits": logits, "one layer's gradient": at_head}
        activations = kept + self._backward_workspace(tokens)
        yield {**held, "activations": activations, "logits": logits, "one layer's gradient": in_block}
        if not self.device.is_gpu:
            yield {**self._weights(), "features": workload.method.host_bytes(shapes, workload.rows)}
        if workload.scores_tokens:
            yield from self._token_scores(workload, held)

    def _token_scores(self, workload: GradientScoring, held: Parts) -> Iterator[Parts]:
        """One row goes through one block at a time, which is differentiated twice, with unfused attention."""
        footprint = self.footprint
        length = workload.longest_row
        blocks = footprint.blocks(self.precision, length, "backward")
        tangents = length * self._state_bytes * len(blocks)
        attention = 5 * _FLOAT32 * footprint.attention_heads * length**2
        block_count = min(footprint.largest_block_count, count_weights(footprint.shapes(workload.parameters)))
        yield {
            **held,
            "activations": tangents + attention + 3 * length * max(block.kept for block in blocks),
            "one layer's gradient": 3 * self._value_bytes * block_count,
        }
        if footprint.includes_head(workload.parameters):
            yield {
                **held,
                "activations": tangents,
                "logits": 3 * _FLOAT32 * length * footprint.vocabulary,
                "one layer's gradient": 3 * self._value_bytes * footprint.vocabulary * footprint.width,
            }

    # The parts

    @cached_property
    def _value_bytes(self) -> int:
        return 2 if self.precision == "bfloat16" else _FLOAT32

    @property
    def _autocast_bytes(self) -> int:
        """The size of the copy in which a value in float32 is computed with, if it needs one."""
        return 2 if self.precision == "bfloat16" else 0

    @property
    def _state_bytes(self) -> int:
        """The size of one token's hidden state."""
        return self.footprint.width * self._value_bytes

    def _tokens(self, budget: int | None = None) -> int:
        """Return the tokens in the largest batch. A long row comes whole, and a small job may not fill a batch."""
        workload = self.workload
        tokens = max(budget or self.settings.batch_tokens, workload.longest_row)
        return min(tokens, workload.rows * workload.longest_row) if workload.rows else tokens

    def _weights(self) -> Parts:
        footprint = self.footprint
        return {
            "weights": footprint.weight_bytes(self._value_bytes) + footprint.largest_packed_count * self._value_bytes,
            "adapter": _FLOAT32 * footprint.adapter_count,
        }

    def _lora_state(self, workload: Training) -> Parts:
        """Return the weights, and an adapter in float32 with its gradients and Adam's two moments."""
        footprint = self.footprint
        trained_count, expert_count = footprint.adapter_count, 0.0
        if not trained_count:
            shapes, expert_count = footprint.new_lora(workload.lora_rank, workload.lora_modules)
            trained_count = count_weights(shapes)
        # peft adds its update to a copy of the experts' weights, which autograd keeps, and then gives a gradient.
        block_count = max(1, len(footprint.block_names))
        blocks_copied = 3 if self.settings.checkpointing else block_count + 2
        copies = expert_count * self._value_bytes * blocks_copied / block_count
        adapter_bytes = _FLOAT32 * trained_count
        return {**self._weights(), "adapter": adapter_bytes + copies, "optimiser": 3 * adapter_bytes}

    def _full_tuning_state(self, workload: Training) -> Parts:
        """Return the weights, their gradients and Adam's moments, which are all in float32 and may be sharded."""
        footprint = self.footprint
        own_bytes = _FLOAT32 * footprint.weight_count / workload.processes
        if workload.processes > 1:
            # FSDP holds two blocks whole, and the weights outside the blocks, each with its gradient.
            gathered = 2 * footprint.largest_block_count + footprint.count_outside_blocks
            copies = gathered * (self._value_bytes + _FLOAT32)
        else:
            # Autograd keeps autocast's copy of each weight.
            in_blocks = footprint.weight_count - footprint.count_outside_blocks
            copies = self._autocast_bytes * (
                footprint.largest_block_count if self.settings.checkpointing else in_blocks
            )
        return {"weights": own_bytes + copies, "optimiser": 3 * own_bytes}

    @cached_property
    def _blocks_with_gradients(self) -> Sequence[BlockMemory]:
        workload = self.workload
        if not isinstance(workload, Training):
            return self.footprint.blocks(self.precision, workload.longest_row, "backward")
        kind: PassKind = "training" if self.device.is_gpu else "training on a CPU"
        blocks = self.footprint.blocks(self.precision, workload.longest_row, kind)
        if not (workload.tuning == "lora" and workload.lora_dropout):
            return blocks
        # Each adapted layer keeps a copy of its input, and a mask. Its inputs are about half of both its sides.
        shapes, _ = self.footprint.new_lora(workload.lora_rank, workload.lora_modules)
        inputs = sum(shape[-1] for shape in shapes.values()) / 2 / len(blocks)
        copies = inputs * (self._value_bytes + (1 if self.device.is_gpu else self._value_bytes))
        return [BlockMemory(block.kept + copies, block.peak + copies) for block in blocks]

    def _kept(self, tokens: int) -> float:
        """Return the activations that exist when a forward pass has ended."""
        blocks = self._blocks_with_gradients
        state_in_float32 = _FLOAT32 * self.footprint.width
        is_full_tuning = isinstance(self.workload, Training) and self.workload.tuning == "full"
        if self.settings.checkpointing:
            in_blocks: float = len(blocks) * (state_in_float32 if is_full_tuning else self._state_bytes)
        else:
            in_blocks = sum(block.kept for block in blocks)
            # A block's two norms keep more if their weights get gradients.
            if is_full_tuning:
                in_blocks += len(blocks) * 2 * state_in_float32
            elif isinstance(self.workload, GradientScoring) and self._scores_norms(self.workload):
                in_blocks += len(blocks) * 2 * self._state_bytes
        # The last norm keeps its input in float32, and the head its own input and that input's gradient.
        return tokens * (in_blocks + state_in_float32 + 2 * self._state_bytes)

    def _scores_norms(self, workload: GradientScoring) -> bool:
        return any(len(shape) == 1 for shape in self.footprint.shapes(workload.parameters).values())

    def _backward_workspace(self, tokens: int) -> float:
        """Return what the backward pass of one block holds besides `_kept`."""
        blocks = self._blocks_with_gradients
        if self.settings.checkpointing:
            return tokens * _largest_peak(blocks)
        return tokens * max(block.peak - block.kept for block in blocks)

    def _product_workspace(self, weight_count: int) -> float:
        """Return what it takes to multiply rows' gradients for one parameter with the references'."""
        if self.block > 1:
            return 2 * _FLOAT32 * weight_count
        # A gradient is formed some lines at a time, and the references' is cast to the model's precision.
        return 3 * _FLOAT32 * min(weight_count, _FORMED_ENTRIES) + self._autocast_bytes * weight_count

    def _logits_by_vocabulary(self, tokens: int) -> float:
        """Return the memory of `head.py`, which runs a plain head on a part of the vocabulary at a time."""
        entries = _GPU_CHUNK_LOGITS if self.device.is_gpu else _CPU_VOCABULARY_CHUNK_LOGITS
        return min(entries, tokens * self.footprint.vocabulary) * 2 * _FLOAT32

    def _logits_by_position(self, tokens: int) -> float:
        """Return the memory of a head that training runs, and differentiates, on some positions at a time."""
        entries = _GPU_CHUNK_LOGITS if self.device.is_gpu else _CPU_POSITION_CHUNK_LOGITS
        positions = min(tokens, self.settings.batch_tokens)
        return min(entries, positions * self.footprint.vocabulary) * 4 * _FLOAT32


def _largest_peak(blocks: Sequence[BlockMemory]) -> float:
    return max(block.peak for block in blocks)
