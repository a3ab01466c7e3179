"""Prepares a model for training, and saves it as transformers and peft expect."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rowsift.errors import InputError
from rowsift.results import AdapterBase
from rowsift_services.modeling import lora_targets
from rowsift_services.modeling.loading import adapter_names, adapters, names, wrappers
from rowsift_services.modeling.loading.adapters import GENERATION_FILE, WEIGHTS_FILE
from rowsift_services.modeling.loading.weights import Network, load_causal_lm
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.training.chat_tokens import ChatTokens, token_tables
from rowsift_services.training.optimizer_state import trainable_parameters
from rowsift_services.training.settings import Settings


def prepare(
    base: Path,
    adapter: Path | None,
    settings: Settings,
    load_spec: LoadSpec,
    chat_tokens: ChatTokens | None = None,
    *,
    for_sharding: bool = False,
) -> Network:
    """Return the network to train. With `chat_tokens`, those that the model never learned are trained too.

    With `for_sharding`, weights that are stored in bfloat16 may be left so, for `ShardedNetwork` to widen.
    """
    if settings.tuning == "full":
        # Such weights are mapped from their files, so the processes share them. Widened, each would have a whole copy.
        can_widen_later = for_sharding and not adapter and _is_stored_in_bfloat16(base)
        if load_spec.precision == "bfloat16" and not can_widen_later:
            # A small step vanishes in bfloat16's eight bits, so only the arithmetic may use it.
            load_spec = replace(load_spec, precision="float32")
        return _prepare_full_tuning(base, adapter, load_spec, chat_tokens)
    network = load_causal_lm(base, adapter, load_spec, trainable=True)
    if not adapter:
        return _add_lora(network, settings, chat_tokens)
    if chat_tokens:
        return _add_untrained_tokens(network, chat_tokens)
    return network


def _is_stored_in_bfloat16(base: Path) -> bool:
    """Return whether every weight in a model's files is in bfloat16, whatever its config says."""
    types = set()
    for path in base.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            weight_names = file.keys()
            types |= {file.get_slice(name).get_dtype() for name in weight_names}
    return types == {"BF16"}


def _prepare_full_tuning(
    base: Path, adapter: Path | None, load_spec: LoadSpec, chat_tokens: ChatTokens | None
) -> PreTrainedModel:
    network = load_causal_lm(base, adapter, load_spec)
    origin = wrappers.origin_of(network)
    if origin and not origin.stands_alone:
        raise InputError(
            f"transformers cannot save the text model of {origin.wrapper_class} by itself, so it cannot be tuned in "
            "full. Give --tuning lora."
        )
    if adapter:
        network = network.merge_and_unload()
    if chat_tokens:
        chat_tokens.reinitialise_untrained(network)
    return network.requires_grad_(True)


def _add_lora(network: PreTrainedModel, settings: Settings, chat_tokens: ChatTokens | None) -> PeftModel:
    """Return the network with a new LoRA adapter."""
    module_names = _module_names(settings)
    targets = lora_targets.choose(network, module_names)
    if targets.parameters and settings.lora_dropout:
        raise InputError(
            "LoRA on experts has no dropout. Leave out --lora-dropout, or take experts out of lora_modules."
        )
    table_names = _table_names(network)
    # peft cannot give one table both kinds of adapter, and LoRA on a table can teach it a token.
    adapts_a_table = any(table in targets.modules for table in table_names)
    untrained = chat_tokens.reinitialise_untrained(network) if chat_tokens and not adapts_a_table else []
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=targets.modules,
        target_parameters=targets.parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        trainable_token_indices=dict.fromkeys(table_names, untrained) if untrained else None,
    )
    torch.manual_seed(settings.seed)
    adapted = adapters.inject(network, config)
    if lora_targets.ALL_LINEAR not in module_names and not adapters.expert_weights(network):
        config.target_modules = set(module_names)
    return adapted


