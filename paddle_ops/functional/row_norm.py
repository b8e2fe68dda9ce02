"""Norms over the last axis, or over the trailing axes that the weight has."""

from __future__ import annotations

from paddle import Tensor

from .._extension.call import operator

_row_norm = operator("row_norm", "row_norm")
_add_row_norm = operator("row_norm", "add_row_norm")
_adaptive_row_norm = operator("row_norm", "adaptive_row_norm")
_add_adaptive_row_norm = operator("row_norm", "add_adaptive_row_norm")
_gated_row_norm = operator("row_norm", "gated_row_norm")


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
    """Return x / √(mean(x²) + epsilon) · (weight + weight_offset).

    With `out_format` ("e4m3fn" or "e5m2") the result is divided by `out_scale`, stored as fp8
    and detached. `normalized_shape` names the trailing axes where there is no weight to do so.

    >>> import paddle
    >>> [round(v, 3) for v in rms_norm(paddle.to_tensor([3.0, 4.0])).tolist()]
    [0.849, 1.131]
    """
    return _row_norm(
        "rms_norm",
        detached=out_format is not None,
        x=x,
        weight=weight,
        epsilon=epsilon,
        weight_offset=weight_offset,
        out_format=out_format,
        out_scale=out_scale,
        saturate=saturate,
        normalized_shape=normalized_shape,
    )[0]


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    normalized_shape: list[int] | None = None,
) -> Tensor:
    """Return (x - mean) / √(variance + epsilon) · weight + bias.

    With `normalized_shape`, which names the trailing axes, weight and bias may also be flat.
    """
    return _row_norm(
        "layer_norm",
        x=x,
        weight=weight,
        bias=bias,
        epsilon=epsilon,
        weight_offset=0.0,
        center=True,
        normalized_shape=normalized_shape,
    )[0]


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
    """Return `(rms_norm(s), s)`, with s = x + residual rounded to residual's dtype.

    residual has x's dtype or float32. With `out_format` the first result is fp8, and both are
    detached.
    """
    return _add_row_norm(
        "fused_add_rms_norm",
        detached=out_format is not None,
        x=x,
        residual=residual,
        weight=weight,
        epsilon=epsilon,
        weight_offset=weight_offset,
        out_format=out_format,
        out_scale=out_scale,
        saturate=saturate,
    )[:2]


def fused_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Return `(layer_norm(s), s)`, with s = x + residual rounded to residual's dtype."""
    return _add_row_norm(
        "fused_add_layer_norm",
        x=x,
        residual=residual,
        weight=weight,
        bias=bias,
        epsilon=epsilon,
        weight_offset=0.0,
        center=True,
    )[:2]


def ada_layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, epsilon: float = 1e-5, *, scale_offset: float = 0.0
) -> Tensor:
    """Return (scale + scale_offset) · layer_norm(x) + shift.

    scale and shift have x's shape, or `[B, 1, D]` for x `[B, T, D]`.
    """
    return _adaptive_row_norm(
        "ada_layer_norm",
        x=x,
        scale=scale,
        shift=shift,
        epsilon=epsilon,
        scale_offset=scale_offset,
        center=True,
    )[0]


def ada_layer_norm_zero(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    gate: Tensor,
    epsilon: float = 1e-5,
    *,
    scale_offset: float = 0.0,
) -> Tensor:
    """Return gate · ada_layer_norm(x, scale, shift); gate is shaped like scale."""
    return _adaptive_row_norm(
        "ada_layer_norm_zero",
        x=x,
        scale=scale,
        shift=shift,
        gate=gate,
        epsilon=epsilon,
        scale_offset=scale_offset,
        center=True,
        gated=True,
    )[0]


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
    """Return `(ada_layer_norm(s, scale, shift), s)`, with s = residual + gate · x.

    s is rounded to residual's dtype. gate is shaped like scale.
    """
    return _add_adaptive_row_norm(
        "fused_add_ada_layer_norm",
        x=x,
        residual=residual,
        scale=scale,
        shift=shift,
        gate=gate,
        epsilon=epsilon,
        scale_offset=scale_offset,
        center=True,
    )[:2]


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
    """Return rms_norm(x) · act(gate), or without `norm_before_gate`, rms_norm(x · act(gate)).

    `activation` is "silu" or "sigmoid". With `group_size`, each run of that many columns is
    normalised alone. weight is `[D]` either way.
    """
    return _gated_row_norm(
        "gated_rms_norm",
        x=x,
        gate=gate,
        weight=weight,
        epsilon=epsilon,
        activation=activation,
        norm_before_gate=norm_before_gate,
        group_size=group_size,
        weight_offset=0.0,
    )[0]
