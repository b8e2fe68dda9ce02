"""The layers of PaddleFormers 1.2.0.

Projections are still called as layers, so their adapters, hooks and parallel forms all run. Only
those of routed experts, and the delta rule's convolution, are bypassed; so those must be plain.
They are checked on each call too, since an adapter may come after `convert`.
"""

from __future__ import annotations

import sys
from typing import Any

import paddle
from paddle import Tensor

from ... import compat, functional
from ..._extension.versions import auto_cast_dtype, dtype_name
from ..delta_net import HeadSizes
from .checks import (
    are_plain,
    fuses,
    fuses_with_wide_weight,
    is_plain,
    is_silu,
    may_be_equal,
    stock_class,
)
from .rule import Rule, fingerprint, left
from .stacking import ExpertWeights

_MLP_FORWARD = "439e33a2f545"

# Norms


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if not fuses(hidden_states, self.weight):
        return self._stock_class.forward(self, hidden_states)
    return functional.rms_norm(hidden_states, self.weight, self.variance_epsilon)


def _offset_rms_norm(self: Any, x: Tensor) -> Tensor:
    if not fuses_with_wide_weight(x, self.weight):
        return self._stock_class.forward(self, x)
    return functional.rms_norm(x, self.weight, self.eps, weight_offset=1.0)


