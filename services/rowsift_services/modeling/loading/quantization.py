"""Loads a model that is quantised, or that is to be quantised as it is loaded, one weight at a time.

The network keeps its ordinary layers. Only their weights differ: `quantized_weight.py` says how. transformers does the
loading, with its own renaming and joining of weights. It reads them through `quantized_files.py`, and passes each one
through the quantiser below, so the whole unquantised model never exists.
"""

import copy
import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rowsift.errors import InputError
from rowsift_services.modeling.devices import default_device
from rowsift_services.modeling.library_internals import float32_module_names, load_in_float32
from rowsift_services.modeling.loading import quantization_formats as formats
from rowsift_services.modeling.loading.quantized_files import open_weights
from rowsift_services.modeling.loading.quantized_weight import QuantizedWeight
from rowsift_services.modeling.settings import LoadSpec

_METHOD = "rowsift"


def applies(base: Path, load_spec: LoadSpec) -> bool:
    """Return whether a model must be loaded by this module. Refuse one whose format it cannot read."""
    return bool(formats.stored_format(formats.saved_config(base)) or load_spec.quantization)


def is_quantized(network: nn.Module) -> bool:
    """Return whether any of a network's weights is held in 4 or 8 bits."""
    return any(isinstance(parameter, QuantizedWeight) for parameter in network.parameters())


def stored_bytes(tensor: Tensor) -> int:
    """Return the memory that a tensor takes. A quantised weight's own shape and dtype would overstate it."""
    if isinstance(tensor, QuantizedWeight):
        return tensor.codes.nbytes + tensor.scales.nbytes
    return tensor.nbytes


def from_pretrained(
    model_class: type[PreTrainedModel], base: Path, config: PreTrainedConfig, load_spec: LoadSpec, **options: object
) -> tuple[PreTrainedModel, dict[str, Iterable[str]]]:
    """Do what `model_class.from_pretrained` does with `output_loading_info`, for a model to which `applies` does."""
    plan = _QuantizationPlan(base, load_spec)
    if plan.format in ("nf4", "fp4") and not importlib.util.find_spec("bitsandbytes"):
        raise InputError("4-bit weights need bitsandbytes, which is not installed. Run: pip install bitsandbytes")
    config = _without_quantization(config)
    if not issubclass(model_class, PreTrainedModel):
        # An auto class takes no state dict, so it is only asked which class it stands for.
        with torch.device("meta"):
            shell = model_class.from_config(config)
        model_class, config = type(shell), shell.config
    with open_weights(base, formats.quantization_settings(formats.saved_config(base))) as weights:
        try:
            network, report = model_class.from_pretrained(
                None, config=config, state_dict=weights, quantization_config=plan, **options
            )
        except RuntimeError as error:
            raise plan.failure or error from None
    # peft and TRL would otherwise look for the layers of some quantisation library.
    network.hf_quantizer.remove_quantization_config(network)
    if network.can_generate() and (base / "generation_config.json").exists():
        network.generation_config = GenerationConfig.from_pretrained(base)
    return network, report


def pack_on_meta(network: PreTrainedModel, base: Path, load_spec: LoadSpec) -> None:
    """Give a network on the meta device the quantised weights that `from_pretrained` would give a real one."""
    plan = _QuantizationPlan(base, load_spec)
    if not plan.format:
        return
    for name in plan.weights_to_quantize(network) + plan.weights_saved_packed(network):
        module, role = _owner(network, name)
        plain = network.get_parameter(name)
        shape = plain.T.shape if isinstance(module, Conv1D) else plain.shape
        weight = QuantizedWeight.empty(shape, plan.format, plain.dtype, plain.device)
        setattr(module, role, nn.Parameter(weight.T if isinstance(module, Conv1D) else weight))


