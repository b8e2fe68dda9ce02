"""Engram in pure Paddle."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from ._precision import plus, widen
from .block_fp8 import exact_values
from .moe import rows_or_zeros


def _rrms(x: Tensor, epsilon: float) -> Tensor:
    return paddle.rsqrt(plus((x * x).mean(-1, keepdim=True), epsilon))


def _keep(x: Tensor, wanted: Tensor) -> Tensor:
    """Zero the tokens that are not wanted. Multiplying by a mask would let NaN through."""
    wanted = wanted.reshape([*wanted.shape, *[1] * (x.ndim - 2)])
    return paddle.where(wanted.expand(x.shape), x, paddle.zeros_like(x))


def _newest(state: Tensor | None, rows: int, n: Tensor) -> Tensor:
    """Return the state's newest rows, zero-filled on the left, followed by n."""
    parts = [n] if state is None or state.shape[1] == 0 else [state.detach().astype(n.dtype), n]
    if rows > 0:
        parts.insert(0, paddle.zeros([n.shape[0], rows, *n.shape[2:]], n.dtype))
    return paddle.concat(parts, axis=1)[:, -(rows + n.shape[1]) :]


def _extended(seq_idx: Tensor, rows: int) -> Tensor:
    """Put the first token's id in front, for the tokens before it."""
    return paddle.concat([seq_idx[:, :1]] * rows + [seq_idx], axis=1)


def _up_to_last_real_token(n: Tensor, ids: Tensor, rows: int) -> Tensor:
    """Return the rows of n that end there. n and ids both start with `rows` from before t = 0."""
    real = (ids[:, rows:] >= 0).astype("int64")
    unpadded = (real * paddle.ones_like(real).cumsum(1)).max(1, keepdim=True)
    window = unpadded + paddle.arange(rows)
    ids = paddle.take_along_axis(ids, window, 1)
    window = window.reshape([*window.shape, *[1] * (n.ndim - 2)])
    return _keep(paddle.take_along_axis(n, window, 1), ids == ids[:, -1:])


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
    """Return silu(causal_conv(rms_norm(u))) + u, where u = α·v."""
    dtype, length = h.dtype, h.shape[1]
    h, k, v = widen(h), widen(k), widen(v)
    w_h = rms_w_h.astype(h.dtype)
    w_k = w_h if rms_w_k is None else rms_w_k.astype(h.dtype)

    rrms_h, rrms_k = _rrms(h, epsilon), _rrms(k, epsilon)
    root = paddle.full_like(rrms_h, math.sqrt(h.shape[-1]))
    score = (h * rrms_h * w_h * k * rrms_k * w_k).sum(-1, keepdim=True) / root
    if gate == "signed_sqrt":
        least = paddle.full_like(score, 1e-6)
        score = score.detach().sign() * paddle.where(score.abs() < least, least, score.abs()).sqrt()
    alpha = paddle.nn.functional.sigmoid(score)
    u = alpha * (v if h.ndim == 3 else v.unsqueeze(2))
    if seq_idx is not None:
        u = _keep(u, seq_idx >= 0)
    if conv_w is None or rms_w_v is None:
        return u.astype(dtype)

    rrms_v = _rrms(u, epsilon if conv_epsilon is None else conv_epsilon)
    reach = (conv_w.shape[0] - 1) * dilation
    n = _newest(initial_state, reach, u * rrms_v * rms_w_v.astype(u.dtype))
    ids = None if seq_idx is None else _extended(seq_idx, reach)
    z = paddle.zeros_like(u)
    for number, tap in enumerate(conv_w.astype(u.dtype).unbind()):
        window = slice(number * dilation, number * dilation + length)
        seen = n[:, window]
        if ids is not None:
            seen = _keep(seen, (ids[:, window] == seq_idx) & (ids[:, window] >= 0))
        z = z + tap * seen
    y = (z * paddle.nn.functional.sigmoid(z) + u).astype(dtype)

    if return_saved:
        statistics = [x.detach().squeeze(-1) for x in (alpha, rrms_h, rrms_k, rrms_v)]
        return (y, u.detach().astype(dtype), *statistics)
    if not return_state:
        return y
    if reach == 0:
        return y, paddle.zeros([y.shape[0], 0, *y.shape[2:]], dtype)
    state = n[:, length:] if ids is None else _up_to_last_real_token(n, ids, reach)
    return y, state.detach().astype(dtype)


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
    """Return the gradients of `engram_gate_conv` by autograd, which needs nothing saved."""
    given = [h, k, v, rms_w_h, rms_w_v, conv_w] + ([] if rms_w_k is None else [rms_w_k])
    leaves = [x.detach().astype(widen(h).dtype) for x in given]
    for leaf in leaves:
        leaf.stop_gradient = False
    with paddle.enable_grad():
        y = engram_gate_conv(
            leaves[0],
            leaves[1],
            leaves[2],
            leaves[3],
            leaves[4],
            leaves[5],
            epsilon,
            rms_w_k=None if rms_w_k is None else leaves[6],
            gate=gate,
            dilation=dilation,
            conv_epsilon=conv_epsilon,
            seq_idx=seq_idx,
            initial_state=initial_state,
        )
        gradients = paddle.grad(y, leaves, widen(dy.detach()))
    return (*(g.astype(h.dtype) for g in gradients[:3]), *gradients[3:])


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
    """Return `(y, new_state)`: `engram_gate_conv` on one token, after the projections."""
    reach = (conv_w.shape[0] - 1) * dilation
    rows = max(conv_state.shape[1], reach) if max_conv_len is None else max_conv_len
    with paddle.no_grad():
        query = widen(h).unsqueeze(1)
        k = paddle.matmul(widen(e), widen(w_k)).reshape(query.shape)
        v = paddle.matmul(widen(e), widen(w_v)).unsqueeze(1)
        y, u, *_, rrms_v = engram_gate_conv(
            query,
            k,
            v,
            rms_w_h,
            rms_w_v,
            conv_w,
            epsilon,
            rms_w_k=rms_w_k,
            gate=gate,
            dilation=dilation,
            conv_epsilon=conv_epsilon,
            initial_state=conv_state,
            return_saved=True,
        )
        n = u * rrms_v.unsqueeze(-1) * rms_w_v.astype(u.dtype)
        if rows == 0:
            return y.squeeze(1).astype(h.dtype), paddle.zeros(conv_state.shape, h.dtype)
        return y.squeeze(1).astype(h.dtype), _newest(conv_state, rows - 1, n).astype(h.dtype)


