"""The whole mixture-of-experts layer, router included, and the experts alone when decoding."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import paddle

from paddle_ops import functional

from ..case import Case, Function, Input, Peer
from ..data import as_torch, uses_torch

# T, H, I, E, k
Shape = tuple[int, int, int, int, int]
LAYERS: tuple[Shape, ...] = (
    (16384, 2048, 768, 128, 8),
    (8192, 2560, 1536, 64, 6),
    (8192, 7168, 2048, 32, 8),
    (24576, 1536, 512, 64, 4),
)


def preferences(tokens: int, experts: int, skew: float = 0) -> np.ndarray:
    """Return each token's experts, best first. With skew, their popularity is log-normal."""
    random = np.random.default_rng(tokens)
    return np.argsort(-random.gumbel(size=(tokens, experts)) - random.normal(0, skew, experts))


def title(name: str, shape: Shape) -> str:
    """Return a case's name."""
    return "{} T={} H={} I={} E={} k={}".format(name, *shape)


def _fork(x: Any) -> tuple[Any, Any]:
    """Hand x to the router and the experts. PyTorch adds their gradients, as for the peers."""
    if not (x.place.is_gpu_place() and uses_torch("gpu")):
        return x, x
    return _Fork.apply(x)


class _Fork(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        return x.unsqueeze(0).squeeze(0), x.unsqueeze(0).squeeze(0)

    @staticmethod
    def backward(ctx: Any, first: Any, second: Any) -> Any:
        as_torch(first).add_(as_torch(second))
        return first


def _ours(k: int, x: Any, router: Any, gate_up: Any, down: Any) -> Any:
    routed, x = _fork(x)
    logits = functional.batched_gemm(routed, router, x.shape[:1], out_dtype="float32")
    weights, ids = functional.moe_route(logits, k)
    return functional.moe_experts(x, gate_up, down, ids, weights)


def experts_formula(
    x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, between: Function = lambda rows: rows
) -> Any:
    """Return `moe_experts` by a loop in PyTorch. `between` may change the activations."""
    import torch

    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind())):
        tokens, choices = torch.where(ids == expert)
        gate, up = (x[tokens] @ first).chunk(2, -1)
        outputs = between(torch.nn.functional.silu(gate) * up) @ second
        y.index_add_(0, tokens, (outputs * weights[tokens, choices, None]).to(x.dtype))
    return y


def _routed(experts: Any, k: int, x: Any, router: Any, gate_up: Any, down: Any) -> Any:
    best, ids = (x @ router[0]).topk(k)
    return experts(x, gate_up, down, ids, best.float().softmax(-1))


def _grouped_mm(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
    import torch

    experts, order = ids.flatten().sort()
    every = torch.arange(len(down), device=x.device, dtype=ids.dtype)
    ends = torch.searchsorted(experts, every, right=True).int()
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up, offs=ends).chunk(2, -1)
    outputs = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down, offs=ends)
    positions = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=x.device)
    )
    return (outputs[positions].view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


@cache
def _compiled_glue(shape: Shape) -> Any:
    import torch

    return torch.compile(_grouped_mm, dynamic=False)


def _torch(shape: Shape, *tensors: Any, **named: Any) -> Any:
    return _compiled_glue(shape)(*tensors, **named)


def _liger(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), weights)


def _sonic(k: int, x: Any, router: Any, gate_up: Any, down: Any) -> Any:
    import torch
    from sonicmoe.functional import moe_TC_softmax_topk_layer

    first, second = gate_up.permute(1, 2, 0), down.permute(1, 2, 0)
    stream = torch.cuda.current_stream().cuda_stream
    return moe_TC_softmax_topk_layer(x, router, first, None, second, None, k, stream)[0]


def _transposed(weight: Any) -> Any:
    return weight.mT.contiguous()


def _interleaved(gate_up: Any) -> Any:
    return _transposed(gate_up.unflatten(2, (2, -1)).mT.flatten(2))


_LINEAR_LAYOUT = {"gate_up": _transposed, "down": _transposed}
_SONIC_LAYOUT = {
    "router": lambda w: _transposed(w[0]),
    "gate_up": _interleaved,
    "down": _transposed,
}


