"""The whole linear-attention mixer of Qwen3-Next."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn.initializer import Assign, Constant

from .._extension.versions import dtype_name
from ..functional.causal_conv import causal_conv1d_varlen
from ..functional.delta_rule import chunk_gated_delta_rule, gated_delta_rule_update
from ..functional.row_norm import gated_rms_norm
from .causal_conv import CausalConv1D


class GatedDeltaNetCache(NamedTuple):
    """What the layer remembers of each sequence, or of each slot of a pool."""

    conv_state: Tensor  # [N, channels, kernel_size - 1]
    state: Tensor  # [N, HV, K, V]


def _copy_of(cache: Any) -> GatedDeltaNetCache:
    return GatedDeltaNetCache(*(state if 0 in state.shape else state.clone() for state in cache))


class HeadSizes:
    """How the projections' columns are laid out. Each key head has its q, k, v and z together."""

    # SOT cannot trace the methods of a named tuple or a dataclass.
    def __init__(self, key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> None:
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_dim, self.value_dim = key_dim, value_dim

    def split_projections(self, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        """Return the convolution's input `[B, T, channels]`, z `[B, T, HV, V]`, b and a."""
        values = self.value_heads // self.key_heads * self.value_dim
        sizes = [self.key_dim, self.key_dim, values, values]
        q, k, v, z = qkvz.reshape([0, 0, self.key_heads, sum(sizes)]).split(sizes, 3)
        b, a = ba.reshape([0, 0, self.key_heads, 2 * self.value_heads // self.key_heads]).chunk(
            2, 3
        )
        mixed = paddle.concat([q.flatten(2), k.flatten(2), v.flatten(2)], 2)
        return (
            mixed,
            z.reshape([0, 0, self.value_heads, self.value_dim]),
            b.flatten(2),
            a.flatten(2),
        )

    def rule_inputs(
        self, mixed: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor
    ) -> tuple[Tensor, ...]:
        """Return q, k, v, g and beta, from the convolution's output."""
        keys = self.key_heads * self.key_dim
        q, k, v = mixed.split([keys, keys, self.value_heads * self.value_dim], 2)
        wide = "float64" if a.dtype == paddle.float64 else "float32"
        rate = paddle.nn.functional.softplus(a.astype(wide) + dt_bias.astype(wide))
        return (
            q.reshape([0, 0, self.key_heads, self.key_dim]),
            k.reshape([0, 0, self.key_heads, self.key_dim]),
            v.reshape([0, 0, self.value_heads, self.value_dim]),
            -a_log.astype(wide).exp() * rate,
            paddle.nn.functional.sigmoid(b.astype(wide)),
        )


class _GatedNorm(paddle.nn.Layer):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__(dtype=paddle.get_default_dtype())
        self.weight = self.create_parameter([width], default_initializer=Constant(1.0))
        self._epsilon = epsilon

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, self._epsilon)


class GatedDeltaNet(paddle.nn.Layer):
    """Projections, a causal convolution, the gated delta rule and a gated norm.

    Its parameters have the names and shapes of PaddleFormers' `Qwen3NextGatedDeltaNet`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int = 128,
        value_dim: int = 128,
        kernel_size: int = 4,
        epsilon: float = 1e-6,
    ) -> None:
        super().__init__(dtype=paddle.get_default_dtype())
        sizes = num_key_heads, num_value_heads, key_dim, value_dim
        self._sizes = HeadSizes(*sizes)
        if min(hidden_size, *sizes) < 1 or num_value_heads % num_key_heads:
            raise ValueError(
                "GatedDeltaNet: sizes must be positive, and num_value_heads a multiple of "
                f"num_key_heads, but they are {[hidden_size, *sizes]}"
            )
        keys, values = num_key_heads * key_dim, num_value_heads * value_dim
        self.conv1d = CausalConv1D(
            2 * keys + values, kernel_size, 1, "silu", "NLC", bias_attr=False
        )
        self.in_proj_qkvz = paddle.nn.Linear(hidden_size, 2 * keys + 2 * values, bias_attr=False)
        self.in_proj_ba = paddle.nn.Linear(hidden_size, 2 * num_value_heads, bias_attr=False)
        self.dt_bias = self.create_parameter([num_value_heads], default_initializer=Constant(1.0))
        # Decay rates from near 0 to 16, as in Qwen3-Next.
        rates = [math.log(16 * (head + 0.5) / num_value_heads) for head in range(num_value_heads)]
        self.A_log = self.create_parameter([num_value_heads], default_initializer=Assign(rates))
        self.norm = _GatedNorm(value_dim, epsilon)
        self.out_proj = paddle.nn.Linear(values, hidden_size, bias_attr=False)

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        cache: GatedDeltaNetCache | None = None,
        return_cache: bool = False,
    ) -> Any:
        """Return y, shaped like x `[B, T, hidden_size]`, or `(y, the cache after these tokens)`.

        The tokens continue those of `cache`, which is left alone. With `cu_seqlens`, B is 1 and the
        sequences are packed.
        """
        self._check(x)
        if paddle.in_dynamic_mode() and 0 in x.shape:  # which Paddle's reshape gets wrong
            if return_cache and cache is None:
                count = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
                cache = self.new_cache(count, x.dtype)
            return (x, _copy_of(cache)) if return_cache else x
        mixed, z, b, a = self._project(x)
        conv_state, state = (None, None) if cache is None else cache
        if cu_seqlens is None:
            mixed, conv_state = self.conv1d(mixed, None, conv_state, True)
        else:
            taps = self.conv1d.weight.squeeze(1)
            packed, conv_state = causal_conv1d_varlen(
                mixed.flatten(0, 1), taps, cu_seqlens, None, conv_state, True, "silu"
            )
            mixed = packed.reshape(mixed.shape)
        q, k, v, g, beta = self._sizes.rule_inputs(mixed, b, a, self.A_log, self.dt_bias)
        o, state = chunk_gated_delta_rule(
            q, k, v, g, beta, None, state, return_cache, True, cu_seqlens
        )
        y = self.out_proj(self.norm(o, z).flatten(2))
        return (y, GatedDeltaNetCache(conv_state, state)) if return_cache else y

    def step(
        self, x: Tensor, cache: GatedDeltaNetCache, state_indices: Tensor | None = None
    ) -> Tensor:
        """Decode the tokens of x `[B, T, hidden_size]`, updating the cache in place.

        With `state_indices` `[B]`, the cache is a pool. The result is detached.
        """
        if state_indices is not None and state_indices.ndim != 1:
            raise ValueError(
                f"GatedDeltaNet: state_indices must have shape [B], but has {state_indices.shape}"
            )
        self._check(x)
        self._check_state(cache)
        with paddle.no_grad():
            if paddle.in_dynamic_mode() and 0 in x.shape:
                return x.detach()
            mixed, z, b, a = self._project(x)
            mixed = self.conv1d.step(mixed, cache.conv_state, None, state_indices)
            q, k, v, g, beta = self._sizes.rule_inputs(mixed, b, a, self.A_log, self.dt_bias)
            o = gated_delta_rule_update(
                q, k, v, g, beta, cache.state, None, True, state_indices=state_indices
            )
            return self.out_proj(self.norm(o, z).flatten(2))

    def new_cache(self, size: int, dtype: Any = None) -> GatedDeltaNetCache:
        """Return the cache of so many sequences before their first token. dtype is x's."""
        conv_state = self.conv1d.new_state(size, dtype)
        return GatedDeltaNetCache(conv_state, paddle.zeros(*self._state_for(conv_state)))

    def _state_for(self, conv_state: Tensor) -> tuple[list[int], str]:
        """Return the shape and dtype of the rule's state that goes with the convolution's."""
        sizes = self._sizes
        shape = [conv_state.shape[0], sizes.value_heads, sizes.key_dim, sizes.value_dim]
        return shape, "float64" if dtype_name(conv_state.dtype) == "float64" else "float32"

    def _check_state(self, cache: GatedDeltaNetCache) -> None:
        """The rule would refuse it only after the convolution has written its own."""
        expected = self._state_for(cache.conv_state)
        given = list(cache.state.shape), dtype_name(cache.state.dtype)
        if paddle.in_dynamic_mode() and given != expected:
            raise ValueError(
                f"GatedDeltaNet: cache.state must be {expected[1]} {expected[0]}, but is "
                f"{given[1]} {given[0]}"
            )

    def _check(self, x: Tensor) -> None:
        hidden_size = self.out_proj.weight.shape[1]
        if x.ndim != 3 or x.shape[2] != hidden_size:
            raise ValueError(
                f"GatedDeltaNet: x must have shape [B, T, {hidden_size}], but has {x.shape}"
            )

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._sizes.split_projections(self.in_proj_qkvz(x), self.in_proj_ba(x))

    def extra_repr(self) -> str:
        """Describe the layer when a model is printed."""
        return ", ".join(f"{name}={size}" for name, size in vars(self._sizes).items())