def engram_hash(
    token_ids: Tensor,
    multipliers: Tensor,
    table_sizes: Tensor,
    pad_id: int,
    *,
    seq_idx: Tensor | None = None,
    history: Tensor | None = None,
) -> Tensor:
    """Return each token's rows in the stacked n-gram tables."""
    (batch, length), orders = token_ids.shape, table_sizes.shape[0]
    # to_tensor keeps all 64 bits, where full would round through a float.
    pad = paddle.to_tensor([[pad_id]], "int64", token_ids.place)
    before = pad.expand([batch, orders]) if history is None else history.astype("int64")
    tokens = paddle.concat([before, token_ids.astype("int64")], axis=1)
    mix = tokens[:, orders:] * multipliers[:1]
    rows = []
    for back in range(1, orders + 1):
        window = slice(orders - back, orders - back + length)
        earlier = tokens[:, window]
        if seq_idx is not None:
            same = _extended(seq_idx, orders)[:, window] == seq_idx
            earlier = paddle.where(same, earlier, pad.expand(earlier.shape))
        mix = paddle.bitwise_xor(mix, earlier * multipliers[back : back + 1])
        rows.append(mix.unsqueeze(-1) % table_sizes[back - 1])
    sizes = table_sizes.flatten()
    return paddle.concat(rows, axis=-1) + (sizes.cumsum() - sizes)


def engram_lookup(
    table: Tensor, rows: Tensor, *, scales: Tensor | None = None, dtype: Any = None
) -> Tensor:
    """Return these rows of the table side by side, and zeros for those outside it."""
    values = widen(table) if scales is None else exact_values(table, scales, (1, 128))
    found = rows_or_zeros(values.detach(), rows.numpy().ravel()).reshape([*rows.shape[:-1], -1])
    return found.astype(dtype or (table.dtype if scales is None else "bfloat16"))
