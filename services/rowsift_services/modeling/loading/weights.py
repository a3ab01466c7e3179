"""Loads a model's weights from its folder. Every model that Rowsift runs is opened here."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from rowsift.errors import InputError
from rowsift_services.modeling.devices import default_device
from rowsift_services.modeling.loading import adapters, configs, quantization, wrappers
from rowsift_services.modeling.settings import LoadSpec

if TYPE_CHECKING:
    from peft import PeftModel

# A causal language model, with or without an adapter. peft is slow to import, so it is loaded only for an adapter.
Network: TypeAlias = "PreTrainedModel | PeftModel"

# While transformers builds a model, it changes torch's default dtype and its initialisers for the whole process.
_BUILDING = threading.Lock()


def load_causal_lm(base: Path, adapter: Path | None, load_spec: LoadSpec, *, trainable: bool = False) -> Network:
    """Load a causal language model, with its adapter if it has one. With `trainable`, the adapter can be trained.

    Of a multimodal wrapper, only the text model is kept.
    """
    auto_class = wrappers.auto_class(configs.read_config(base))
    network, missing = _from_pretrained(auto_class, "a causal language model", base, load_spec)
    is_wrapper = wrappers.is_wrapper(network.config)
    if is_wrapper:
        missing = sorted(wrappers.text_weight_names(network).intersection(missing))
    if missing:
        raise InputError(f"The model's files lack {len(missing)} weights, such as {missing[0]}. Give a whole model.")
    if is_wrapper:
        with _BUILDING:
            network = wrappers.text_model(network)
    if adapter:
        network = adapters.attach(network, adapter, trainable=trainable)
    return _move_to_device(network, load_spec)


def load_classifier(base: Path, load_spec: LoadSpec) -> PreTrainedModel:
    """Load a trained model for sequence classification."""
    network, missing = _from_pretrained(AutoModelForSequenceClassification, "a classifier", base, load_spec)
    if missing:
        raise InputError(f"The model is not a trained classifier: it lacks {missing[0]}. Give one that is.")
    return _move_to_device(network, load_spec)


def load_regressor(base: Path, load_spec: LoadSpec) -> PreTrainedModel:
    """Load a model with a head that has one output. Unless the model has such a head already, it is random."""
    network, _ = _from_pretrained(
        AutoModelForSequenceClassification,
        "a regressor",
        base,
        load_spec,
        num_labels=1,
        problem_type="regression",
        ignore_mismatched_sizes=True,
    )
    return _move_to_device(network, load_spec)


def _from_pretrained(
    auto_class: type[AutoModelForCausalLM | AutoModelForSequenceClassification],
    description: str,
    base: Path,
    load_spec: LoadSpec,
    **overrides: object,
) -> tuple[PreTrainedModel, list[str]]:
    """Return the network, and the weights that its files lack. transformers makes those random, and only logs it."""
    dtype = getattr(torch, load_spec.precision)
    # This refuses a faulty config with the cause, which reading it with overrides would not.
    configs.read_config(base)
    is_quantized = quantization.applies(base, load_spec)
    try:
        config, options = AutoConfig.from_pretrained(
            base, trust_remote_code=False, return_unused_kwargs=True, **overrides
        )
        if load_spec.device == "meta":
            with _BUILDING, torch.device("meta"):
                network = auto_class.from_config(config, dtype=dtype).eval()
            quantization.pack_on_meta(network, base, load_spec)
            return network, []
        options |= {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        if load_spec.precision == "float64":
            # torch multiplies groups of experts only in lower precisions.
            options["experts_implementation"] = "eager"
        device = _device(load_spec)
        if device.type != "cpu" and not is_quantized:
            # Each weight then goes straight to the GPU, and the host never holds the whole model.
            options["device_map"] = device
        with _BUILDING:
            if is_quantized:
                network, report = quantization.from_pretrained(auto_class, base, config, load_spec, **options)
                # Only the weights that were quantised are there yet, and a wrapper is run before it is returned.
                network.to(device)
            else:
                network, report = auto_class.from_pretrained(base, config=config, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot load the model as {description}: {cause} Give another.") from error
    return network, sorted(report["missing_keys"])


def _move_to_device(network: PreTrainedModel, load_spec: LoadSpec) -> PreTrainedModel:
    return network.to(_device(load_spec))


def _device(load_spec: LoadSpec) -> torch.device:
    return torch.device(load_spec.device or default_device())
