"""A whole mixture-of-experts layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.initializer import Uniform

from .._extension.versions import is_grad_enabled
from ..functional.block_fp8 import fp8_moe_experts
from ..functional.elementwise import silu_and_mul
from ..functional.grouped_gemm import batched_gemm
from ..functional.moe import moe_combine, moe_dispatch, moe_experts, moe_route
from . import _fp8_experts
from ._exchange import Exchange, keep_apart, register_own_buffer


class Router(paddle.nn.Linear):
    """A linear layer with no bias, whose result is float32 for half-precision inputs too."""

    def __init__(self, hidden_size: int, num_experts: int) -> None:
        super().__init__(hidden_size, num_experts, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of x `[T, H]`."""
        wide = "float64" if x.dtype == paddle.float64 else "float32"
        weight = self.weight.unsqueeze(0)
        if x.dtype != weight.dtype:
            x, weight = x.astype(wide), weight.astype(wide)
        sizes = x.shape[:1] if paddle.in_dynamic_mode() else paddle.shape(x)[:1]
        return batched_gemm(x, weight, sizes, out_dtype=wide)


class SharedExpert(paddle.nn.Layer):
    """The SwiGLU expert that every token visits."""

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj = paddle.nn.Linear(hidden_size, 2 * width, bias_attr=False)
        self.down_proj = paddle.nn.Linear(width, hidden_size, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the expert's output."""
        return self.down_proj(silu_and_mul(self.gate_up_proj(x)))


class MoE(paddle.nn.Layer):
    """Routes each token to k of `num_experts` SwiGLU experts, and sums their weighted outputs.

    `shared_size` adds an expert of that width for all tokens. `choice_bias=True` adds a buffer that
    is `moe_route`'s bias. With `expert_group`, rank r holds the r-th share of the experts. The
    other keywords are those of `moe_route` and `moe_experts`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        k: int,
        *,
        shared_size: int = 0,
        expert_group: Any = None,
        scoring: str = "softmax",
        renormalize: bool = True,
        choice_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        scale: float = 1.0,
        limit: float | None = None,
    ) -> None:
        super().__init__(dtype=paddle.get_default_dtype())
        ranks = 1 if expert_group is None else expert_group.nranks
        if min(hidden_size, intermediate_size) < 1 or shared_size < 0:
            raise ValueError(
                "MoE: hidden_size and intermediate_size must be positive and shared_size not "
                f"negative, but they are {hidden_size}, {intermediate_size} and {shared_size}"
            )
        if not 1 <= k <= num_experts:
            raise ValueError(f"MoE: k must be from 1 to num_experts, {num_experts}, but is {k}")
        if num_experts % ranks:
            raise ValueError(
                f"MoE: num_experts must be a multiple of the {ranks} ranks of expert_group, but is "
                f"{num_experts}"
            )
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.k, self.limit = num_experts, k, limit
        self.expert_group: Any = expert_group if ranks > 1 else None
        self.routing: dict[str, Any] = {
            "scoring": scoring,
            "renormalize": renormalize,
            "num_groups": num_groups,
            "top_groups": top_groups,
            "scale": scale,
        }
        self.is_quantized = False
        self.router = Router(hidden_size, num_experts)
        self.gate_up_proj = self._experts(num_experts // ranks, hidden_size, 2 * intermediate_size)
        self.down_proj = self._experts(num_experts // ranks, intermediate_size, hidden_size)
        self.shared = SharedExpert(hidden_size, shared_size) if shared_size else None
        bias = paddle.zeros([num_experts], "float32") if choice_bias else None
        self.register_buffer("choice_bias", bias)

    def _experts(self, count: int, inputs: int, outputs: int) -> Tensor:
        # Paddle's Xavier initialiser would take three axes for a convolution's.
        bound = math.sqrt(6 / (inputs + outputs))
        weight = self.create_parameter(
            [count, inputs, outputs], default_initializer=Uniform(-bound, bound)
        )
        if self.expert_group is not None:
            keep_apart(weight)
        return weight

    def forward(self, x: Tensor, return_routing: bool = False) -> Any:
        """Return y, shaped like x `[..., H]`, or `(y, logits [..., E], ids [..., k])`."""
        if x.shape[-1] != self.hidden_size:
            raise ValueError(f"MoE: x must have shape [..., {self.hidden_size}], but has {x.shape}")
        if self.is_quantized and self.training and is_grad_enabled():
            raise RuntimeError(
                "MoE: its experts are fp8, which is for serving and cannot be trained; call "
                "eval(), or run it under paddle.no_grad()"
            )
        tokens = x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)
        logits = self.router(tokens)
        weights, ids = moe_route(logits, self.k, bias=self.choice_bias, **self.routing)
        run = self._run_experts if self.expert_group is None else self._run_on_all_ranks
        y = run(tokens, ids, weights)
        if self.shared is not None:
            y = y + self.shared(tokens)
        if self.is_quantized:
            y = y.detach()  # or a gradient would pass the shared expert alone
        if return_routing:
            return _unflatten(y, x), _unflatten(logits, x), _unflatten(ids, x)
        return _unflatten(y, x)

    def quantize_experts(self) -> None:
        """Replace the routed experts by fp8 in blocks of 128 × 128, for serving.

        `gate_up_proj` `[E, 2I, H]` and `down_proj` `[E, H, I]` then are buffers of codes, each with
        its `_scale_inv`.
        """
        if not self.is_quantized:
            self._use_fp8(
                _fp8_experts.quantized(self.gate_up_proj), _fp8_experts.quantized(self.down_proj)
            )

    def load_fp8_experts(self, checkpoint: Mapping[str, Any], prefix: str = "") -> None:
        """Take the routed experts from an fp8 checkpoint, such as DeepSeek-V3's.

        Its keys are `{prefix}{expert}.{gate,up,down}_proj.weight` and `.weight_scale_inv`.
        """
        count = self.down_proj.shape[0]
        first = 0 if self.expert_group is None else self.expert_group.rank * count
        experts = [f"{prefix}{number}" for number in range(first, first + count)]
        sizes = self.hidden_size, self.intermediate_size
        self._use_fp8(
            *_fp8_experts.from_checkpoint(checkpoint, experts, *sizes, self.down_proj.place)
        )

    def _use_fp8(self, *weights: tuple[Tensor, Tensor]) -> None:
        for name, (codes, scales) in zip(("gate_up_proj", "down_proj"), weights):
            delattr(self, name)
            for key, buffer in ((name, codes), (f"{name}_scale_inv", scales)):
                if self.expert_group is None:
                    self.register_buffer(key, buffer)
                else:
                    register_own_buffer(self, key, buffer)
        self.is_quantized = True

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        # Paddle's `to` would cast codes, scales and the choice bias as well.
        def sparing_buffers(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            return func(tensor, device, None if is_buffer else dtype, blocking)

        super()._apply(sparing_buffers, *args, **kwargs)

    def _run_experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.is_quantized:
            first = self.gate_up_proj, self.gate_up_proj_scale_inv
            second = self.down_proj, self.down_proj_scale_inv
            return fp8_moe_experts(x, *first, *second, ids, weights, limit=self.limit)
        return moe_experts(x, self.gate_up_proj, self.down_proj, ids, weights, limit=self.limit)

    def _run_on_all_ranks(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A token travels once to each rank that has any of its experts."""
        group, share = self.expert_group, self.num_experts // self.expert_group.nranks
        owners = np.sort(ids.numpy() // share)
        owners[:, 1:][owners[:, 1:] == owners[:, :-1]] = -1
        counts = np.bincount(owners[owners >= 0], minlength=group.nranks)
        destinations = paddle.to_tensor(owners, place=x.place)
        rows, _, positions = moe_dispatch(x, destinations, group.nranks)
        # Ids are small enough for floats to hold exactly.
        routing = (
            moe_dispatch(own, destinations, group.nranks)[0]
            for own in (weights, ids.astype(weights.dtype))
        )

        exchange, sent = Exchange("MoE", counts, group, x.place), int(counts.sum())
        rows, weights, ids = exchange.send(*(own[:sent] for own in (rows, *routing)))
        own_ids = ids.astype("int32") - group.rank * share
        answers = exchange.answer(self._run_experts(rows, own_ids, weights))
        return moe_combine(answers, positions, paddle.ones(positions.shape, answers.dtype))

    def extra_repr(self) -> str:
        """Describe the layer when a model is printed."""
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, k={self.k}"
        )


def _unflatten(rows: Tensor, like: Tensor) -> Tensor:
    if like.ndim == 2:
        return rows
    if paddle.in_dynamic_mode():
        return rows.reshape([*like.shape[:-1], rows.shape[-1]])
    return rows.reshape([*(paddle.shape(like)[i] for i in range(like.ndim - 1)), rows.shape[-1]])
