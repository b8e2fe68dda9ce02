"""Every operator again in pure Paddle, with the same arguments: the definitions."""

from .block_fp8 import dequantize_fp8, fp8_batched_gemm, fp8_moe_experts, quantize_fp8
from .causal_conv import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen,
    causal_conv1d_varlen_states,
)
from .channel_norm import batch_norm, batch_norm_backward, group_norm, instance_norm
from .delta_rule import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    gated_delta_rule_update,
)
from .elementwise import (
    fp8_add,
    fp8_exp,
    fp8_relu,
    fp8_silu_and_mul,
    from_fp8,
    silu_and_mul,
    to_fp8,
)
from .engram import (
    engram_decode,
    engram_gate_conv,
    engram_gate_conv_backward,
    engram_hash,
    engram_lookup,
)
from .grouped_gemm import batched_gemm
from .moe import moe_combine, moe_dispatch, moe_experts, moe_route
from .row_norm import (
    ada_layer_norm,
    ada_layer_norm_zero,
    fused_add_ada_layer_norm,
    fused_add_layer_norm,
    fused_add_rms_norm,
    gated_rms_norm,
    layer_norm,
    rms_norm,
)

__all__ = [
    "ada_layer_norm",
    "ada_layer_norm_zero",
    "batch_norm",
    "batch_norm_backward",
    "batched_gemm",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "causal_conv1d_varlen_states",
    "chunk_gated_delta_rule",
    "dequantize_fp8",
    "engram_decode",
    "engram_gate_conv",
    "engram_gate_conv_backward",
    "engram_hash",
    "engram_lookup",
    "fp8_add",
    "fp8_batched_gemm",
    "fp8_exp",
    "fp8_moe_experts",
    "fp8_relu",
    "fp8_silu_and_mul",
    "from_fp8",
    "fused_add_ada_layer_norm",
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "fused_recurrent_gated_delta_rule",
    "gated_delta_rule_update",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "moe_combine",
    "moe_dispatch",
    "moe_experts",
    "moe_route",
    "quantize_fp8",
    "rms_norm",
    "silu_and_mul",
    "to_fp8",
]
