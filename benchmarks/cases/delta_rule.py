"""The gated delta rule: whole sequences, and decoding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import paddle

from paddle_ops import functional

from ..case import Case, Input

WIDTH, CHUNK = 128, 64


def _chunked(ops: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
    """The rule on `[..., chunks, 64, width]`, in PyTorch's or Paddle's own operators."""
    gamma = g.cumsum(-2)
    ones = ops.ones_like(gamma @ _swap(ops, gamma))
    decay = ops.tril(ops.exp(ops.tril(gamma - _swap(ops, gamma))))
    # (1 + A)⁻¹ = (1 − A)(1 + A²)(1 + A⁴)…, and A⁶⁴ is zero.
    power = -ops.tril(beta * (k @ _swap(ops, k)) * decay, -1)
    inverse = ops.triu(ops.tril(ones)) + power
    for _ in range(5):
        power = power @ power
        inverse = inverse + inverse @ power
    last = gamma[..., -1:, :]
    by_chunk = (
        inverse @ (beta * v),
        inverse @ (beta * gamma.exp() * k),
        q * gamma.exp(),
        (q @ _swap(ops, k)) * decay,
        _swap(ops, k * (last - gamma).exp()),
        last.exp(),
    )
    state, outputs = ops.zeros_like(by_chunk[4][..., 0, :, :] @ v[..., 0, :, :]), []
    for values, read, query, attention, write, kept in zip(*(x.unbind(-3) for x in by_chunk)):
        u = values - read @ state
        outputs.append(query @ state + attention @ u)
        state = kept * state + write @ u
    return ops.concat(outputs, -2)


def _swap(ops: Any, x: Any, axes: tuple[int, int] = (-1, -2)) -> Any:
    return ops.moveaxis(x, *axes)


def _composed(
    ops: Any,
    lengths: Sequence[int],
    normalize: bool,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    **_: Any,
) -> Any:
    if normalize:
        q, k = (x * ops.rsqrt((x * x).sum(-1)[..., None] + 1e-6) for x in (q, k))
    q, k = (ops.repeat_interleave(x, v.shape[2] // x.shape[2], 2) for x in (q * WIDTH**-0.5, k))
    tensors = [_swap(ops, x, (1, 2)) for x in (q, k, v, g[..., None], beta[..., None])]

    def in_chunks(x: Any) -> Any:
        if padding := -x.shape[2] % CHUNK:
            x = ops.concat([x, ops.zeros_like(x[:, :, :padding])], 2)
        return x.reshape([*x.shape[:2], -1, CHUNK, x.shape[3]])

    outputs = [
        _chunked(ops, *(in_chunks(x[:, :, end - length : end]) for x in tensors))[:, :, :length]
        for length, end in zip(lengths, accumulate(lengths))
    ]
    return _swap(ops, ops.concat(outputs, 2), (1, 2))


def _formula(lengths: Sequence[int], normalize: bool, **tensors: Any) -> Any:
    import torch

    return _composed(torch, lengths, normalize, **tensors)


def _ours(normalize: bool, **tensors: Any) -> Any:
    return functional.chunk_gated_delta_rule(**tensors, use_qk_l2norm_in_kernel=normalize)[0]


def _fla(normalize: bool, **tensors: Any) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(**tensors, use_qk_l2norm_in_kernel=normalize)[0]


def _tokens(
    batch: int, length: int, key_heads: int, heads: int, dtype: str, gradient: bool
) -> dict[str, Input]:
    random, gates = np.random.default_rng(0), (batch, length, heads)
    keys = Input((batch, length, key_heads, WIDTH), dtype, gradient, std=WIDTH**-0.5)
    return {
        "q": keys,
        "k": keys,
        "v": Input((*gates, WIDTH), dtype, gradient),
        "g": Input(gates, "float32", gradient, values=-random.exponential(0.05, gates)),
        "beta": Input(gates, dtype, gradient, values=random.uniform(0, 1, gates)),
    }


def _sequences(
    batch: int,
    lengths: Sequence[int],
    key_heads: int,
    heads: int,
    group: str = "headline",
    *,
    normalize: bool = False,
    dtype: str = "bfloat16",
) -> Case:
    inputs = _tokens(batch, sum(lengths), key_heads, heads, dtype, True)
    name = f"chunk_gated_delta_rule B={batch} T={sum(lengths)} heads {key_heads}/{heads}"
    if len(lengths) > 1:
        bounds = np.cumsum([0, *lengths])
        inputs["cu_seqlens"] = Input(bounds.shape, "int64", False, values=bounds)
        name += f", {len(lengths)} packed"
    row = batch * sum(lengths) * WIDTH * (4 if dtype == "float32" else 2)
    on_cpu = dtype == "float32"
    stock = partial(_composed, paddle, lengths, normalize)
    return Case(
        name + (", L2 norm" if normalize else "") + (" float32" if on_cpu else ""),
        partial(_ours, normalize),
        inputs,
        bytes=(row * 2 * (key_heads + heads), row * (4 * key_heads + 3 * heads)),
        group=group,
        formula=None if on_cpu else partial(_formula, lengths, normalize),
        formula_peers=(),
        peers={"fla": partial(_fla, normalize)},
        reference=stock,
        stock=stock if on_cpu else None,
        block=True,
    )


def _update_formula(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    q, k = q[:, 0, :, :, None] * WIDTH**-0.5, k[:, 0, :, :, None]
    state = state * g[:, 0, :, None, None].exp()
    state = state + k * (beta[:, 0, :, None] * (v[:, 0] - (state * k).sum(2)))[:, :, None]
    return (state * q).sum(2)[:, None]


def _fla_update(state: Any, **tensors: Any) -> Any:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return fused_recurrent_gated_delta_rule(
        **tensors, initial_state=state, output_final_state=True
    )[0]


def _decoding(batch: int, heads: int) -> Case:
    state = Input((batch, heads, WIDTH, WIDTH), "float32", False)
    return Case(
        f"gated_delta_rule_update B={batch} heads {heads}/{heads}",
        functional.gated_delta_rule_update,
        {**_tokens(batch, 1, heads, heads, "bfloat16", False), "state": state},
        bytes=(8 * batch * heads * WIDTH * (WIDTH + 1), 0),
        formula=_update_formula,
        formula_peers=(),
        peers={"fla": _fla_update},
    )


def gpu_cases() -> Iterator[Case]:
    """Yield the cases for a GPU."""
    yield _sequences(2, [8192], 32, 32)
    yield _sequences(1, [8301, 7950, 8422, 8095], 16, 32, normalize=True)
    yield _sequences(1, [32768], 16, 32)
    yield _decoding(64, 32)


def cpu_cases() -> Iterator[Case]:
    """Yield the cases for the CPU, whose peer is the chunked form in stock Paddle."""
    yield _sequences(1, [1024], 4, 8, normalize=True, dtype="float32")
    yield _sequences(1, [10240], 4, 8, "extremes", normalize=True, dtype="float32")
