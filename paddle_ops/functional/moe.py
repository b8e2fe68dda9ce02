"""A mixture of experts: the router, the experts, and the moves of rows for experts of your own."""

from __future__ import annotations

from paddle import Tensor

from .._extension.call import operator

_route = operator("moe", "moe_route")
_route_plain = operator("moe", "moe_route_plain")
_experts = operator("moe", "moe_experts")
_dispatch = operator("moe", "moe_dispatch")
_combine = operator("moe", "moe_combine")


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
    """Choose k experts for each row of logits `[T, E]`, and return `(weights, ids)`, both `[T, k]`.

    `scoring` is "softmax", "sigmoid" or "sqrtsoftplus". Experts are chosen by score + `bias`, best
    first, from the best `top_groups` of `num_groups` equal runs. The weights are their scores,
    divided by their sum if `renormalize`, times `scale`. With `mask_with_zero`, experts of the
    other groups compete with a value of 0, as they do in some models' code.

    >>> import paddle
    >>> weights, ids = moe_route(paddle.to_tensor([[1.0, 5.0, 0.0, 5.0]]), 2)
    >>> weights.tolist(), ids.tolist()
    ([[0.5, 0.5]], [[1, 3]])
    """
    # A softmax over the chosen logits alone is faster, and keeps no logits for backward.
    experts = logits.shape[-1] if getattr(logits, "ndim", None) == 2 else -1
    is_plain = scoring == "softmax" and renormalize is True and bias is None and top_groups is None
    is_plain = is_plain and isinstance(experts, int) and experts > 0
    weights, ids = (_route_plain if is_plain else _route)(
        "moe_route",
        experts=experts if is_plain else None,
        logits=logits,
        bias=bias,
        k=k,
        scoring=scoring,
        renormalize=renormalize,
        num_groups=num_groups,
        top_groups=top_groups,
        scale=scale,
        mask_with_zero=mask_with_zero,
    )
    return weights, ids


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
    """Return y[t] = Σ_j weights[t, j] · (SiLU(x[t]·G) ⊙ x[t]·U) · down[e], with e = ids[t, j].

    x is `[T, H]`, down `[E, I, H]`, and gate_up `[E, H, 2I]`, G then U. With `up` `[E, H, I]`,
    gate_up holds G alone. An id outside [0, E) adds nothing. `limit` caps x·G, and clamps x·U to ±
    it.
    """
    return _experts(
        "moe_experts", x=x, gate_up=gate_up, up=up, down=down, ids=ids, weights=weights, limit=limit
    )[0]


def moe_dispatch(x: Tensor, ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the tokens of x `[T, H]` by their ids `[T, k]`, and return `(rows, sizes, positions)`.

    rows `[T·k, H]` ends in zeros where ids lie outside [0, E). sizes `[E]` suits `batched_gemm`,
    and positions `[T, k]` has each choice's row, or −1.

    >>> import paddle
    >>> x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[1, -1], [0, 1]])
    >>> [result.tolist() for result in moe_dispatch(x, ids, 2)]
    [[[2.0], [1.0], [2.0], [0.0]], [1, 2], [[1, -1], [0, 2]]]
    """
    rows, sizes, positions = _dispatch("moe_dispatch", x=x, ids=ids, num_experts=num_experts)
    return rows, sizes, positions


def moe_combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Return y[t] = Σ_j weights[t, j] · rows[positions[t, j]], over the positions inside rows."""
    return _combine("moe_combine", rows=rows, positions=positions, weights=weights)[0]
