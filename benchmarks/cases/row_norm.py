"""The row norms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import paddle

from paddle_ops import functional, reference
from paddle_ops._check.cases.row_norm import MODEL_SHAPES, TENSORS

from ..case import Case, Function, Input

RMS_EPSILON, EPSILON = 1e-6, 1e-5


def _torch_rms(x: Any, weight: Any) -> Any:
    import torch

    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, RMS_EPSILON)


def _torch_layer(x: Any, weight: Any = None, bias: Any = None) -> Any:
    import torch

    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


def _torch_add(norm: Function, x: Any, residual: Any, **parameters: Any) -> Any:
    s = x + residual
    return norm(s, **parameters), s


def _liger_rms(x: Any, weight: Any) -> Any:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, RMS_EPSILON)


def _liger_layer(x: Any, weight: Any, bias: Any) -> Any:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, EPSILON)


def _liger_add_rms(x: Any, residual: Any, weight: Any) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, RMS_EPSILON)


def _fla(x: Any, weight: Any, bias: Any = None, residual: Any = None) -> Any:
    from fla.modules.norm.layernorm import layer_norm, rms_norm

    norm, epsilon = (rms_norm, RMS_EPSILON) if bias is None else (layer_norm, EPSILON)
    return norm(x, weight, bias, residual=residual, eps=epsilon, prenorm=residual is not None)


def _quack_rms(x: Any, weight: Any) -> Any:
    from quack.rmsnorm import rmsnorm

    return rmsnorm(x, weight, eps=RMS_EPSILON)


def _paddle_layer(x: Any, weight: Any, bias: Any) -> Any:
    return paddle.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


FORMULAS: dict[str, Function] = {
    "rms_norm": _torch_rms,
    "layer_norm": _torch_layer,
    "fused_add_rms_norm": lambda x, residual, weight: _torch_add(
        _torch_rms, x, residual, weight=weight
    ),
    "fused_add_layer_norm": lambda x, residual, weight, bias: _torch_add(
        _torch_layer, x, residual, weight=weight, bias=bias
    ),
    "ada_layer_norm": lambda x, scale, shift: scale * _torch_layer(x) + shift,
    "ada_layer_norm_zero": lambda x, scale, shift, gate: gate * (scale * _torch_layer(x) + shift),
}
PEERS: dict[str, dict[str, Function]] = {
    "rms_norm": {"liger": _liger_rms, "fla": _fla, "quack": _quack_rms},
    "layer_norm": {"liger": _liger_layer, "fla": _fla},
    "fused_add_rms_norm": {"liger": _liger_add_rms, "fla": _fla},
    "fused_add_layer_norm": {"fla": _fla},
}


def _case(
    function: str,
    shape: Sequence[int],
    group: str,
    target: tuple[float, ...] = (),
    *,
    dtype: str = "bfloat16",
    per_sample: bool = False,
) -> Case:
    def shape_of(name: str) -> Sequence[int]:
        if name in ("weight", "bias"):
            return shape[-1:]
        return (shape[0], 1, shape[2]) if per_sample and name != "x" else shape

    inputs = {name: Input(shape_of(name), dtype, mean=0.25) for name in TENSORS[function]}
    size = {
        name: math.prod(spec.shape) * (4 if dtype == "float32" else 2)
        for name, spec in inputs.items()
    }
    results = size["x"] + size.get("residual", 0)
    # Backward reads the sum in place of x and residual, and the shift only for the gate's gradient.
    unread = (
        size.get("residual", 0)
        + size.get("bias", 0)
        + (0 if "gate" in size else size.get("shift", 0))
    )
    return Case(
        _name(function, shape, dtype, " per sample" if per_sample else ""),
        getattr(functional, function),
        inputs,
        bytes=(sum(size.values()) + results, 2 * sum(size.values()) + results - unread),
        group=group,
        target=target,
        formula=FORMULAS[function],
        peers=PEERS.get(function, {}),
        reference=getattr(reference, function),
        stock=_paddle_layer if function == "layer_norm" else None,
    )


def _torch_gated(x: Any, gate: Any, weight: Any) -> Any:
    import torch

    return _torch_rms(x, weight) * torch.nn.functional.silu(gate)


def _fla_gated(x: Any, gate: Any, weight: Any) -> Any:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, None, eps=RMS_EPSILON)


def _torch_dit(x: Any, residual: Any, scale: Any, shift: Any, gate: Any) -> Any:
    s = residual + gate * x
    return scale * _torch_layer(s) + shift, s


def _gated(shape: Sequence[int], dtype: str = "bfloat16") -> Case:
    rows, size = Input(shape, dtype, mean=0.25), math.prod(shape) * (4 if dtype == "float32" else 2)
    return Case(
        _name("gated_rms_norm", shape, dtype),
        functional.gated_rms_norm,
        {"x": rows, "gate": rows, "weight": Input(shape[-1:], dtype, mean=0.25)},
        bytes=(3 * size, 5 * size),
        target=(0.97, 0.90),
        formula=_torch_gated,
        peers={"fla": _fla_gated},
        reference=reference.gated_rms_norm,
    )


def _dit_residual(shape: Sequence[int], dtype: str = "bfloat16") -> Case:
    rows, size = Input(shape, dtype, mean=0.25), math.prod(shape) * (4 if dtype == "float32" else 2)
    modulation = Input((shape[0], 1, shape[2]), dtype, mean=0.25)
    return Case(
        _name("fused_add_ada_layer_norm", shape, dtype),
        functional.fused_add_ada_layer_norm,
        {"x": rows, "residual": rows, **dict.fromkeys(("scale", "shift", "gate"), modulation)},
        bytes=(4 * size, 6 * size),
        target=(0.93, 0.88),
        formula=_torch_dit,
        reference=reference.fused_add_ada_layer_norm,
    )


def _name(function: str, shape: Sequence[int], dtype: str, detail: str = "") -> str:
    return f"{function} {'×'.join(map(str, shape))}{detail}" + (
        "" if dtype == "bfloat16" else f" {dtype}"
    )


def gpu_cases() -> Iterator[Case]:
    """Yield the cases for a GPU."""
    yield _case("rms_norm", (16384, 4096), "headline", (0.97, 0.94))
    yield _case("rms_norm", (8192, 16384), "headline", (0.97, 0.92))
    yield _case("layer_norm", (16384, 4096), "headline", (0.97, 0.92))
    yield _case("layer_norm", (8192, 16384), "headline", (0.97, 0.88))
    yield _case("fused_add_rms_norm", (16384, 4096), "headline", (0.97, 0.94))
    yield _case("ada_layer_norm_zero", (16384, 4096), "headline", (0.99, 0.97))
    yield _gated((524288, 128))
    yield _dit_residual((4, 4096, 3072))
    for function in ("rms_norm", "fused_add_rms_norm"):
        for rows in ((8192, 2048), (8192, 5120), (131072, 128)):  # the last is a head of q or k
            yield _case(function, rows, "models")
    for rows in ((16448, 1024), (100352, 192), (25088, 768)):  # ViT-L, Swin and ViT-B
        yield _case("layer_norm", rows, "models")
    yield _case("ada_layer_norm", (2, 4096, 1152), "models", per_sample=True)  # DiT
    for shape in MODEL_SHAPES:
        yield _case("rms_norm", shape, "required")
        yield _case("layer_norm", shape, "required")
    for function in list(TENSORS)[2:]:
        yield _case(function, (1024, 4096), "required")
    yield _case("rms_norm", (16384, 4095), "options")
    yield _case("layer_norm", (16384, 4095), "options")
    yield _case("layer_norm", (8192, 4096), "options", dtype="float32")
    yield _case("fused_add_layer_norm", (16384, 4096), "options")
    yield _case("ada_layer_norm_zero", (16, 4096, 1152), "options", per_sample=True)
    for width in (127, 1025, 65536):
        yield _case("layer_norm", ((1 << 26) // width, width), "extremes")


def cpu_cases() -> Iterator[Case]:
    """Yield the cases for the CPU."""
    case = partial(_case, dtype="float32")
    for function in TENSORS:
        yield case(function, (1024, 4096), "headline")
    yield _gated((32768, 128), "float32")
    yield _dit_residual((2, 1024, 1152), "float32")
    yield case("layer_norm", (4096, 256), "required")
    yield case("layer_norm", (10240, 4096), "extremes")
