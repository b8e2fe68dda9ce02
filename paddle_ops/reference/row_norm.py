"""The row norms in pure Paddle."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._precision import plus, widen
from .elementwise import narrow


def _normalise(
    s: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    center: bool,
    offset: float = 0.0,
    rank: int | None = None,
) -> Tensor:
    if rank and rank > 1:  # the parameters may be flat
        weight, bias = (p if p is None else p.reshape(s.shape[-rank:]) for p in (weight, bias))
    rank = rank or next((p.ndim for p in (weight, bias) if p is not None), 1)
    axes = list(range(-rank, 0))
    s = widen(s)
    if center:
        s = s - s.mean(axes, keepdim=True)
    y = s * paddle.rsqrt(plus((s * s).mean(axes, keepdim=True), epsilon))
    if weight is not None:
        y = y * plus(weight.astype(y.dtype), offset)
    return y if bias is None else y + bias.astype(y.dtype)


def _add(x: Tensor, residual: Tensor) -> Tensor:
    wide = widen(x)
    return (wide + residual.astype(wide.dtype)).astype(residual.dtype)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out_format: str | None = None,
    out_scale: float | Tensor | None = None,
    saturate: bool = False,
    normalized_shape: list[int] | None = None,
) -> Tensor:
    """Return x / √(mean(x²) + epsilon) · (weight + weight_offset)."""
    rank = len(normalized_shape or ())
    y = _normalise(x, weight, None, epsilon, center=False, offset=weight_offset, rank=rank)
    return narrow(y, x.dtype, out_format, out_scale, saturate)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    normalized_shape: list[int] | None = None,
) -> Tensor:
    """Return (x - mean) / √(variance + epsilon) · weight + bias."""
    rank = len(normalized_shape or ())
    return _normalise(x, weight, bias, epsilon, center=True, rank=rank).astype(x.dtype)


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out_format: str | None = None,
    out_scale: float | Tensor | None = None,
    saturate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(s), s)`, with s = x + residual."""
    s = _add(x, residual)
    y = _normalise(s, weight, None, epsilon, center=False, offset=weight_offset)
    return narrow(y, x.dtype, out_format, out_scale, saturate), s.detach() if out_format else s


def fused_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Return `(layer_norm(s), s)`, with s = x + residual."""
    s = _add(x, residual)
    return _normalise(s, weight, bias, epsilon, center=True).astype(x.dtype), s


def ada_layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, epsilon: float = 1e-5, *, scale_offset: float = 0.0
) -> Tensor:
    """Return (scale + scale_offset) · layer_norm(x) + shift."""
    y = _normalise(x, scale, shift, epsilon, center=True, offset=scale_offset, rank=1)
    return y.astype(x.dtype)


def ada_layer_norm_zero(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    gate: Tensor,
    epsilon: float = 1e-5,
    *,
    scale_offset: float = 0.0,
) -> Tensor:
    """Return gate · ((scale + scale_offset) · layer_norm(x) + shift)."""
    y = _normalise(x, scale, shift, epsilon, center=True, offset=scale_offset, rank=1)
    return (widen(gate) * y).astype(x.dtype)


def fused_add_ada_layer_norm(
    x: Tensor,
    residual: Tensor,
    scale: Tensor,
    shift: Tensor,
    epsilon: float = 1e-5,
    *,
    gate: Tensor | None = None,
    scale_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return `(ada_layer_norm(s), s)`, with s = residual + gate · x."""
    s = _add(x if gate is None else widen(gate) * widen(x), residual)
    y = _normalise(s, scale, shift, epsilon, center=True, offset=scale_offset, rank=1)
    return y.astype(x.dtype), s


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    activation: str = "silu",
    norm_before_gate: bool = True,
    group_size: int | None = None,
) -> Tensor:
    """Return rms_norm(x) · act(gate), or rms_norm(x · act(gate))."""
    z = widen(gate)
    factor = paddle.nn.functional.sigmoid(z) * (z if activation == "silu" else 1)
    s = widen(x) if norm_before_gate else widen(x) * factor
    rows = s.reshape([-1, group_size or x.shape[-1]])
    y = _normalise(rows, None, None, epsilon, center=False).reshape(x.shape)
    y = y if weight is None else y * weight.astype(y.dtype)
    return (y * factor if norm_before_gate else y).astype(x.dtype)
