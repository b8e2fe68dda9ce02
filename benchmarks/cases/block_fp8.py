"""Block-scaled fp8: quantising, the grouped product, and the experts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from paddle_ops import functional, reference

from ..case import Case, Input, Peer
from . import moe
from .grouped_gemm import ragged_sizes

SIDE = 128
# G, M, K, N
PRODUCTS = (
    (64, 32768, 2560, 3072),
    (128, 32768, 2048, 1536),
    (8, 32768, 7168, 4096),
    (32, 8192, 7168, 4096),
    (32, 512, 7168, 4096),
)
FP8_SPEEDUP = 1500 / 800  # of the tensor cores, over bfloat16


def _quantized(name: str, shape: Sequence[int], block_rows: int, size: float) -> dict[str, Input]:
    blocks = (*shape[:-2], shape[-2] // block_rows, shape[-1] // SIDE)
    return {
        name: Input(shape, "e4m3fn", False, std=64),
        f"{name}_scales": Input(blocks, "float32", False, mean=size / 64, std=size / 640),
    }


def _torch_quantize(block_rows: int, x: Any) -> Any:
    import torch

    blocks = x.float().view(-1, block_rows, x.shape[1] // SIDE, SIDE)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(1e-10) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).view(x.shape), scales[:, 0, :, 0]


def _widened(codes: Any, scales: Any) -> Any:
    blocks = codes.float().view(*scales.shape[:-1], -1, scales.shape[-1], SIDE)
    return (blocks * scales[..., None, :, None]).view(codes.shape)


def _quantize(shape: tuple[int, int], block_rows: int, dtype: str = "bfloat16") -> Case:
    on_cpu = dtype == "float32"
    return Case(
        f"quantize_fp8 {shape[0]}×{shape[1]} in {block_rows}×{SIDE}"
        + (" float32" if on_cpu else ""),
        partial(functional.quantize_fp8, block=(block_rows, SIDE)),
        {"x": Input(shape, dtype, False)},
        bytes=(shape[0] * shape[1] * (5 if on_cpu else 3), 0),
        target=(0.95,),
        formula=None if on_cpu else partial(_torch_quantize, block_rows),
        formula_peers=("compile",),
        reference=partial(reference.quantize_fp8, block=(block_rows, SIDE)) if on_cpu else None,
    )


def _torch_product(
    sizes: Sequence[int], lhs: Any, lhs_scales: Any, rhs: Any, rhs_scales: Any, **_: Any
) -> Any:
    import torch

    groups = zip(_widened(lhs, lhs_scales).split(sizes), rhs, rhs_scales)
    return torch.cat([rows @ _widened(codes, scales).T for rows, codes, scales in groups])


class _DeepGemm:
    """DeepGEMM's contiguous or masked form. Padding and the scales' layout are not timed."""

    def __init__(self, sizes: Sequence[int], masked: bool) -> None:
        self.sizes, self.masked = sizes, masked
        padded = [-(-(max(sizes) if masked else size) // SIDE) * SIDE for size in sizes]
        starts = list(accumulate(padded, initial=0))
        self.rows = np.concatenate([start + np.arange(n) for start, n in zip(starts, sizes)])
        self.groups = np.full(starts[-1], -1, np.int32)
        self.groups[self.rows] = np.repeat(np.arange(len(sizes)), sizes)

    def padded(self, matrix: Any) -> Any:
        import torch

        stored = matrix.view(torch.uint8) if matrix.dtype.itemsize == 1 else matrix
        result = stored.new_zeros(len(self.groups), matrix.shape[1])
        result[self.rows] = stored
        result = result.view(matrix.dtype)
        return result.unflatten(0, (len(self.sizes), -1)) if self.masked else result

    def peer(self) -> Peer:
        layouts = {
            "lhs": self.padded,
            "lhs_scales": lambda scales: self.padded(scales).mT.contiguous().mT,
            "batch_sizes": lambda sizes: sizes if self.masked else sizes.new_tensor(self.groups),
        }
        return Peer(self.multiply, layouts, lambda out: out.flatten(0, -2)[self.rows])

    def multiply(
        self, lhs: Any, lhs_scales: Any, rhs: Any, rhs_scales: Any, batch_sizes: Any
    ) -> Any:
        import deep_gemm
        import torch

        out = lhs.new_empty(*lhs.shape[:-1], rhs.shape[1], dtype=torch.bfloat16)
        operands = (lhs, lhs_scales), (rhs, rhs_scales), out, batch_sizes
        if self.masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(*operands, len(self.rows) // len(self.sizes))
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands)
        return out


def _product(shape: Sequence[int], group: str = "headline") -> Case:
    groups, m, k, n = shape
    sizes = ragged_sizes(groups, m)
    return Case(
        f"fp8_batched_gemm G={groups} M={m} K={k} N={n}",
        functional.fp8_batched_gemm,
        {
            **_quantized("lhs", (m, k), 1, 1),
            **_quantized("rhs", (groups, n, k), SIDE, k**-0.5),
            "batch_sizes": Input([groups], "int32", False, values=np.array(sizes)),
        },
        bytes=(m * k + groups * n * k + 2 * m * n, 0),
        flops=(round(2 * m * k * n / FP8_SPEEDUP), 0),
        group=group,
        formula=partial(_torch_product, sizes),
        formula_peers=(),
        peers={
            "deepgemm": _DeepGemm(sizes, False).peer(),
            "deepgemm-masked": _DeepGemm(sizes, True).peer(),
        },
    )


def _torch_experts(
    x: Any, gate_up: Any, gate_up_scales: Any, down: Any, down_scales: Any, ids: Any, weights: Any
) -> Any:
    def requantized(rows: Any) -> Any:
        return _widened(*_torch_quantize(1, rows)) if len(rows) else rows

    first, second = _widened(gate_up, gate_up_scales).mT, _widened(down, down_scales).mT
    return moe.experts_formula(requantized(x), first, second, ids, weights, requantized)


def _experts(shape: moe.Shape) -> Case:
    tokens, hidden, width, experts, k = shape
    return Case(
        moe.title("fp8_moe_experts", shape),
        functional.fp8_moe_experts,
        {
            **moe.routing(shape),
            **_quantized("gate_up", (experts, 2 * width, hidden), SIDE, hidden**-0.5),
            **_quantized("down", (experts, hidden, width), SIDE, width**-0.5),
        },
        bytes=(moe.weights_read(shape) + 4 * tokens * hidden, 0),
        flops=(round(6 * tokens * k * hidden * width / FP8_SPEEDUP), 0),
        formula=_torch_experts,
        formula_peers=(),
    )


def gpu_cases() -> Iterator[Case]:
    """Yield the cases for a GPU."""
    for block_rows in (1, SIDE):
        yield _quantize((16384, 7168), block_rows)
    for shape in PRODUCTS:
        yield _product(shape)
    for layer in (*moe.LAYERS[:3], (16, *moe.LAYERS[0][1:]), (128, *moe.LAYERS[0][1:])):
        yield _experts(layer)


def cpu_cases() -> Iterator[Case]:
    """Yield the cases for the CPU."""
    yield _quantize((1024, 4096), 1, "float32")
