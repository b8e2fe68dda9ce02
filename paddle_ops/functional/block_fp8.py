"""fp8 as checkpoints ship it: e4m3fn codes, with a float32 scale for each block.

Codes are `float8_e4m3fn` on Paddle 3, and uint8 on Paddle 2.6. All results are detached.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from .._extension.call import operator
from .._extension.versions import dtype_name

_quantize = operator("block_fp8", "quantize_fp8")
_dequantize = operator("block_fp8", "dequantize_fp8")
_gemm = operator("block_fp8", "fp8_batched_gemm")
_experts = operator("block_fp8", "fp8_moe_experts")


def _sides(function: str, block: Sequence[int | None]) -> dict[str, Any]:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(f"{function}: block must be a pair of ints or None, but is {block!r}")
    return {"block[0]": block[0], "block[1]": block[1]}


def quantize_fp8(
    x: Tensor, block: Sequence[int | None] = (1, 128), *, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `(codes, scales)`, with a scale for each block of the last two axes.

    A scale is the block's largest magnitude / 448, rounded up to a power of two on request. The
    last blocks may be partial, and None stands for a whole axis.

    >>> import paddle
    >>> codes, scales = quantize_fp8(paddle.to_tensor([[896.0, 3.0, 7.0]]), (1, 2))
    >>> scales.tolist(), dequantize_fp8(codes, scales, (1, 2), "float32").tolist()
    ([[2.0, 0.015625]], [[896.0, 3.0, 7.0]])
    """
    sides = _sides("quantize_fp8", block)
    codes, scales = _quantize("quantize_fp8", x=x, power_of_two=power_of_two, **sides)
    return codes, scales


def dequantize_fp8(
    codes: Tensor, scales: Tensor, block: Sequence[int | None] = (1, 128), dtype: Any = "bfloat16"
) -> Tensor:
    """Return codes × scale. A checkpoint's `weight_scale_inv` has blocks of (128, 128)."""
    sides = _sides("dequantize_fp8", block)
    return _dequantize(
        "dequantize_fp8", codes=codes, scales=scales, dtype=dtype_name(dtype), **sides
    )[0]


def fp8_batched_gemm(
    lhs: Tensor,
    lhs_scales: Tensor,
    rhs: Tensor,
    rhs_scales: Tensor,
    batch_sizes: Sequence[int] | np.ndarray | Tensor,
    *,
    out_dtype: Any = "bfloat16",
) -> Tensor:
    """Return `batched_gemm(..., trans_rhs=True)` of the dequantised operands.

    lhs is `[M, K]` in blocks of (1, 128), and rhs `[G, N, K]` in blocks of (128, 128). Groups need
    no padding.
    """
    return _gemm(
        "fp8_batched_gemm",
        lhs=lhs,
        lhs_scales=lhs_scales,
        rhs=rhs,
        rhs_scales=rhs_scales,
        batch_sizes=batch_sizes,
        out_dtype=dtype_name(out_dtype),
    )[0]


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
    """Return `moe_experts` with the checkpoints' weights: gate_up `[E, 2I, H]`, down `[E, H, I]`.

    Those have blocks of (128, 128). x and the activations are quantised on the way.
    """
    return _experts(
        "fp8_moe_experts",
        x=x,
        gate_up=gate_up,
        gate_up_scales=gate_up_scales,
        down=down,
        down_scales=down_scales,
        ids=ids,
        weights=weights,
        limit=limit,
    )[0]
