"""Calls of the row norms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..compare import Case, Draw

TENSORS = {
    "rms_norm": ("x", "weight"),
    "layer_norm": ("x", "weight", "bias"),
    "fused_add_rms_norm": ("x", "residual", "weight"),
    "fused_add_layer_norm": ("x", "residual", "weight", "bias"),
    "ada_layer_norm": ("x", "scale", "shift"),
    "ada_layer_norm_zero": ("x", "scale", "shift", "gate"),
}
# Usual sizes in models, which the tests check and the benchmarks time.
MODEL_SHAPES = [
    *[(1024, 4096), (4096, 4096), (1024, 3000), (1025, 4096), (2, 512, 4096), (1024, 1152)],
    *[(rows, width) for rows in (1, 2048) for width in (4096, 8192, 16384)],
]


def arguments(
    function: str,
    shape: Sequence[int],
    draw: Draw,
    *,
    parameter_dtype: str | None = None,
    residual_dtype: str | None = None,
    per_sample: bool = False,
) -> dict[str, Any]:
    """Return random arguments of any of the six norms, for x of this shape."""
    names = TENSORS[function]
    drawn: dict[str, Any] = {
        "x": draw.summand(shape) if "residual" in names else draw.normal(shape)
    }
    for name in names[1:]:
        if name == "residual":
            drawn[name] = draw.summand(shape, residual_dtype)
        elif name in ("weight", "bias"):
            drawn[name] = draw.normal(shape[-1:], parameter_dtype)
        else:
            drawn[name] = draw.normal((shape[0], 1, shape[2]) if per_sample else shape)
    if "scale" in names:
        drawn["scale_offset"] = 1.0
    elif "bias" not in names:
        drawn["weight_offset"] = 0.5
    return drawn


CASES = [
    Case(function, partial(arguments, function, shape, per_sample=per_sample), label)
    for function in TENSORS
    for label, shape, per_sample in (("", (2, 40, 512), True), ("odd width", (3, 5, 77), False))
]
CASES += [
    Case(function, partial(arguments, function, (2, width)), f"{width} columns")
    for function, width in (
        ("ada_layer_norm_zero", 1032),
        ("fused_add_rms_norm", 1001),
        ("fused_add_layer_norm", 515),
        ("layer_norm", 10248),
        ("rms_norm", 24584),
    )
]
CASES += [
    Case("rms_norm", partial(arguments, "rms_norm", (1, 1032)), "one row"),
    Case(
        "ada_layer_norm_zero",
        partial(arguments, "ada_layer_norm_zero", (2, 5, 259), per_sample=True),
        "odd width for each sample",
    ),
]
