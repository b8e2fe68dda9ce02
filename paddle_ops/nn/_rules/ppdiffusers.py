"""The adaptive norms of ppdiffusers 0.29.0, and the group norms and SiLUs of its residual block."""

from __future__ import annotations

import sys
from typing import Any

import paddle
from paddle import Tensor

from ... import functional
from .. import _like_stock
from .checks import fuses, is_plain, is_silu, may_be_equal
from .rule import Rule


def _modulated(norm: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return norm(x) · (1 + scale) + shift, for x `[B, T, D]`."""
    fits = x.ndim == 3 and may_be_equal(scale.shape, [x.shape[0], 1, x.shape[2]])
    if _norm_obstacle(norm) or not (fits and fuses(x, scale, shift, *norm.parameters())):
        return norm(x) * (1 + scale) + shift
    if not paddle.in_dynamic_mode():  # the batch may turn out to share one condition
        scale = scale.expand([x.shape[0], 1, x.shape[2]])
        shift = shift.expand([x.shape[0], 1, x.shape[2]])
    if norm.bias is not None:
        shift = shift + norm.bias * (1 + scale)
    if norm.weight is not None:
        return functional.ada_layer_norm(x, norm.weight * (1 + scale), shift, norm._epsilon)
    return functional.ada_layer_norm(x, scale, shift, norm._epsilon, scale_offset=1.0)


def _norm_obstacle(norm: Any) -> str | None:
    return (
        None
        if is_plain(norm, paddle.nn.LayerNorm)
        else "its norm has a hook, or is not a LayerNorm"
    )


def _ada_layer_norm(self: Any, x: Tensor, timestep: Tensor) -> Tensor:
    scale, shift = paddle.chunk(self.linear(self.silu(self.emb(timestep))), 2)
    if x.ndim != 3 or scale.ndim != 1:
        return self.norm(x) * (1 + scale) + shift
    return _modulated(
        self.norm, x.flatten(0, 1)[None], scale[None, None], shift[None, None]
    ).reshape(x.shape)


def _ada_layer_norm_zero(
    self: Any,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: Any = None,
    emb: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if self.emb is not None:
        emb = self.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    shift, scale, *others = self.linear(self.silu(emb)).chunk(6, axis=1)
    return _modulated(self.norm, x, scale[:, None], shift[:, None]), *others


def _ada_layer_norm_continuous(self: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = self.linear(self.silu(conditioning_embedding).cast(x.dtype)).chunk(2, axis=1)
    return _modulated(self.norm, x, scale[:, None], shift[:, None])


def _norm_and_silu(block: Any, norm: Any, x: Tensor) -> Tensor:
    if not (is_plain(norm, paddle.nn.GroupNorm) and is_silu(block.nonlinearity)):
        return block.nonlinearity(norm(x))
    return _like_stock.group_norm(
        x, norm.weight, norm.bias, norm._epsilon, norm._num_groups, norm._data_format, "silu"
    )


def _resnet_block(self: Any, input_tensor: Tensor, temb: Tensor, scale: float = 1.0) -> Tensor:
    # Without PEFT, the projections take the scale of their adapters.
    adapters = () if sys.modules[f"{_MODELS}.resnet"].USE_PEFT_BACKEND else (scale,)
    hidden = self.conv1(_norm_and_silu(self, self.norm1, input_tensor), *adapters)
    if self.time_emb_proj is not None:
        temb = temb if self.skip_time_act else self.nonlinearity(temb)
        temb = self.time_emb_proj(temb, *adapters)[:, :, None, None]
    if temb is not None:
        hidden = hidden + (temb.transpose([0, 2, 3, 1]) if self.data_format == "NHWC" else temb)
    hidden = self.conv2(self.dropout(_norm_and_silu(self, self.norm2, hidden)), *adapters)
    if self.conv_shortcut is not None:
        input_tensor = self.conv_shortcut(input_tensor, *adapters)
    return (input_tensor + hidden) / self.output_scale_factor


def _resnet_obstacle(block: Any) -> str | None:
    if block.upsample is not None or block.downsample is not None:
        return "it resamples"
    if block.time_embedding_norm != "default":
        return f"its time_embedding_norm is {block.time_embedding_norm}"
    return None if is_silu(block.nonlinearity) else "its activation has a hook, or is not SiLU"


def _adaptive(forward: Any, fingerprint: str) -> Rule:
    return Rule(forward, lambda layer: _norm_obstacle(layer.norm), {"forward": fingerprint})


_MODELS = "ppdiffusers.models"
RULES = {
    f"{_MODELS}.normalization.AdaLayerNorm": _adaptive(_ada_layer_norm, "43e9eae9145f"),
    f"{_MODELS}.normalization.AdaLayerNormZero": _adaptive(_ada_layer_norm_zero, "871965773ffc"),
    f"{_MODELS}.normalization.AdaLayerNormContinuous": _adaptive(
        _ada_layer_norm_continuous, "8fd5f3d0cabe"
    ),
    f"{_MODELS}.resnet.ResnetBlock2D": Rule(
        _resnet_block, _resnet_obstacle, {"forward": "e8fc1aef49ee"}
    ),
}
