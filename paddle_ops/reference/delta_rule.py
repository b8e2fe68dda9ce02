"""The gated delta rule in pure Paddle, token by token."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor

from ._precision import plus, widen


def _steps(
    tokens: tuple[Tensor, ...], state: Tensor, scale: float | None, normalize: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield o and the state after each token of one sequence, given its q, k, v, g and beta."""
    q, k, v, g, beta = (tensor.astype(state.dtype) for tensor in tokens)
    if normalize:
        q, k = (x / paddle.sqrt(plus((x * x).sum(-1, keepdim=True), 1e-6)) for x in (q, k))
    q = q * paddle.full_like(q, q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (paddle.repeat_interleave(x, v.shape[1] // x.shape[1], 1) for x in (q, k))
    # With a decay for each row of S, its gradient is summed in two steps, which drifts less.
    decays = paddle.exp(g).unsqueeze(2).expand(k.shape)
    columns = q.unsqueeze(3), k.unsqueeze(3), v, decays.unsqueeze(3), beta.unsqueeze(2)
    for query, key, value, decay, rate in zip(*(x.unbind() for x in columns)):
        state = decay * state
        state = state + key * (rate * (value - (state * key).sum(1))).unsqueeze(1)
        yield (state * query).sum(1), state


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
    """Return o, and the final states or None. It reads `cu_seqlens` on the host."""
    batch, length, heads, width = v.shape
    bounds = [n * length for n in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    flat = [widen(x).flatten(0, 1) for x in (q, k, v, g, beta)]
    zeros = paddle.zeros([heads, q.shape[-1], width], flat[2].dtype)
    outputs: list[Tensor] = []
    states = []
    for n, (first, end) in enumerate(zip(bounds, bounds[1:])):
        state = start = zeros if initial_state is None else initial_state[n]
        if first < end:
            tokens = tuple(x[first:end] for x in flat)
            own, (*_, state) = zip(*_steps(tokens, start, scale, use_qk_l2norm_in_kernel))
            outputs += own
        states.append(state)
    outputs += [zeros[:, 0]] * (batch * length - bounds[-1])
    o = paddle.stack(outputs).reshape(v.shape).astype(v.dtype)
    return o, paddle.stack(states) if output_final_state else None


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
    """Return the same, detached."""
    options = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    with paddle.no_grad():
        return chunk_gated_delta_rule(q, k, v, g, beta, *options)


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
    """Return o, and store the state after each token in that token's slot."""
    batch, length = v.shape[:2]
    slots = paddle.arange(batch) if state_indices is None else state_indices
    with paddle.no_grad():
        o = paddle.zeros(v.shape, state.dtype)
        for row, own in enumerate(slots.reshape([batch, -1]).expand([batch, length]).tolist()):
            if not 0 <= own[0] < state.shape[0]:
                continue
            tokens = tuple(x[row] for x in (q, k, v, g, beta))
            steps = _steps(tokens, state[own[0]].clone(), scale, use_qk_l2norm_in_kernel)
            for t, (o[row, t], after) in enumerate(steps):
                if 0 <= own[t] < state.shape[0]:
                    state[own[t]] = after
    return o.astype(v.dtype)
