"""The mixture of experts in pure Paddle. Choices are sorted on the host."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ._precision import plus, widen
from .grouped_gemm import batched_gemm


def moe_route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    mask_with_zero: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the weights and the ids of each token's k best experts."""
    z = widen(logits)
    if scoring == "softmax":
        powers = paddle.exp(z - z.max(-1, keepdim=True).detach())
        scores = powers / powers.sum(-1, keepdim=True)
    elif scoring == "sigmoid":
        scores = paddle.nn.functional.sigmoid(z)
    else:
        scores = paddle.sqrt(paddle.nn.functional.softplus(z, threshold=40))

    values = (scores if bias is None else scores + bias.astype(z.dtype)).numpy()
    barred = np.zeros(values.shape, bool)
    if top_groups is not None:
        groups = values.reshape(len(values), num_groups, -1)
        losers = _best_first(np.sort(groups)[..., -2:].sum(-1))[:, top_groups:, None]
        np.put_along_axis(barred.reshape(groups.shape), losers, True, 1)
    order = (
        _best_first(np.where(barred, 0, values)) if mask_with_zero else _best_first(values, barred)
    )
    ids = order[:, :k]

    flat = ids + np.arange(len(ids))[:, None] * logits.shape[1]
    weights = paddle.gather(scores.flatten(), paddle.to_tensor(flat.ravel())).reshape(ids.shape)
    if renormalize:
        weights = weights / plus(weights.sum(-1, keepdim=True), 1e-20)
    return weights * paddle.full_like(weights, scale), paddle.to_tensor(ids.astype(np.int32))


def _best_first(values: np.ndarray, *last: np.ndarray) -> np.ndarray:
    """NaN counts as the best, and ties go to the lower index."""
    return np.lexsort((-values, ~np.isnan(values), *last))


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    limit: float | None = None,
    up: Tensor | None = None,
) -> Tensor:
    """Return the weighted sum of each token's SwiGLU experts."""
    rows, sizes, positions = moe_dispatch(widen(x), ids, down.shape[0])
    first = widen(gate_up) if up is None else paddle.concat([widen(gate_up), widen(up)], -1)
    activated = limited_swiglu(batched_gemm(rows, first, sizes), limit)
    return moe_combine(batched_gemm(activated, down, sizes), positions, weights).astype(x.dtype)


def limited_swiglu(inner: Tensor, limit: float | None) -> Tensor:
    """Return SiLU(gate) · up of the two halves of each row."""
    gate, up = inner.chunk(2, -1)
    if limit is not None:
        bound = paddle.full_like(gate, limit)
        gate = paddle.where(gate > bound, bound, gate)
        up = paddle.where(up > bound, bound, paddle.where(up < -bound, -bound, up))
    return gate * paddle.nn.functional.sigmoid(gate) * up


def moe_dispatch(x: Tensor, ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens sorted by expert, each expert's count, and each choice's row."""
    flat = ids.numpy().ravel()
    buckets = np.where((flat >= 0) & (flat < num_experts), flat, num_experts)
    order = np.argsort(buckets, kind="stable")
    chosen = buckets < num_experts
    rows = rows_or_zeros(widen(x), np.where(chosen[order], order // ids.shape[1], -1))
    sizes = np.bincount(buckets, minlength=num_experts + 1)[:-1]
    positions = np.where(chosen, np.argsort(order), -1).reshape(ids.shape)
    return (
        rows.astype(x.dtype),
        paddle.to_tensor(sizes.astype(np.int32)),
        paddle.to_tensor(positions.astype(np.int32)),
    )


def moe_combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of each token's rows."""
    flat = positions.numpy().ravel()
    chosen = rows_or_zeros(widen(rows), flat)
    present = np.where((flat >= 0) & (flat < rows.shape[0]), np.arange(flat.size), -1)
    factors = rows_or_zeros(weights.astype(chosen.dtype).reshape([-1, 1]), present)
    return (chosen * factors).reshape([*positions.shape, rows.shape[1]]).sum(1).astype(rows.dtype)


def rows_or_zeros(matrix: Tensor, indices: np.ndarray) -> Tensor:
    """Return these rows of the matrix, and zeros for an index outside it."""
    count, width = matrix.shape
    padded = paddle.concat([matrix, paddle.zeros([1, width], matrix.dtype)])
    inside = np.where((indices >= 0) & (indices < count), indices, count)
    return paddle.gather(padded, paddle.to_tensor(inside.astype(np.int64)))
