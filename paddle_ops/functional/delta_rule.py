"""The gated delta rule: the linear attention of Qwen3-Next, with flash-linear-attention's names."""

from __future__ import annotations

from paddle import Tensor

from .._extension.call import operator

_rule = operator("delta_rule", "gated_delta_rule")
_update = operator("delta_rule", "gated_delta_rule_update", state=("state", "state"))


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return `(o, final_state or None)`. For each value head, with a state S `[K, V]`:

        S ← exp(g)·S;    S ← S + k ⊗ β·(v − Sᵀk);    o = scale·Sᵀq

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, and g and beta are `[B, T, HV]`. States are
    float32 `[N, HV, K, V]`. With `cu_seqlens` `[N + 1]`, B is 1 and the sequences are packed.

    >>> import paddle
    >>> ones, half = paddle.ones([1, 3, 1, 1]), paddle.full([1, 3, 1], 0.5)
    >>> chunk_gated_delta_rule(ones, ones, 2 * ones, 0 * half, half)[0].flatten().tolist()
    [1.0, 1.5, 1.75]
    """
    o, final_state = _rule(
        "chunk_gated_delta_rule",
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        scale=scale,
        output_final_state=output_final_state,
        normalize=use_qk_l2norm_in_kernel,
    )
    return o, final_state if output_final_state else None


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the same as `chunk_gated_delta_rule`, detached, token by token: for a few tokens."""
    o, final_state = _rule(
        "fused_recurrent_gated_delta_rule",
        detached=True,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        scale=scale,
        output_final_state=output_final_state,
        normalize=use_qk_l2norm_in_kernel,
        by_token=True,
    )
    return o, final_state if output_final_state else None


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_indices: Tensor | None = None,
) -> Tensor:
    """Return o, detached, and update `state` in place.

    With `state_indices` `[B]`, state is a pool, and an index outside it gives zero. With `[B, T]`,
    row b starts from slot `[b, 0]`, and its state after token t goes to slot `[b, t]`.
    """
    return _update(
        "gated_delta_rule_update",
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        state=state,
        state_indices=state_indices,
        scale=scale,
        normalize=use_qk_l2norm_in_kernel,
    )[0]
