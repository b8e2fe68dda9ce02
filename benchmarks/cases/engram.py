"""Engram's gate and convolution, decoding and hashing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from paddle_ops import functional, reference

from ..case import Case, Input

REQUIRED = [(1, 32, 256), (2, 64, 512), (1, 128, 256), (3, 96, 768)]
# B, d_mem, d, max_conv_len, dilation
REQUIRED_DECODE = [(1, 512, 256, 12, 3), (4, 1024, 512, 20, 5), (8, 512, 256, 18, 3)]
TAPS, EPSILON = 4, 1e-6


def _torch_gated(h: Any, k: Any, v: Any, rms_w_h: Any, rms_w_v: Any, gate: str) -> tuple[Any, Any]:
    """Return u and n, in float32."""

    def normalised(x: Any, weight: Any) -> Any:
        return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight

    products = normalised(h.float(), rms_w_h) * normalised(k.float(), rms_w_h)
    score = products.sum(-1, keepdim=True) / math.sqrt(h.shape[-1])
    if gate == "signed_sqrt":
        score = score.sign() * score.abs().clamp_min(1e-6).sqrt()
    u = score.sigmoid() * (v if v.ndim == h.ndim else v.unsqueeze(-2))
    return u, normalised(u, rms_w_v)


def _torch_gate_conv(
    h: Any,
    k: Any,
    v: Any,
    rms_w_h: Any,
    rms_w_v: Any,
    conv_w: Any,
    *,
    dilation: int,
    gate: str,
    seq_idx: Any = None,
) -> Any:
    from torch.nn.functional import pad, silu

    u, n = _torch_gated(h, k, v, rms_w_h, rms_w_v, gate)
    taps, length = conv_w.shape[0], h.shape[1]
    reach = (taps - 1) * dilation
    n = pad(n, (0, 0) * (h.ndim - 2) + (reach, 0))
    windows = [slice(p * dilation, p * dilation + length) for p in range(taps)]
    seen = [n[:, window] for window in windows]
    if seq_idx is not None:
        ids = pad(seq_idx, (reach, 0))
        seen = [x * (ids[:, window] == seq_idx)[..., None] for x, window in zip(seen, windows)]
    z = sum(conv_w[p] * seen[p] for p in range(taps))
    return (silu(z) + u).to(h.dtype)


def _torch_decode(
    e: Any,
    h: Any,
    conv_state: Any,
    w_k: Any,
    w_v: Any,
    rms_w_h: Any,
    rms_w_v: Any,
    conv_w: Any,
    *,
    dilation: int,
) -> tuple[Any, Any]:
    import torch

    u, n = _torch_gated(h, (e @ w_k).view(h.shape), e @ w_v, rms_w_h, rms_w_v, "sigmoid")
    older = sum(conv_w[-1 - lag].float() * conv_state[:, -lag * dilation] for lag in range(1, TAPS))
    y = torch.nn.functional.silu(older + conv_w[-1] * n) + u
    return y.to(h.dtype), torch.cat([conv_state[:, 1:], n.to(h.dtype).unsqueeze(1)], 1)


def _parameters(row: Sequence[int], dtype: str, taps: int, gradient: bool) -> dict[str, Input]:
    weight = Input(row, dtype, gradient, mean=1.0, std=0.25)
    return {
        "rms_w_h": weight,
        "rms_w_v": weight,
        "conv_w": Input((taps, *row), dtype, gradient, std=0.5),
    }


def _bytes(*inputs: Input) -> int:
    sizes = {"bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}
    return sum(math.prod(spec.shape) * sizes[spec.dtype] for spec in inputs)


def _name(function: str, shape: Sequence[int], *notes: Any) -> str:
    return " ".join([function, "×".join(map(str, shape)), *filter(None, notes)])


def _gate_conv(
    shape: Sequence[int],
    group: str,
    target: tuple[float, ...] = (),
    *,
    dtype: str = "bfloat16",
    taps: int = TAPS,
    dilation: int = 1,
    gate: str = "sigmoid",
    packed: bool = False,
    compared: bool = True,
) -> Case:
    batch, length, *row = shape
    # The root's slope has no bound at a score of 0, so the means keep the scores away from it.
    h = Input(shape, dtype, mean=0.25 if gate == "signed_sqrt" else 0.0)
    v = Input((batch, length, row[-1]), dtype)
    inputs = {"h": h, "k": h, "v": v, **_parameters(row, dtype, taps, True)}
    floats = _bytes(*inputs.values())
    if packed:
        ids = np.cumsum(np.random.default_rng(0).random((batch, length)) < 1 / 300, axis=1)
        inputs["seq_idx"] = Input(ids.shape, "int32", gradient=False, values=ids)
    options: dict[str, Any] = {"dilation": dilation, "gate": gate}
    return Case(
        _name(
            "engram_gate_conv",
            shape,
            taps != TAPS and f"W={taps}",
            dilation > 1 and f"dilation {dilation}",
            gate != "sigmoid" and gate,
            packed and "packed",
            dtype != "bfloat16" and dtype,
        ),
        partial(functional.engram_gate_conv, **options),
        inputs,
        bytes=(floats + _bytes(h), 2 * floats + _bytes(h)),
        group=group,
        target=target,
        formula=partial(_torch_gate_conv, **options),
        formula_peers=("torch", "compile") if compared else (),
        reference=partial(reference.engram_gate_conv, **options),
    )


def _decode(
    shape: Sequence[int],
    memory_size: int,
    rows: int,
    dilation: int,
    group: str,
    dtype: str = "bfloat16",
) -> Case:
    batch, *row = shape
    tensor = partial(Input, dtype=dtype, gradient=False)
    inputs = {
        "e": tensor((batch, memory_size)),
        "h": tensor(shape),
        "conv_state": tensor((batch, rows, *row)),
        "w_k": tensor((memory_size, math.prod(row)), std=memory_size**-0.5),
        "w_v": tensor((memory_size, row[-1]), std=memory_size**-0.5),
        **_parameters(row, dtype, TAPS, False),
    }
    return Case(
        _name("engram_decode", shape, f"from {memory_size}", dtype != "bfloat16" and dtype),
        partial(functional.engram_decode, dilation=dilation),
        inputs,
        bytes=(_bytes(*inputs.values(), inputs["h"], inputs["conv_state"]), 0),
        group=group,
        formula=partial(_torch_decode, dilation=dilation),
        reference=partial(reference.engram_decode, dilation=dilation),
    )


def _torch_lookup(table: Any, rows: Any) -> Any:
    return table[rows.to(table.device)].flatten(1).to(rows.device)


def _triton_lookup(table: Any, rows: Any) -> Any:
    from ..triton_gather import gather

    return gather(table, rows).flatten(1)


def _lookup(count: int, group: str, *, pinned: bool = False) -> Case:
    """Random rows of 256 bytes, from a table of 1 GiB."""
    table_rows, width, heads = 1 << 22, 128, 16
    rows = np.random.default_rng(0).integers(0, table_rows, (count // heads, heads))
    return Case(
        f"engram_lookup {count} rows" + (", pinned table" if pinned else ""),
        functional.engram_lookup,
        {
            "table": Input((table_rows, width), "bfloat16", False, pinned=pinned),
            "rows": Input(rows.shape, "int64", False, values=rows),
        },
        bytes=(count * (4 * width + 8), 0),
        group=group,
        formula=_torch_lookup,
        formula_peers=() if pinned else ("torch",),
        peers={"triton": _triton_lookup},
    )


def gpu_cases() -> Iterator[Case]:
    """Yield the cases for a GPU."""
    yield _gate_conv((8, 4096, 2560), "headline", (0.85, 0.70))
    yield _gate_conv((4, 2048, 4, 4096), "models", dilation=3)
    for batch in (1, 32):
        yield _decode((batch, 4, 4096), 1280, 9, 3, "models")
    yield _lookup(393216, "models")
    for count in (393216, 1536):
        yield _lookup(count, "models", pinned=True)
    for shape in REQUIRED:
        yield _gate_conv(shape, "required")
    for batch, memory_size, width, rows, dilation in REQUIRED_DECODE:
        yield _decode((batch, width), memory_size, rows, dilation, "required")
    for batch in (1, 8):
        yield _decode((batch, 2560), 1280, 9, 3, "required")
    yield _gate_conv((4, 4096, 4, 2560), "options", dilation=3, gate="signed_sqrt")
    yield _decode((16, 4, 2560), 1280, 9, 3, "options")
    alone = partial(_gate_conv, compared=False)
    yield alone((8, 4096, 2560), "options", dilation=3, packed=True)
    yield alone((4, 4096, 2560), "options", dtype="float32")
    yield _gate_conv((4, 4096, 2561), "extremes")
    yield _gate_conv((4, 4096, 2560), "extremes", taps=8)


def cpu_cases() -> Iterator[Case]:
    """Yield the cases for the CPU."""
    case = partial(_gate_conv, dtype="float32")
    yield case((2, 512, 2560), "headline")
    yield case((3, 96, 768), "required")
    yield case((1, 256, 4, 2560), "options", dilation=3, gate="signed_sqrt")
    yield case((2, 5120, 2560), "extremes")
    yield _decode((8, 2560), 1280, 9, 3, "options", "float32")