def _module_names(settings: Settings) -> list[str]:
    return [name.strip() for name in settings.lora_modules.split(",")]


def _add_untrained_tokens(network: PeftModel, chat_tokens: ChatTokens) -> PeftModel:
    """Return an adapter that is trained further, with embedding rows of its own for any token that it never learned."""
    if any(trainable_parameters(table) for table in token_tables(network)):
        return network
    untrained = chat_tokens.reinitialise_untrained(network)
    if not untrained:
        return network
    config = network.active_peft_config
    # The adapter has to be applied again. Other ways to start LoRA, such as PiSSA, change the base's weights each time.
    if not (type(config) is LoraConfig and config.init_lora_weights in (True, False, "gaussian")):
        raise InputError(
            "The model never learned the tokens that end or frame its replies, and this kind of adapter cannot teach "
            "them. Give --tuning full, or --template plain."
        )
    adapter_weights = {name: parameter.detach() for name, parameter in trainable_parameters(network).items()}
    base_network = network.unload()
    config.trainable_token_indices = dict.fromkeys(_table_names(base_network), untrained)
    network = adapters.inject(base_network, config)
    network.load_state_dict(adapter_weights, strict=False)
    return network


def _table_names(network: PreTrainedModel) -> list[str]:
    """Return the names of the embedding and the head."""
    tables = token_tables(network)
    return [name for name, module in network.named_modules() if module in tables]


def notices(network: Network, settings: Settings, *, had_adapter: bool) -> list[str]:
    """Return what the user should know about a network that `prepare` gave: what is trained, and how it is saved."""
    is_new_lora = settings.tuning == "lora" and not had_adapter
    names_all_linear = lora_targets.ALL_LINEAR in _module_names(settings)
    found = lora_targets.describe_unadapted(network) if is_new_lora and names_all_linear else []
    origin = wrappers.origin_of(network)
    if origin and settings.tuning == "full":
        found.append(
            f"Only the text model is trained and saved. It is a {type(network).__name__}, which reads no images."
        )
    elif origin:
        found.append(
            f"Only the text model is adapted. To use the adapter with peft, load its base as {origin.wrapper_class}."
        )
    return found


def save(network: Network, folder: Path, start_adapter: Path | None, base: AdapterBase) -> None:
    """Save a trained network. `start_adapter` is the one that training began with, and `base` is an adapter's base."""
    if not isinstance(network, PeftModel):
        network.save_pretrained(folder)
        return
    holds_tables = start_adapter is not None and _holds_whole_layers(start_adapter)
    network.save_pretrained(folder, save_embedding_layers=holds_tables)

    # peft writes this machine's paths, and sets in no fixed order. Either would give equal weights another id.
    (folder / "README.md").unlink(missing_ok=True)
    config_path = folder / "adapter_config.json"
    config = json.loads(config_path.read_bytes())
    if "hub" in base:
        config |= {"base_model_name_or_path": base["hub"]["repo"], "revision": base["hub"]["commit"]}
    else:
        config |= {"base_model_name_or_path": base["artifact"], "revision": None}
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()
    if isinstance(config.get("target_parameters"), list):
        config["target_parameters"].sort()
    if origin := wrappers.origin_of(network):
        adapter_names.rename_for_wrapper(folder / WEIGHTS_FILE, config, origin)
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True))


def save_stop_tokens(network: Network, folder: Path) -> None:
    """Save the tokens at which an adapter stops, which may not be its base's. peft saves no settings for generation."""
    (folder / GENERATION_FILE).write_text(json.dumps({"eos_token_id": network.generation_config.eos_token_id}))


def _holds_whole_layers(adapter: Path) -> bool:
    with safe_open(adapter / WEIGHTS_FILE, "pt") as file:
        weight_names = file.keys()
    text_names = (name for name in weight_names if not names.is_in_tower(name))
    return any("lora_" not in name and "trainable_tokens" not in name for name in text_names)
