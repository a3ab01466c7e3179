"""Tiny random models of the architectures that people use, saved as their makers publish them.

A multimodal model keeps its vision tower and its checkpoint's key names. Every model has the 900 tokens of
`support.tokenizer`, and windows so short that the tests' rows outgrow them.
"""

import copy
import json
from dataclasses import dataclass, field

import torch
import transformers as hf

from tests import support

_TOKENS = {"vocab_size": 900, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 3}
_SMALL = _TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
_CLASSIC = _SMALL | {"num_attention_heads": 4, "max_position_embeddings": 2048}
_MODERN = _CLASSIC | {"intermediate_size": 48, "num_key_value_heads": 2}
_WITH_HEAD_SIZE = _MODERN | {"head_dim": 8}
_WINDOWED = _WITH_HEAD_SIZE | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_group": 1,
    "topk_group": 1,
}
_DELTA_NET = _WITH_HEAD_SIZE | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN3_5 = _DELTA_NET | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 24}
_GEMMA3 = _WINDOWED | {"query_pre_attn_scalar": 8}
_GEMMA4 = _WINDOWED | {
    # The last two layers reuse the keys and values of the first two.
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 900,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 5.0,
}
_LLAMA4 = _WITH_HEAD_SIZE | {
    "num_local_experts": 4,
    "intermediate_size_mlp": 40,
    "interleave_moe_layer_step": 2,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 16,
    "floor_scale": 16,
}

# Rows of more tokens than this change the frequencies of "phi3-longrope".
ORIGINAL_CONTEXT = 24
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [1.5, 3.0, 6.0, 12.0],
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
}

_TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 8, "patch_size": 2}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 16}
_LLAMA4_TOWER = _TOWER | _PATCHES | {"vision_output_dim": 20, "projector_input_dim": 20, "projector_output_dim": 20}


@dataclass(frozen=True)
class Architecture:
    """How to configure a tiny model."""

    model_type: str
    # The settings of its text model.
    text: dict
    # For a multimodal wrapper: the settings of its vision tower, and its own.
    vision: dict | None = None
    wrapper: dict = field(default_factory=dict)
    has_experts: bool = False
    # Whether it has recurrent or convolutional layers.
    is_hybrid: bool = False

    @property
    def is_wrapper(self):
        return self.vision is not None


