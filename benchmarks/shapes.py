"""The shapes of published models, as configs. They give real sizes with random weights, or with none."""

from transformers import LlamaConfig, PreTrainedConfig, Qwen2Config, Qwen3MoeConfig


def _llama_3(**sizes: object) -> LlamaConfig:
    rope = {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128_256,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_parameters=rope,
        dtype="bfloat16",
        **sizes,
    )


def llama_1b() -> PreTrainedConfig:
    """Return the shape of Llama-3.2-1B, which has 1.24 billion parameters."""
    return _llama_3(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True)


def llama_8b() -> PreTrainedConfig:
    """Return the shape of Llama-3.1-8B, which has 8.03 billion parameters."""
    return _llama_3(hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32, tie_word_embeddings=False)


def qwen_14b() -> PreTrainedConfig:
    """Return the shape of Qwen2.5-14B, which has 14.77 billion parameters."""
    return Qwen2Config(
        architectures=["Qwen2ForCausalLM"],
        vocab_size=152_064,
        hidden_size=5120,
        intermediate_size=13_824,
        num_hidden_layers=48,
        num_attention_heads=40,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=False,
        dtype="bfloat16",
    )


def qwen_30b_a3b(layers: int = 48) -> PreTrainedConfig:
    """Return the shape of Qwen3-30B-A3B. With all of its layers, it has 30.53 billion parameters."""
    return Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=151_936,
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        max_position_embeddings=40_960,
        tie_word_embeddings=False,
        dtype="bfloat16",
    )


SHAPES = {
    "Llama-3.2-1B": llama_1b,
    "Llama-3.1-8B": llama_8b,
    "Qwen2.5-14B": qwen_14b,
    "Qwen3-30B-A3B": qwen_30b_a3b,
}