def _stock(k: int, x: Any, router: Any, gate_up: Any, down: Any) -> Any:
    best, ids = paddle.topk(x @ router[0], k)
    weights, y = paddle.nn.functional.softmax(best), paddle.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind())):
        chosen = paddle.nonzero(ids == expert)
        if len(chosen):
            gate, up = (paddle.gather(x, chosen[:, 0]) @ first).chunk(2, -1)
            outputs = (paddle.nn.functional.silu(gate) * up) @ second
            y = paddle.index_add(
                y, chosen[:, 0], 0, outputs * paddle.gather_nd(weights, chosen)[:, None]
            )
    return y


def _weights(shape: Shape, dtype: str, gradient: bool) -> dict[str, Input]:
    _, hidden, width, experts, _ = shape
    return {
        "gate_up": Input((experts, hidden, 2 * width), dtype, gradient, std=hidden**-0.5),
        "down": Input((experts, width, hidden), dtype, gradient, std=width**-0.5),
    }


def _layer(shape: Shape, group: str, dtype: str = "bfloat16", skew: float = 0) -> Case:
    tokens, hidden, width, experts, k = shape
    # The router passes on x's first columns, which are exact and apart, so all peers agree.
    logits = 2 - np.argsort(preferences(tokens, experts, skew)) * (4 / experts)
    inputs = {
        "x": Input((tokens, hidden), dtype, first_columns=logits),
        "router": Input((1, hidden, experts), dtype, values=np.eye(hidden, experts)[None]),
        **_weights(shape, dtype, True),
    }
    size = (4 if dtype == "float32" else 2) * hidden * (2 * tokens + 3 * experts * width)
    flops = 6 * tokens * k * hidden * width
    on_cpu = dtype == "float32"
    return Case(
        title("MoE", shape) + (" skewed" if skew else "") + (" float32" if on_cpu else ""),
        partial(_ours, k),
        inputs,
        bytes=(size, 2 * size),
        flops=(flops, 2 * flops),
        group=group,
        formula=None if on_cpu else partial(_routed, experts_formula, k),
        formula_peers=(),
        peers={
            "sonic": Peer(partial(_sonic, k), _SONIC_LAYOUT),
            "torch": partial(_routed, partial(_torch, shape), k),
            "liger": Peer(partial(_routed, _liger, k), _LINEAR_LAYOUT),
        },
        reference=partial(_stock, k),
        stock=partial(_stock, k) if on_cpu else None,
        block=True,
    )


def routing(shape: Shape) -> dict[str, Input]:
    """Return x, with even routes and their weights."""
    tokens, hidden, _, experts, k = shape
    return {
        "x": Input((tokens, hidden), "bfloat16", False),
        "ids": Input((tokens, k), "int32", False, values=preferences(tokens, experts)[:, :k]),
        "weights": Input((tokens, k), "float32", False, mean=1 / k, std=0.2 / k),
    }


def weights_read(shape: Shape) -> int:
    """Return how many elements the chosen experts have."""
    tokens, hidden, width, experts, k = shape
    return 3 * hidden * width * len(np.unique(preferences(tokens, experts)[:, :k]))


def _decoding(tokens: int) -> Case:
    shape = (tokens, *LAYERS[0][1:])
    return Case(
        title("moe_experts", shape),
        functional.moe_experts,
        {**routing(shape), **_weights(shape, "bfloat16", False)},
        bytes=(2 * weights_read(shape), 0),
        formula=experts_formula,
        formula_peers=(),
        peers={"torch": partial(_torch, shape), "liger": Peer(_liger, _LINEAR_LAYOUT)},
    )


def gpu_cases() -> Iterator[Case]:
    """Yield the cases for a GPU."""
    for shape in LAYERS:
        yield _layer(shape, "headline")
    for tokens in (1, 16, 128):
        yield _decoding(tokens)
    yield _layer(LAYERS[0], "options", skew=1)


def cpu_cases() -> Iterator[Case]:
    """Yield the cases for the CPU, whose peer is a loop over the experts in stock Paddle."""
    yield _layer((512, 256, 128, 64, 8), "headline", "float32")
    yield _layer((5120, 256, 128, 64, 8), "extremes", "float32")
