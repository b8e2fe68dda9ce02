"""DeepSeek's Engram: hashed n-gram memory, gated by the hidden state and then convolved."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .._extension.call import operator
from .._extension.versions import dtype_name

_gate_conv = operator("engram", "engram_gate_conv")
_backward = operator("engram", "engram_backward")
_decode = operator("engram", "engram_decode")
_hash = operator("engram", "engram_hash")
_lookup = operator("engram", "engram_lookup")
# nn.Engram's: the hash, after a token_map, which also gives the next call's history.
layer_hash = operator("engram", "engram_layer_hash")
# Also the layer's: a lookup into the result of an earlier one, and the moves of a pool's slots.
mend_lookup = operator("engram", "engram_lookup")
read_slots = operator("engram", "engram_read_slots")
write_slots = operator("engram", "engram_write_slots", state=("pool", "pool"))


def engram_gate_conv(
    h: Tensor,
    k: Tensor,
    v: Tensor,
    rms_w_h: Tensor,
    rms_w_v: Tensor | None,
    conv_w: Tensor | None,
    epsilon: float = 1e-6,
    *,
    rms_w_k: Tensor | None = None,
    gate: str = "sigmoid",
    dilation: int = 1,
    conv_epsilon: float | None = None,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    return_saved: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Return silu(causal_conv(rms_norm(u))) + u, where u = α·v and α gates v by how h matches k.

    h and k are `[B, T, d]`, or `[B, T, G, d]` for G branches that share v `[B, T, d]`. The norm
    weights are `[d]` or `[G, d]`, and conv_w is `[W, d]` or `[W, G, d]`. Without conv_w and
    rms_w_v the result is u. `gate` is "sigmoid" or "signed_sqrt". `seq_idx` `[B, T]` packs
    sequences in a row; a negative id is padding. The state is that of each row's last real token.

    Returns y; `(y, state)` with `return_state`; or `(y, vhat, alpha, rrms_h, rrms_k, rrms_v)` with
    `return_saved`. Only y carries a gradient, and `initial_state` gets none.

    >>> import paddle
    >>> x, weight = paddle.ones([1, 2, 4]), paddle.ones([4])
    >>> round(float(engram_gate_conv(x, x, x, weight, None, None)[0, 0, 0]), 4)  # sigmoid(2)
    0.8808
    """
    results = _gate_conv(
        "engram_gate_conv",
        h=h,
        k=k,
        v=v,
        rms_w_h=rms_w_h,
        rms_w_v=rms_w_v,
        conv_w=conv_w,
        epsilon=epsilon,
        rms_w_k=rms_w_k,
        gate=gate,
        dilation=dilation,
        conv_epsilon=conv_epsilon,
        seq_idx=seq_idx,
        initial_state=initial_state,
        return_state=return_state,
        return_saved=return_saved,
    )
    if return_saved:
        return (results[0], *results[2:])
    return results[:2] if return_state else results[0]