class _QuantizationPlan(QuantizationConfigMixin):  # type: ignore[misc]
    """Which weights are quantised, and how. transformers takes it as a `quantization_config`."""

    def __init__(self, base: Path, load_spec: LoadSpec) -> None:
        saved = formats.saved_config(base)
        self.quant_method = _METHOD
        self.stored = formats.stored_format(saved)
        self.requested = load_spec.quantization
        self.format = formats.held_format(self.stored, self.requested)
        self.precision = load_spec.precision
        self.device = load_spec.device or str(default_device())
        skipped = formats.quantization_settings(saved).get("llm_int8_skip_modules")
        self.skipped_when_saved = [str(name) for name in skipped] if isinstance(skipped, list) else []
        # Since version 5, transformers has a layer's experts in one parameter, which bitsandbytes passes over.
        self.has_packed_experts = str(saved.get("transformers_version")).startswith("4.")
        # transformers reports any error in the quantiser, even a lack of memory, as a failure to convert weights.
        self.failure: Exception | None = None

    def weights_to_quantize(self, network: PreTrainedModel) -> list[str]:
        """Return the names of the weights that are to be in nf4, however they were saved."""
        if not self.requested:
            return []
        # A checkpoint in nf4 may have left its most sensitive layers out on purpose.
        linear_weights = [] if self.stored == self.requested else _linear_weights(network)
        return linear_weights + _expert_weights(network)

    def weights_saved_packed(self, network: PreTrainedModel) -> list[str]:
        """Return the names of the weights that the files hold packed, as far as the config tells."""
        if self.stored not in formats.PACKED_FORMATS:
            return []
        names = _linear_weights(network) + (_expert_weights(network) if self.has_packed_experts else [])
        return [name for name in names if not _is_listed(name, self.skipped_when_saved)]


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """Has transformers pass the weights that need it through `_Quantize`, as it loads them."""

    quantization_config: _QuantizationPlan
    is_trainable = True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_options: object) -> None:
        self.to_quantize = frozenset(self.quantization_config.weights_to_quantize(model))
        # Rounding a weight to bfloat16 first would give it other codes than it has in float32.
        load_in_float32(model, self.to_quantize)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_options: object) -> bool:
        module, role = _owner(model, param_name)
        return param_name in self.to_quantize or (isinstance(module, Conv1D) and role == "weight")

    def get_quantize_ops(self) -> "_Quantize":
        return _Quantize(self.quantization_config, self.to_quantize)

    def is_serializable(self) -> bool:
        return False


class _Quantize(ConversionOps):  # type: ignore[misc]
    """Turns a weight that has just been read into the form in which it is held."""

    def __init__(self, plan: _QuantizationPlan, to_quantize: frozenset[str]) -> None:
        self._plan = plan
        self._to_quantize = to_quantize

    def convert(
        self, weights: Mapping[str, Tensor | list[Tensor]], *, model: PreTrainedModel, **_options: object
    ) -> dict[str, Tensor]:
        """Return the weights in their held form. Each may come in a list of one."""
        try:
            return {
                name: self._held_form(model, name, values[0] if isinstance(values, list) else values)
                for name, values in weights.items()
            }
        except Exception as error:
            self._plan.failure = self._plan.failure or error
            raise

    def _held_form(self, network: PreTrainedModel, name: str, weight: Tensor) -> Tensor:
        dtype = getattr(torch, self._plan.precision)
        # GPT-2's Conv1D has its weight transposed, and bitsandbytes packs it as a linear layer's.
        is_transposed = isinstance(_owner(network, name)[0], Conv1D)
        if is_transposed and not isinstance(weight, QuantizedWeight):
            weight = weight.T
        is_nf4 = isinstance(weight, QuantizedWeight) and weight.format == "nf4"
        if name in self._to_quantize and not is_nf4:
            weight = QuantizedWeight.quantize(weight, dtype, torch.device(self._plan.device))
        if is_transposed:
            weight = weight.T
        # transformers leaves this check to the quantiser.
        if weight.shape != (expected := network.get_parameter(name).shape):
            raise ValueError(f"{name} has the shape {list(weight.shape)}, and its config says {list(expected)}.")
        return weight.to(dtype)


def _linear_weights(network: PreTrainedModel) -> list[str]:
    """Return the weights of the linear layers, but for the head and any that the model needs in float32."""
    kept = HfQuantizer.get_modules_to_not_convert(network, keep_in_fp32_modules=float32_module_names(network))
    # A classifier's head is outside its base model too.
    linear_layers = {module for module in network.base_model.modules() if type(module) in (nn.Linear, Conv1D)}
    layers = (name for name, module in network.named_modules() if module in linear_layers)
    return [f"{name}.weight" for name in layers if not _is_listed(name, kept)]


def _expert_weights(network: PreTrainedModel) -> list[str]:
    """Return the parameters that each hold one matrix for every expert of a layer."""
    names = [name for name, parameter in network.named_parameters() if parameter.ndim == 3]
    return [name for name in names if type(_owner(network, name)[0]).__name__.endswith("Experts")]


def _is_listed(name: str, modules: Sequence[str]) -> bool:
    """Return whether a name lies within any of some modules. What stands before "layers" differs between versions."""
    endings = (module[max(module.find("layers."), 0) :] for module in modules)
    return any(f".{ending}." in f".{name}." for ending in endings)


def _owner(network: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the module that holds a parameter, and the parameter's name there."""
    module_name, _, role = name.rpartition(".")
    return network.get_submodule(module_name), role


def _without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return config
