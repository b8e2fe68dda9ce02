"""Block-scaled fp8 in pure Paddle. Scales and quotients are float32, whatever x is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .elementwise import from_fp8, to_fp8
from .grouped_gemm import batched_gemm
from .moe import limited_swiglu, moe_combine, moe_dispatch

_ROWS, _WEIGHTS = (1, 128), (128, 128)


def _spread(scales: Tensor, block: Sequence[int | None], shape: Sequence[int]) -> Tensor:
    """Return each element's scale."""
    for axis, side in zip((len(shape) - 2, len(shape) - 1), block):
        blocks = np.arange(shape[axis]) // (side or shape[axis])
        scales = paddle.gather(scales, paddle.to_tensor(blocks), axis)
    return scales


def exact_values(codes: Tensor, scales: Tensor, block: Sequence[int | None]) -> Tensor:
    """Return codes × scale in float64."""
    values = from_fp8(codes, "float64", format="e4m3fn")
    return values * _spread(scales.detach().astype("float64"), block, codes.shape)


def quantize_fp8(
    x: Tensor, block: Sequence[int | None] = (1, 128), *, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the codes of x / scale, and the scales."""
    values = x.detach().astype("float32")
    largest = np.abs(values.numpy())
    for axis, side in zip((-2, -1), block):
        largest = np.maximum.reduceat(largest, range(0, x.shape[axis], side or x.shape[axis]), axis)
    scales = np.maximum(largest, np.float32(1e-10)) / np.float32(448)
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64))))
    rounded = paddle.to_tensor(np.where(np.isfinite(scales), scales, np.nan).astype(np.float32))
    return to_fp8(values / _spread(rounded, block, x.shape)), rounded


def dequantize_fp8(
    codes: Tensor, scales: Tensor, block: Sequence[int | None] = (1, 128), dtype: Any = "bfloat16"
) -> Tensor:
    """Return codes × scale."""
    return exact_values(codes, scales, block).astype(dtype)


def fp8_batched_gemm(
    lhs: Tensor,
    lhs_scales: Tensor,
    rhs: Tensor,
    rhs_scales: Tensor,
    batch_sizes: Sequence[int] | np.ndarray | Tensor,
    *,
    out_dtype: Any = "bfloat16",
) -> Tensor:
    """Return the grouped product of the dequantised operands."""
    operands = exact_values(lhs, lhs_scales, _ROWS), exact_values(rhs, rhs_scales, _WEIGHTS)
    return batched_gemm(*operands, batch_sizes, trans_rhs=True, out_dtype=out_dtype)


def fp8_moe_experts(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    limit: float | None = None,
) -> Tensor:
    """Return the experts' weighted sum, with each product's rows quantised first."""
    rows, sizes, positions = moe_dispatch(x.detach(), ids, down.shape[0])
    inner = fp8_batched_gemm(
        *quantize_fp8(rows), gate_up, gate_up_scales, sizes, out_dtype="float64"
    )
    activated = quantize_fp8(limited_swiglu(inner, limit))
    outputs = fp8_batched_gemm(*activated, down, down_scales, sizes, out_dtype="float64")
    return moe_combine(outputs, positions, weights.detach()).astype(x.dtype)