def engram_gate_conv_backward(
    dy: Tensor,
    h: Tensor,
    k: Tensor,
    v: Tensor,
    rms_w_h: Tensor,
    rms_w_v: Tensor,
    conv_w: Tensor,
    vhat: Tensor | None,
    alpha: Tensor,
    rrms_h: Tensor,
    rrms_k: Tensor,
    rrms_v: Tensor,
    *,
    epsilon: float = 1e-6,
    rms_w_k: Tensor | None = None,
    gate: str = "sigmoid",
    dilation: int = 1,
    conv_epsilon: float | None = None,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return `(dh, dk, dv, drms_w_h, drms_w_v, dconv_w)`, and `drms_w_k` last if it was given.

    Takes what `engram_gate_conv` took and what it returned with `return_saved`. vhat is never read
    and may be None. The parameters' gradients are float32, and all results are detached.
    """
    gradients = _backward(
        "engram_gate_conv_backward",
        dy=dy,
        h=h,
        k=k,
        v=v,
        rms_w_h=rms_w_h,
        rms_w_v=rms_w_v,
        conv_w=conv_w,
        vhat=vhat,
        alpha=alpha,
        rrms_h=rrms_h,
        rrms_k=rrms_k,
        rrms_v=rrms_v,
        epsilon=epsilon,
        rms_w_k=rms_w_k,
        gate=gate,
        dilation=dilation,
        conv_epsilon=conv_epsilon,
        seq_idx=seq_idx,
        initial_state=initial_state,
    )
    return gradients[:6] if rms_w_k is None else gradients


def engram_decode(
    e: Tensor,
    h: Tensor,
    conv_state: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    rms_w_h: Tensor,
    rms_w_v: Tensor,
    conv_w: Tensor,
    epsilon: float = 1e-6,
    *,
    dilation: int = 1,
    max_conv_len: int | None = None,
    rms_w_k: Tensor | None = None,
    gate: str = "sigmoid",
    conv_epsilon: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(y, new_state)` for one token, with k = e·w_k and v = e·w_v. Both are detached.

    e is `[B, d_mem]`, h `[B, d]` or `[B, G, d]`, w_k `[d_mem, G·d]` and w_v `[d_mem, d]`.
    conv_state has any number of rows, oldest first. The new state is a new tensor of
    `max_conv_len` rows: by default as many as conv_state's, and at least (W - 1)·dilation.
    """
    return _decode(
        "engram_decode",
        e=e,
        h=h,
        conv_state=conv_state,
        w_k=w_k,
        w_v=w_v,
        rms_w_h=rms_w_h,
        rms_w_v=rms_w_v,
        conv_w=conv_w,
        epsilon=epsilon,
        dilation=dilation,
        max_conv_len=max_conv_len,
        rms_w_k=rms_w_k,
        gate=gate,
        conv_epsilon=conv_epsilon,
    )


def engram_hash(
    token_ids: Tensor,
    multipliers: Tensor,
    table_sizes: Tensor,
    pad_id: int,
    *,
    seq_idx: Tensor | None = None,
    history: Tensor | None = None,
) -> Tensor:
    """Return each token's rows in the stacked n-gram tables, as int64 `[B, T, (N - 1)·K]`.

    `multipliers` is int64 `[N]`, and `table_sizes` int64 `[N - 1, K]`: K heads for each order from
    2 to N. Tokens before the first come from `history` `[B, N - 1]`, oldest first. Without it they
    read as `pad_id`, as do the tokens of another sequence.

    >>> import paddle
    >>> tokens, multipliers = paddle.to_tensor([[1, 2]]), paddle.to_tensor([3, 5])
    >>> engram_hash(tokens, multipliers, paddle.to_tensor([[2, 7]]), pad_id=0).tolist()
    [[[1, 5], [1, 5]]]
    """
    return _hash(
        "engram_hash",
        token_ids=token_ids,
        multipliers=multipliers,
        table_sizes=table_sizes,
        pad_id=pad_id,
        seq_idx=seq_idx,
        history=history,
    )[0]


def engram_lookup(
    table: Tensor, rows: Tensor, *, scales: Tensor | None = None, dtype: Any = None
) -> Tensor:
    """Return these rows `[..., heads]` of table `[R, width]` as `[..., heads·width]`, detached.

    The table lies on rows' place, or in pinned host memory, where the GPU's kernel reads it. An fp8
    table has float32 `scales` `[R, ⌈width / 128⌉]`. A row outside it gives zero. `dtype` defaults
    to the table's, and for fp8 to bfloat16.

    >>> import paddle
    >>> engram_lookup(paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]]), paddle.to_tensor([1, 7])).tolist()
    [3.0, 4.0, 0.0, 0.0]
    """
    dtype = None if dtype is None else dtype_name(dtype)
    return _lookup("engram_lookup", rows=rows, table=table, scales=scales, dtype=dtype)[0]