ARCHITECTURES = {
    "llama": Architecture("llama", _MODERN),
    "qwen2": Architecture("qwen2", _MODERN | {"tie_word_embeddings": True}),
    "qwen3": Architecture("qwen3", _WITH_HEAD_SIZE),
    "smollm3": Architecture("smollm3", _MODERN | {"no_rope_layers": [1, 0]}),
    "glm4": Architecture("glm4", _WITH_HEAD_SIZE),
    "cohere2": Architecture("cohere2", _WINDOWED | {"logit_scale": 0.5}),
    "phi3-longrope": Architecture(
        "phi3", _MODERN | {"original_max_position_embeddings": ORIGINAL_CONTEXT, "rope_parameters": _LONGROPE}
    ),
    "gemma3-text": Architecture("gemma3_text", _GEMMA3),
    "opt": Architecture("opt", _CLASSIC | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.1}),
    "gpt2": Architecture("gpt2", _CLASSIC),
    "gpt-neox": Architecture("gpt_neox", _CLASSIC | {"intermediate_size": 48}),
    "mixtral": Architecture("mixtral", _MODERN | _LOCAL_EXPERTS, has_experts=True),
    "qwen3-moe": Architecture("qwen3_moe", _WITH_HEAD_SIZE | _EXPERTS | {"norm_topk_prob": True}, has_experts=True),
    "olmoe": Architecture("olmoe", _MODERN | {"num_experts": 4, "num_experts_per_tok": 2}, has_experts=True),
    "gpt-oss": Architecture(
        "gpt_oss", _WINDOWED | _LOCAL_EXPERTS | {"max_position_embeddings": 131072}, has_experts=True
    ),
    "llama4-text": Architecture("llama4_text", _LLAMA4, has_experts=True),
    "deepseek-v3": Architecture(
        "deepseek_v3",
        _MODERN
        | _ROUTED_EXPERTS
        | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 20}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
        has_experts=True,
    ),
    "mamba2": Architecture(
        "mamba2",
        _SMALL | {"num_heads": 8, "head_dim": 8, "state_size": 4, "n_groups": 2, "chunk_size": 16},
        is_hybrid=True,
    ),
    "lfm2": Architecture(
        "lfm2", _MODERN | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, is_hybrid=True
    ),
    "qwen3.5-text": Architecture("qwen3_5_text", _QWEN3_5, is_hybrid=True),
    "granite-hybrid": Architecture(
        "granitemoehybrid",
        _MODERN
        | _LOCAL_EXPERTS
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 24}
        | {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
        | {"embedding_multiplier": 2.0, "logits_scaling": 1.5, "residual_multiplier": 0.7},
        has_experts=True,
        is_hybrid=True,
    ),
    "nemotron-h": Architecture(
        "nemotron_h",
        {name: value for name, value in _WITH_HEAD_SIZE.items() if name != "num_hidden_layers"}
        | _ROUTED_EXPERTS
        | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "moe_shared_expert_intermediate_size": 24}
        | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2, "chunk_size": 16},
        has_experts=True,
        is_hybrid=True,
    ),
    "qwen3.5": Architecture("qwen3_5", _QWEN3_5, _QWEN_TOWER, is_hybrid=True),
    "qwen3.5-moe": Architecture("qwen3_5_moe", _QWEN3_5_MOE, _QWEN_TOWER, has_experts=True, is_hybrid=True),
    # transformers has no causal language model for its text model alone.
    "qwen3-vl": Architecture(
        "qwen3_vl",
        _WITH_HEAD_SIZE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "mistral3": Architecture(
        "mistral3",
        _WITH_HEAD_SIZE | {"model_type": "mistral", "sliding_window": None},
        _TOWER | _PATCHES | {"model_type": "pixtral"},
        {"tie_word_embeddings": False, "image_token_index": 901},
    ),
    "gemma3": Architecture("gemma3", _GEMMA3, _TOWER | _PATCHES, {"mm_tokens_per_image": 4}),
    "gemma4": Architecture("gemma4", _GEMMA4, _GEMMA4_TOWER),
    "llama4": Architecture("llama4", _LLAMA4, _LLAMA4_TOWER, has_experts=True),
}
WRAPPERS = [name for name, architecture in ARCHITECTURES.items() if architecture.is_wrapper]
WITH_EXPERTS = [name for name, architecture in ARCHITECTURES.items() if architecture.has_experts]
HYBRIDS = [name for name, architecture in ARCHITECTURES.items() if architecture.is_hybrid]


def config(name, **changes):
    """Return a model's config. `changes` override the settings of its text model."""
    architecture = ARCHITECTURES[name]
    text = copy.deepcopy(architecture.text | changes)
    if not architecture.is_wrapper:
        return hf.AutoConfig.for_model(architecture.model_type, **text)
    vision = copy.deepcopy(architecture.vision)
    return hf.AutoConfig.for_model(
        architecture.model_type, text_config=text, vision_config=vision, **architecture.wrapper
    )


def network(name, seed=0, **changes):
    """Return a model with random weights, in float32. A wrapper comes whole, with its vision tower."""
    torch.manual_seed(seed)
    built = _auto_class(name).from_config(config(name, **changes))
    with torch.no_grad():
        for parameter_name, value in built.named_parameters():
            # Norms start at 1, and biases and some routers at 0, which would hide a rule that confuses them.
            if value.ndim == 1 or "bias" in parameter_name or not value.any():
                value += 0.1 * torch.randn_like(value)
    return built.eval()


def save(folder, name, seed=0, chat=False, dtype="float32", **changes):
    """Save a model and its tokenizer, and return the folder. With `chat`, the tokenizer has a chat template."""
    built = network(name, seed, **changes)
    for value in built.parameters():
        value.data = value.data.to(getattr(torch, dtype))
    built.save_pretrained(folder)
    support.tokenizer(chat).save_pretrained(folder)
    if name.startswith("qwen3.5") and name in WRAPPERS:
        # Its makers give the precision only for the text model.
        path = folder / "config.json"
        settings = json.loads(path.read_text())
        settings["text_config"]["dtype"] = settings.pop("dtype")
        path.write_text(json.dumps(settings))
    return folder


def load_plainly(name, base, adapter=None, dtype="float32"):
    """Load a saved model with transformers and peft alone. A wrapper comes whole, and takes text like any other."""
    from peft import PeftModel

    loaded = _auto_class(name).from_pretrained(base, dtype=getattr(torch, dtype))
    return (PeftModel.from_pretrained(loaded, adapter) if adapter else loaded).eval()


def _auto_class(name):
    return hf.AutoModelForImageTextToText if name in WRAPPERS else hf.AutoModelForCausalLM
