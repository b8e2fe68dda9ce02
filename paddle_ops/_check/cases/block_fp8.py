"""Calls of the functions of block-scaled fp8. Codes must match bit for bit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..compare import NARROW_DTYPES, Case, Draw, Sample, Tolerance
from .moe import random_ids

# Hopper's fp8 tensor cores keep about 13 bits of a sum, until it is added into float32.
PRODUCT_TOLERANCE = Tolerance(noise=2**13)
# That moves a few activations to the next code, which is up to an eighth away.
EXPERTS_TOLERANCE = Tolerance(noise=2**17)


def quantized(shape: Sequence[int], block_rows: int, draw: Draw) -> tuple[Sample, Sample]:
    """Return finite codes, and scales that leave the rows with a norm of about one."""
    codes = draw.random.integers(0x20, 0x48, shape) | draw.random.choice([0, 0, 0x80], shape)
    blocks = (*shape[:-2], -(-shape[-2] // block_rows), -(-shape[-1] // 128))
    scales = draw.random.uniform(0.25, 1, blocks) * shape[-1] ** -0.5
    return draw.given(codes, "uint8"), draw.given(scales, "float32")


def _quantize(shape: Sequence[int], options: dict[str, Any], draw: Draw) -> dict[str, Any]:
    return {"x": draw.normal(shape, gradient=False), **options}


def _dequantize(shape: Sequence[int], block_rows: int, draw: Draw) -> dict[str, Any]:
    codes, scales = quantized(shape, block_rows, draw)
    return {"codes": codes, "scales": scales, "block": (block_rows, 128), "dtype": draw.dtype}


def gemm_arguments(
    sizes: Sequence[int], k: int, n: int, draw: Draw, *, spare_rows: int | None = None
) -> dict[str, Any]:
    """Return random arguments. With `spare_rows` the sizes are a tensor that leaves so many."""
    lhs, lhs_scales = quantized((sum(sizes) + (spare_rows or 0), k), 1, draw)
    rhs, rhs_scales = quantized((len(sizes), n, k), 128, draw)
    return {
        "lhs": lhs,
        "lhs_scales": lhs_scales,
        "rhs": rhs,
        "rhs_scales": rhs_scales,
        "batch_sizes": list(sizes) if spare_rows is None else draw.given(sizes, "int32"),
        "out_dtype": draw.dtype,
    }


def experts_arguments(
    shape: tuple[int, int, int, int, int], draw: Draw, *, limit: float | None = None
) -> dict[str, Any]:
    """Return arguments for T, H, I, E and k."""
    tokens, hidden, width, experts, k = shape
    gate_up, gate_up_scales = quantized((experts, 2 * width, hidden), 128, draw)
    down, down_scales = quantized((experts, hidden, width), 128, draw)
    return {
        "x": draw.normal((tokens, hidden), gradient=False),
        "gate_up": gate_up,
        "gate_up_scales": gate_up_scales,
        "down": down,
        "down_scales": down_scales,
        "ids": random_ids(tokens, k, experts, draw),
        "weights": draw.normal((tokens, k), "float32", std=0.25, gradient=False),
        "limit": limit,
    }


_case = partial(Case, dtypes=NARROW_DTYPES)
_GEMM, _EXPERTS = "fp8_batched_gemm", "fp8_moe_experts"

CASES = [
    Case("quantize_fp8", partial(_quantize, shape, options), label, Tolerance(0, 0))
    for label, shape, options in (
        ("", (3, 5, 272), {}),
        ("odd width", (5, 131), {"power_of_two": True}),
        ("whole rows", (3, 2104), {"block": (1, None)}),
        ("small blocks", (2, 5, 7), {"block": (2, 3)}),
        ("square blocks", (2, 130, 136), {"block": (128, 128)}),
    )
]
CASES += [
    _case("dequantize_fp8", partial(_dequantize, (5, 1160), 1)),
    _case("dequantize_fp8", partial(_dequantize, (2, 130, 131), 128), "square blocks"),
    _case(_GEMM, partial(gemm_arguments, (300, 0, 70, 130), 272, 264), "", PRODUCT_TOLERANCE),
    _case(
        _GEMM,
        partial(gemm_arguments, (1, 0, 5), 144, 136, spare_rows=2),
        "few rows",
        PRODUCT_TOLERANCE,
    ),
    _case(_GEMM, partial(gemm_arguments, (2, 0, 67), 131, 13, spare_rows=3), "odd sizes"),
    _case(_EXPERTS, partial(experts_arguments, (5, 144, 128, 4, 2)), "", EXPERTS_TOLERANCE),
    _case(_EXPERTS, partial(experts_arguments, (130, 128, 384, 2, 4)), "tall", EXPERTS_TOLERANCE),
    _case(
        _EXPERTS,
        partial(experts_arguments, (7, 24, 70, 3, 2), limit=0.5),
        "odd widths, a limit",
        EXPERTS_TOLERANCE,
    ),
]