def _gated_rms_norm(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    like_x = gate is not None and may_be_equal(gate.shape, hidden_states.shape)
    if not (
        like_x and fuses(gate, hidden_states) and fuses_with_wide_weight(hidden_states, self.weight)
    ):
        return self._stock_class.forward(self, hidden_states, gate)
    return functional.gated_rms_norm(hidden_states, gate, self.weight, self.variance_epsilon)


# The MLP


def _mlp(self: Any, x: Tensor) -> Tensor:
    if _activation_obstacle(self):
        return self._stock_class.forward(self, x)
    return self.down_proj(_joined(self, x) if self.fuse_up_gate else _apart(self, x))


# Apart from _mlp, since to_static mistranslates nested early returns.
def _joined(layer: Any, x: Tensor) -> Tensor:
    both = getattr(layer, layer.gate_up_proj_name)(x)
    if fuses(both):
        return functional.silu_and_mul(both)
    return _stock_gating(layer, *both.chunk(2, axis=-1))


def _apart(layer: Any, x: Tensor) -> Tensor:
    gate, up = layer.gate_proj(x), layer.up_proj(x)
    return compat.swiglu(gate, up) if fuses(gate, up) else _stock_gating(layer, gate, up)


def _stock_gating(layer: Any, gate: Tensor, up: Tensor) -> Tensor:
    return paddle.nn.functional.swiglu(gate, up) if layer.fuse_swiglu else layer.act_fn(gate) * up


def _activation_obstacle(layer: Any) -> str | None:
    # With fuse_swiglu, the stock layer ignores act_fn.
    if getattr(layer, "fuse_swiglu", False) or is_silu(layer.act_fn):
        return None
    return (
        "its activation has a hook"
        if type(layer.act_fn) is paddle.nn.Silu
        else "its activation is not SiLU"
    )


# Routers and experts


def _expert_weights(block: Any) -> list[ExpertWeights] | str:
    """Return each projection's weights through a list of experts, or why they cannot be fused.

    It runs on each call, for hundreds of experts, so it avoids `Layer.__getattr__`, which is slow.
    """
    if vars(block).get("sequence_parallel"):
        return "it is sequence parallel"
    if block.fd_fallback:  # the stacked experts have a rule of their own
        return []
    experts = list(block.experts)
    first, kind = experts[0], stock_class(experts[0])
    if fingerprint(getattr(kind, "forward", None)) != _MLP_FORWARD:
        return "its experts' forward is not the code that the rule was written for"
    if not are_plain(experts, kind) or not are_plain(
        [one._sub_layers.get("act_fn") for one in experts if not one.fuse_swiglu], paddle.nn.Silu
    ):
        return "an expert has a hook, or is not a SwiGLU MLP"
    names = [first.gate_up_proj_name] if first.fuse_up_gate else ["gate_proj", "up_proj"]
    found = []
    for name in (*names, "down_proj"):
        projections = [one._sub_layers.get(name) for one in experts]
        if not are_plain(projections, paddle.nn.Linear) or not all(
            one.bias is None for one in projections
        ):
            return "an expert's projection has an adapter, a hook or a bias, or is tensor parallel"
        found.append(ExpertWeights([one._parameters.get("weight") for one in projections]))
        if not found[-1].can_stack():
            return "its experts' weights cannot be put side by side"
    return found


def _experts_obstacle(block: Any) -> str | None:
    weights = _expert_weights(block)
    return weights if isinstance(weights, str) else None


def _takes(x: Tensor, weight: Tensor) -> bool:
    """Tell whether `moe_experts` multiplies these as Paddle's `linear` would."""
    floats = {dtype_name(x.dtype), dtype_name(weight.dtype)}
    return floats <= {"float32", "float16", "bfloat16"} and (
        len(floats) == 1 or bool(auto_cast_dtype())
    )


def _routed_experts(block: Any, x: Tensor) -> Any:
    """Return a function of x `[T, H]`, ids and weights; or None, where the stock block must run."""
    may_fuse = paddle.in_dynamic_mode() or block.fd_fallback
    columns = _expert_weights(block) if may_fuse else "a graph's parameters cannot share memory"
    if isinstance(columns, str) or (columns and not _takes(x, columns[0].parameters[0])):
        return None
    if block.fd_fallback:
        # The stock ones take int64 ids.
        return lambda x, ids, weights: block.experts(
            x, ids.astype("int64"), weights.astype(x.dtype)
        )
    first, *up, down = (weights.stacked() for weights in columns)
    return lambda x, ids, weights: _experts(x, first, down, ids, weights, *up)


def _experts(
    x: Tensor, first: Tensor, down: Tensor, ids: Tensor, weights: Tensor, up: Tensor | None = None
) -> Tensor:
    y = functional.moe_experts(x, first, down, ids, weights.astype("float32"), up=up)
    return y if y.dtype == x.dtype else y.astype(x.dtype)


def _stacked_experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not (is_silu(self.act_fn) and _takes(hidden_states, self.down_proj)):
        return self._stock_class.forward(self, hidden_states, top_k_index, top_k_weights)
    return _experts(hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights)


def _qwen_block(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    experts = _routed_experts(self, hidden_states)
    if experts is None:
        return self._stock_class.forward(self, hidden_states)
    x = hidden_states.flatten(0, -2)
    logits = self.gate(x)
    weights, ids = functional.moe_route(logits, self.top_k, renormalize=self.norm_topk_prob)
    y = experts(x, ids, weights)
    if "shared_expert" in self._sub_layers:
        y = y + paddle.nn.functional.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)
    return y.reshape(hidden_states.shape), logits


def _deepseek_block(self: Any, hidden_states: Tensor) -> Tensor:
    experts = _routed_experts(self, hidden_states)
    if experts is None:
        return self._stock_class.forward(self, hidden_states)
    ids, weights = self.gate(hidden_states)
    y = experts(hidden_states.flatten(0, -2), ids, weights)
    return y.reshape(hidden_states.shape) + self.shared_experts(hidden_states)


def _route_in_groups(router: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = functional.moe_route(
        logits,
        router.top_k,
        scoring="sigmoid",
        renormalize=router.norm_topk_prob,
        bias=router.e_score_correction_bias,
        num_groups=router.n_group,
        top_groups=router.topk_group,
        scale=router.routed_scaling_factor,
        mask_with_zero=True,
    )
    return ids.astype("int64"), weights


def _deepseek_router(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    with paddle.amp.auto_cast(False):
        logits = paddle.matmul(
            hidden_states.flatten(0, -2).astype("float32"), self.weight.astype("float32")
        )
    return _route_in_groups(self, logits)


def _glm_router(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = hidden_states.flatten(0, -2).astype("float32"), self.weight.astype("float32")
    return _route_in_groups(self, paddle.matmul(x, weight, transpose_y=True))


def _router_obstacle(router: Any) -> str | None:
    offered = router.n_routed_experts // router.n_group * router.topk_group
    return None if router.top_k <= offered else "its top groups hold fewer experts than it chooses"


# Qwen3-Next's mixer


def _delta_net(
    self: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    cache_position: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    if _delta_net_obstacle(self) or not _takes(hidden_states, self.conv1d.weight):
        return self._stock_class.forward(
            self, hidden_states, cache_params, cache_position, attention_mask
        )
    x = sys.modules[_QWEN3_NEXT].apply_mask_to_padding_states(hidden_states, attention_mask)
    sizes = HeadSizes(self.num_k_heads, self.num_v_heads, self.head_k_dim, self.head_v_dim)
    mixed, z, b, a = sizes.split_projections(self.in_proj_qkvz(x), self.in_proj_ba(x))
    caches = cache_params is not None
    decodes = (
        caches
        and cache_params.has_previous_state
        and x.shape[1] == 1
        and cache_position is not None
    )
    mixed = _convolve(self, mixed, cache_params, decodes)
    q, k, v, g, beta = sizes.rule_inputs(mixed, b, a, self.A_log, self.dt_bias)
    state = cache_params.recurrent_states[self.layer_idx] if decodes else None
    o, state = functional.chunk_gated_delta_rule(q, k, v, g, beta, None, state, caches, True)
    if caches:
        cache_params.recurrent_states[self.layer_idx] = state
    return self.out_proj(self.norm(o.flatten(0, 2), z.flatten(0, 2)).reshape([*x.shape[:2], -1]))


def _convolve(layer: Any, mixed: Tensor, cache: Any, decodes: bool) -> Tensor:
    """The cache keeps the last `kernel_size` inputs, as `[B, channels, kernel_size]`."""
    taps, width = layer.conv1d.weight.squeeze(1), layer.conv_kernel_size
    before = cache.conv_states[layer.layer_idx] if decodes else None
    if cache is not None:
        start = (
            paddle.zeros([mixed.shape[0], mixed.shape[2], width], mixed.dtype)
            if before is None
            else before
        )
        seen = paddle.concat([start, mixed[:, -width:].transpose([0, 2, 1])], 2)
        cache.conv_states[layer.layer_idx] = seen[:, :, -width:].contiguous()
    initial_states = None if before is None else before[:, :, 1:]
    return functional.causal_conv1d_fn(
        mixed, taps, None, None, initial_states, activation="silu", data_format="NLC"
    )


def _delta_net_obstacle(layer: Any) -> str | None:
    if layer.sequence_parallel:
        return "it is sequence parallel"
    if not is_plain(layer.conv1d, paddle.nn.Conv1D) or layer.conv1d.bias is not None:
        return "its convolution has an adapter, a hook or a bias"
    if max(layer.head_k_dim, layer.head_v_dim) > 256:
        return "its heads are wider than 256"
    rules = layer.chunk_gated_delta_rule, layer.recurrent_gated_delta_rule
    if layer.causal_conv1d_fn is not None or tuple(map(fingerprint, rules)) != (
        "181c77169382",
        "a0a264208d2c",
    ):
        return "its convolution or delta rule is not the code that the rule was written for"
    return None


_MODELS = "paddleformers.transformers"
_QWEN3_NEXT = f"{_MODELS}.qwen3_next.modeling"
_EXPERT_PARALLEL = left("it is expert parallel; see paddle_ops.nn.MoE")
RULES = {
    "paddleformers.nn.norm.RMSNorm": Rule(_rms_norm, written_for={"forward": "7b8886efbf6d"}),
    "paddleformers.nn.mlp.MLP": Rule(_mlp, _activation_obstacle, {"forward": _MLP_FORWARD}),
    "paddleformers.nn.experts.MoeExperts": Rule(
        _stacked_experts, _activation_obstacle, {"forward": "5caec8e4f8eb"}
    ),
    f"{_QWEN3_NEXT}.Qwen3NextRMSNorm": Rule(
        _offset_rms_norm, written_for={"forward": "f0b8f39a8b24", "_norm": "d8df87854db7"}
    ),
    f"{_QWEN3_NEXT}.Qwen3NextRMSNormGated": Rule(
        _gated_rms_norm, written_for={"forward": "7be9e5cafc29"}
    ),
    f"{_QWEN3_NEXT}.Qwen3NextGatedDeltaNet": Rule(
        _delta_net,
        _delta_net_obstacle,
        {"forward": "ee4d733241bd", "fix_query_key_value_ordering": "e252e228c059"},
    ),
    f"{_MODELS}.qwen2_moe.modeling.Qwen2MoeSparseMoeBlock": Rule(
        _qwen_block, _experts_obstacle, {"forward": "2b733ed734af"}
    ),
    f"{_MODELS}.qwen3_moe.modeling.Qwen3MoeSparseMoeBlock": Rule(
        _qwen_block, _experts_obstacle, {"forward": "8e049662f30a"}
    ),
    f"{_MODELS}.deepseek_v3.modeling.DeepseekV3MoE": Rule(
        _deepseek_block, _experts_obstacle, {"forward": "f3855a955961", "moe": "0d08cf37d4ab"}
    ),
    f"{_MODELS}.glm4_moe.modeling.Glm4MoeMoE": Rule(
        _deepseek_block, _experts_obstacle, {"forward": "a829b85187c8", "moe": "2f900e0d7a2e"}
    ),
    f"{_MODELS}.deepseek_v3.modeling.DeepseekV3TopkRouter": Rule(
        _deepseek_router,
        _router_obstacle,
        {"forward": "11daaa0cb3be", "get_topk_indices": "6ab5b892d7f2"},
    ),
    f"{_MODELS}.glm4_moe.modeling.Glm4MoeTopkRouter": Rule(
        _glm_router,
        _router_obstacle,
        {"forward": "833b54616733", "get_topk_indices": "921f656ec77a"},
    ),
    f"{_MODELS}.ernie4_5_moe.modeling.Ernie4_5_MoeSparseMoeBlock": left(
        "its gate drops tokens past each expert's capacity, and ours drops none"
    ),
    f"{_MODELS}.moe_layer.MoEFlexTokenLayer": _EXPERT_PARALLEL,
    f"{_MODELS}.moe_layer.MoELayer": _EXPERT_PARALLEL,
    "paddleformers.nn.moe_deepep.modular_moe_layer.ModularMoELayer": _EXPERT_PARALLEL,
}
