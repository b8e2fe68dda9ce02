"""Small PaddleFormers models, built from a config with no download."""

from __future__ import annotations

import importlib
import sys
from typing import Any
from unittest import mock

import paddle

# These two import PaddleFleet, which is not on PyPI. The plain classes never call them.
sys.modules["paddleformers.transformers.gpt_provider"] = mock.MagicMock(
    GPTModelProvider=type("GPTModelProvider", (), {"transform_rules": {}})
)
sys.modules["paddleformers.transformers.fused_a2a"] = mock.MagicMock()

VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.1,
    "fuse_rms_norm": False,  # Paddle's has no CPU kernel
    "_attn_implementation": "eager",
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
GROUPED_EXPERTS = EXPERTS | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
YARN = {
    "type": "yarn",
    "factor": 2.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# The package, its classes' prefix, the plain class's suffix, and its own settings.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama": ("Llama", "", {}),
    "qwen3": ("Qwen3", "Deprecated", {"head_dim": 16}),
    "qwen3_moe": ("Qwen3Moe", "Deprecated", EXPERTS | {"num_experts": 4}),
    "qwen3_next": (
        "Qwen3Next",
        "",
        EXPERTS
        | {
            "num_experts": 4,
            "shared_expert_intermediate_size": 32,
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "deepseek_v3": (
        "DeepseekV3",
        "",
        GROUPED_EXPERTS
        | {
            "kv_lora_rank": 16,
            "q_lora_rank": 24,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 16,
            "num_nextn_predict_layers": 0,
            "rope_scaling": YARN,
        },
    ),
    "glm4_moe": ("Glm4Moe", "Deprecated", GROUPED_EXPERTS | {"head_dim": 16}),
}


def small_model(name: str, **settings: Any) -> Any:
    """Return a model of `MODELS` with seeded weights."""
    prefix, suffix, own = MODELS[name]
    configuration, modeling = (
        importlib.import_module(f"paddleformers.transformers.{name}.{part}")
        for part in ("configuration", "modeling")
    )
    paddle.seed(0)
    config = getattr(configuration, f"{prefix}Config")(**COMMON | own | settings)
    return getattr(modeling, f"{prefix}ForCausalLM{suffix}")(config)
